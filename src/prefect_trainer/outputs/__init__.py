"""A job's files: how nodes get its code and inputs, and how users reach what it wrote."""
