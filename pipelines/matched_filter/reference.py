import numpy as np


def echoes(received, length, factor):
    chirp = np.exp(1j * np.pi / length * np.arange(length) ** 2)
    match = sum(np.roll(received, -delay, axis=1) * weight for delay, weight in enumerate(chirp.conj()))
    power = abs(match) ** 2
    return np.argwhere(power > factor * power.mean(axis=1, keepdims=True))
