"""Stopping jobs, and removing what they leave."""
