"""The discrete Fourier transform, as small matrix products, which both targets do well."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from symfx.graph import Apply, Constant, Variable
from symfx.util.dtypes import Array

from .base import Gradients, Primitive
from .products import dot
from .views import reshape
from .windows import Pad

__all__ = ["Fourier"]

LONGEST_DIRECT = 64
"""The longest transform that is computed as one matrix product."""

LONGEST_DIRECT_PRIME = 400
"""The same for a prime length, which cannot be factored."""


@dataclass(frozen=True)
class Fourier(Primitive):
    """Transforms a tensor `(..., n, 2)` along `n`, without scaling it.

    The last axis holds the real and the imaginary part. `sign` is that of the exponent.
    """

    sign: int

    def make_node(self, x: Variable) -> Apply:
        return self.node([x], x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array) -> Array:
        z = x[..., 0] + 1j * x[..., 1].astype("float64")
        if z.size:
            z = np.fft.fft(z) if self.sign < 0 else np.fft.ifft(z, norm="forward")
        return _pairs(z, x.dtype)

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Gradients:
        return [Fourier(-self.sign)(g)]

    def expand(self, node: Apply) -> Variable:
        (x,) = node.inputs
        n = int(x.static_shape[-2])
        if n == 1 or 0 in x.static_shape:
            return x
        factor = max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0)
        is_prime = factor == 1
        if n <= (LONGEST_DIRECT_PRIME if is_prime else LONGEST_DIRECT):
            return self._direct(x, n)
        return self._by_convolution(x, n) if is_prime else self._factored(x, factor, n // factor)

    def _direct(self, x: Variable, n: int) -> Variable:
        """Multiply by the transform's matrix, written out in real numbers."""
        roots = self._roots(n, n, n)
        matrix = _pairs(np.stack([roots, 1j * roots], 1), x.dtype).reshape(2 * n, 2 * n)
        return reshape(dot(reshape(x, [-1, 2 * n]), Constant(matrix)), x.static_shape)

    def _roots(self, rows: int, columns: int, n: int) -> Array:
        """The matrix of `w ** (row * column)`, where `w` is `exp(sign * 2j * pi / n)`."""
        return np.exp(self.sign * 2j * np.pi / n * (np.outer(range(rows), range(columns)) % n))

    def _factored(self, x: Variable, low: int, high: int) -> Variable:
        """Split a transform of length `low * high` into shorter ones, as Cooley and Tukey do."""
        columns = self(reshape(x, [-1, low, high, 2]).swapaxes(1, 2))
        twiddled = _times(columns, self._roots(high, low, low * high))
        return reshape(self(twiddled.swapaxes(1, 2)).swapaxes(1, 2), x.static_shape)

    def _by_convolution(self, x: Variable, n: int) -> Variable:
        """Use Bluestein's algorithm: a convolution, by transforms of a power-of-two length."""
        size = 1 << (2 * n - 2).bit_length()
        rows = math.prod(x.static_shape[:-2])
        chirp = np.exp(self.sign * 1j * np.pi / n * (np.arange(n) ** 2 % (2 * n)))
        wrapped = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
        pad = Pad(((0, 1, rows), (0, 1, size), (0, 1, 2)))
        padded = pad(_times(reshape(x, [rows, n, 2]), chirp))
        convolved = Fourier(1)(_times(Fourier(-1)(padded), np.fft.fft(wrapped) / size))
        return reshape(_times(convolved[:, :n], chirp), x.static_shape)


def _pairs(z: Array, dtype: DTypeLike | None) -> Array:
    """Complex numbers as a last axis of real and imaginary parts."""
    return np.stack([z.real, z.imag], -1).astype(dtype)


def _times(x: Variable, z: Array) -> Variable:
    """Multiply a tensor of such pairs by complex constants."""
    return x[..., :1] * _pairs(z, x.dtype) + x[..., 1:] * _pairs(1j * z, x.dtype)
