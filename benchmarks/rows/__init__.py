"""One module for each measure. Each has `run(bench)`, which prints its table."""
