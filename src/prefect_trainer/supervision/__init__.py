"""Watching an attempt: one monitor for all engines, its logs, and pure decisions about failures."""
