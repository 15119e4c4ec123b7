"""Wrappers for training frameworks. Each is imported once the script has imported its framework."""
