"""A job on a Slurm cluster. `login_service` is on the login node, `driver` is the batch script, and `worker` a task."""
