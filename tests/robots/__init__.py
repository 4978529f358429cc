"""Tests of extras whose pins conflict. tests/robots/run gives each its own venv."""
