"""The pipeline that a model stands for: a template for each kind, filled in from its configuration."""
