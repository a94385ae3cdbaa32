"""Items on a Ray cluster."""
