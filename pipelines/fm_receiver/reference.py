import numpy as np


def low_pass(samples, cutoff, rate, step):
    taps = np.sinc(2 * cutoff / rate * np.arange(-16 * step, 16 * step + 1)) * np.hamming(32 * step + 1)
    return np.convolve(samples, taps / taps.sum(), "same")


def sound(radio, rate, tau, step):
    """Without the margins."""
    phase = np.unwrap(np.angle(low_pass(radio, 100e3, rate, step)))
    swing = low_pass(np.diff(phase) * rate / (2 * np.pi * 75e3), 15e3, rate, step)[::step]
    decay = np.exp(-1 / (48000 * tau))
    return np.convolve(swing, (1 - decay) * decay ** np.arange(128))[128 : len(swing) - 128]
