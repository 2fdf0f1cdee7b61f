"""Saved programs, which need only NumPy."""
