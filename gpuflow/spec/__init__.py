"""YAML with line numbers, expressions, and the models that validate a pipeline."""
