"""What has happened to a job: its record, logs, metrics and events."""
