"""Preparing a job, launching its attempts and waiting for them."""
