import numpy as np

CHANNELS = [2, 11, 6, 7]


def pulses(frame, threshold):
    above = frame[CHANNELS] > threshold
    return np.argwhere(above[:, 1:] & ~above[:, :-1]) + np.array([0, 1])


def same_rows(got, expected):
    return sorted(got.tolist()) == sorted(expected.tolist())
