"""Connections to other machines and their APIs. They know nothing of jobs."""
