"""Runs a plan, and the user's CUDA source, on the host's cores."""
