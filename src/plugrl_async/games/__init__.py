"""Give each agent of a game a row of its own, in a vector env for each policy."""
