"""What travels to the nodes: code, callables, requirements and the bundle that runs them."""
