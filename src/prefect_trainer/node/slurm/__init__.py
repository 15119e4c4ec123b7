"""A job on a Slurm cluster. `desk` is on the login node, `driver` is the batch script, and `worker` a task."""
