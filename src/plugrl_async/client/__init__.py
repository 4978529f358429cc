"""The pipeline between an engine and a PlugRL server."""
