"""What brings a node to life: its code, packages and inputs, and then its agent.

Where the launching machine shares its files with the nodes, it runs the same modules itself, beforehand.
"""
