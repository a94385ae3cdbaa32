"""GPU pipelines from YAML."""
