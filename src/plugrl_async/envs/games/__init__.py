"""PettingZoo games, as envs that the engine can run. This part runs in the workers."""
