"""What the pipeline should give. A reference gets the inputs and params that it names."""

import numpy as np
from numpy.typing import NDArray


def sharpen(x: NDArray[np.float32], gain: float) -> NDArray[np.floating]:
    padded = np.pad(x.astype(np.float64), 1, mode="edge")
    return gain * padded[1:-1] - (padded[:-2] + padded[1:-1] + padded[2:]) / 3
