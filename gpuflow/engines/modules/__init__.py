"""Models that gpuflow exports itself: those of transformers, and those that a function builds."""
