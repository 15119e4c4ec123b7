"""The APIs of Docker and Podman, and how an engine is found."""
