"""What SSH and Slurm share: the connection to a host, and a job's files there."""
