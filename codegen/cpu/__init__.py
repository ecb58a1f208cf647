"""The CPU target: fused, vectorised Numba loops on a pool of threads."""
