"""`plugrl-async bench`: measure a user's env on their machine."""
