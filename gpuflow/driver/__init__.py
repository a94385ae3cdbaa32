"""Checked CUDA driver calls, owned memory, and the DLPack exchange."""
