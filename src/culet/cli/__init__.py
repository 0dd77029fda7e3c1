"""The `culet` command."""
