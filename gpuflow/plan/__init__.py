"""From ops to an immutable plan of streams, events and memory. Needs no GPU."""
