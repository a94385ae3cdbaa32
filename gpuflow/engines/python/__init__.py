"""The user's Python functions."""
