"""Evaluates a spec top to bottom and lowers each node to ops."""
