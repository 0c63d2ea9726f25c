"""The `vecreduce` command."""
