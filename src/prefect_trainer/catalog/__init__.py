"""Runtimes by name: the built-in ones, and those of folders, URLs and clusters."""
