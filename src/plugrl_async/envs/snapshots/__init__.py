"""Save the state of an env and its wrappers, and put it back, in the env's own process."""
