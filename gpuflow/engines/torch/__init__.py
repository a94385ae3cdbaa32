"""PyTorch programs. A start from the cache imports only `engine`, `cached`, `script` and `reading`."""
