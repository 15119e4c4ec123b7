"""Whole jobs in milliseconds: the real supervisors, head, monitor, frames, diagnosis and retries, in a made-up world.

`world` has the clock, the network and the disk, `nodes` stands in for a node's runner and its rank, and `jobs` for the
watcher and the engine. A seed fixes every delay.
"""
