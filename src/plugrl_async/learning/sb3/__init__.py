"""Stable-Baselines3 on the engine. `plugrl_async.sb3` checks that it is installed."""
