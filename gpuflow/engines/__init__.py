"""Inference engines and user functions, bound to gpuflow's memory and streams."""
