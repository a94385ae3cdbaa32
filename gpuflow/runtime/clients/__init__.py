"""The ways to give the core items: streams, futures and `map`."""
