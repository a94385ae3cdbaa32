"""Tools that study a pipeline: where its time goes, whether it is right, and which settings are fastest."""
