"""Pipelines, executors and items in flight."""
