"""Files, caches, sockets and facts about the machine, for every part of a node or host."""
