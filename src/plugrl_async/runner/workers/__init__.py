"""Code that runs in the engine's workers, around each env."""
