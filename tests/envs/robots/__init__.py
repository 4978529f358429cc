"""Tests of extras whose pins conflict. tests/run.py gives each its own venv."""
