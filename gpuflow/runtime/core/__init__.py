"""Takes flights through the lanes, in one order for all callers."""
