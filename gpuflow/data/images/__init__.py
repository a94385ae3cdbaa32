"""Pictures: decoded once, then turned, converted and resized a band of rows at a time."""
