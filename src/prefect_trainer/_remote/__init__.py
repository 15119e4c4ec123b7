"""All that we ship to nodes and hosts. It needs only the standard library of Python 3.9, and fsspec for a store."""
