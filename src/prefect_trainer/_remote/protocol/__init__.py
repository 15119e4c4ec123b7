"""The data that the launching side and a node exchange."""
