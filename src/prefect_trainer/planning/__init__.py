"""From a job and a runtime to a plan, which is pure data."""
