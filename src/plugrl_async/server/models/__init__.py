"""Saved models as policies. Each library is imported only for its own kind of file."""
