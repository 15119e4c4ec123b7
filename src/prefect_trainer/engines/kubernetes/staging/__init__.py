"""How pods get a job's files, and how what they wrote is reached."""
