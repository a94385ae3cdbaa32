"""Sources and sinks of items."""
