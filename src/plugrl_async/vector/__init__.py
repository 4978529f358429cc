"""The engine: shared rows, workers, skipping and supervision. It knows no network."""
