"""Code that runs in the process the user started: it starts the collectors and shows the run."""
