"""Atari games, under the protocols of papers and libraries."""
