"""Lowers each kind of node to ops."""
