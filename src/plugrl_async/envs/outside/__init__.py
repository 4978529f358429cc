"""Simulators that are other programs, and connect over TCP."""
