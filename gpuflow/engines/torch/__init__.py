"""PyTorch programs. `preparing` turns one into a `script`, which `cached` keeps and `engine` runs."""
