"""Code that runs in each collector, the parent of one engine. A run of one has no other process."""
