"""A user's kernel, for test_library.py."""

from numba import cuda


@cuda.jit
def spread(x, sums, signs):
    i = cuda.grid(1)
    if i < len(x):
        sums[i] = 0
        for j in range(x.shape[1]):
            sums[i] += x[i, j]
            signs[i, j] = x[i, j] > 0
