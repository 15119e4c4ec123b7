"""The APIs of Docker and Podman, and the ways to reach them."""
