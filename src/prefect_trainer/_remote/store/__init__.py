"""An output in object storage, as both the nodes and the launching side use it. docs/outputs.md gives its layout."""
