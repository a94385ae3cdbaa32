import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def correlate(plane, weights):
    padded = np.pad(plane, len(weights) // 2, mode="edge")
    return np.einsum("yxij,ij->yx", sliding_window_view(padded, weights.shape), weights)


def grey(photo):
    return (photo @ np.array([77, 150, 29]) + 128) // 256


def blurred(photo):
    gaussian = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1])
    return (np.dstack([correlate(photo[..., colour], gaussian) for colour in range(3)]) + 128) // 256


def edges(photo):
    sobel = np.outer([1, 2, 1], [-1, 0, 1])
    strength = abs(correlate(grey(photo), sobel)) + abs(correlate(grey(photo), sobel.T))
    return np.minimum(strength // 2, 255)


def histogram(photo):
    return np.bincount(grey(photo).ravel(), minlength=256)
