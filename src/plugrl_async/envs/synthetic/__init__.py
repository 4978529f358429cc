"""Envs without a simulator, for trying a server."""
