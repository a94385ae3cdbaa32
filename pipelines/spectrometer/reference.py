import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def power_after(samples, power, taps, points, frames):
    """`power` arrives as it was before this item."""
    length = taps * points
    weights = np.sinc((np.arange(length) - (length - 1) / 2) / points) * np.hanning(length)
    signal = np.pad(samples, (0, -len(samples) % points))[: (taps - 1 + frames) * points]
    # A polyphase filter bank is a long windowed FFT of which every taps-th channel is kept.
    spectra = np.fft.rfft(sliding_window_view(signal, length)[::points] * weights)[:, ::taps]
    return power + (abs(spectra) ** 2).sum(axis=0)
