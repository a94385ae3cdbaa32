"""Runs a plan on CUDA streams, events and graphs."""
