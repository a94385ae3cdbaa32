"""cuBLAS and cuFFT."""
