"""File stores, and what is built on any of them: leases and checkpoints. docs/outputs.md gives an output's layout."""
