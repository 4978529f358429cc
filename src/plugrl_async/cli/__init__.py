"""The `plugrl-async` command."""
