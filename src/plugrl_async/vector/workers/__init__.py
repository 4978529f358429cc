"""Code that runs in a worker. This file imports nothing: `main` must come before NumPy."""
