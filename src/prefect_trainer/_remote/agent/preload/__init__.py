"""`preload`: a process that has imported the slow modules once, and forks the ranks of every attempt."""
