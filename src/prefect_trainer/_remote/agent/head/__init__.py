"""The part of node 0's agent that admits the gang, relays stops and commits checkpoints."""
