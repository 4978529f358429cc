"""Random access to a dataset's steps, through a cache that is laid out for it."""
