"""Helpers that every part may use. They know nothing of the engine or the protocol."""
