"""The code that we ship to nodes and hosts. It needs only Python 3.9's standard library, and fsspec for a store."""
