"""The data that the client and a node exchange."""
