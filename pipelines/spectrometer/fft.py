import numpy as np


def fft(filtered, spectra):
    # NumPy hands CuPy arrays over to CuPy, so this is cuFFT on a GPU and NumPy's own FFT on the CPU.
    spectra[...] = np.fft.rfft(filtered)
