"""How containers get a job's files: by a bind mount, or in volumes."""
