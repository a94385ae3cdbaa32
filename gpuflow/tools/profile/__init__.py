"""``gpuflow profile``: measuring a pipeline, judging the figures, and showing them."""
