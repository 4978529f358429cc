"""Envs on other hosts, behind the same vector env."""
