"""The client's machine: our home folder, its processes, and slow work on it."""
