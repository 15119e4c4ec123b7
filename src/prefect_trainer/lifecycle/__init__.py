"""A job from start to end: its record, the six steps as plain functions, and the one attempt loop."""
