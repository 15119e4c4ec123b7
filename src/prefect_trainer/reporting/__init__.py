"""What a job shows in Prefect, and what it needs to know of its flow run."""
