"""Setting up a node: its code, packages and inputs, and then its agent.

Where the client shares its files with the nodes, it runs the same modules itself, beforehand.
"""
