"""What is set up in every Python process of a node, through `sitecustomize`, so that scripts run unchanged."""
