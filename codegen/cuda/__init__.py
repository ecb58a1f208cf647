"""The CUDA target: Numba CUDA kernels, launched as one CUDA graph for each call."""
