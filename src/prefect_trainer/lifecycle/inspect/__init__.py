"""Finding jobs, and reading their state, logs and metrics."""
