"""What runs in the Python processes of the user's program. `hooks` sets it up, through `sitecustomize`."""
