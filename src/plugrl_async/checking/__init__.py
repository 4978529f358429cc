"""Find out what an env needs of the engine: `check_env`, and `plugrl-async check`."""
