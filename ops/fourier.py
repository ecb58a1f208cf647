"""The discrete Fourier transform, as small matrix products, which both targets do well."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, Constant, Variable
from symfx.util.dtypes import Array

from .base import Primitive
from .products import dot
from .views import reshape
from .windows import Pad

__all__ = ["Fourier"]

DIRECT = 64  # the longest transform that is one product
DIRECT_PRIME = 400  # and the longest, if its length has no factors


@dataclass(frozen=True)
class Fourier(Primitive):
    """Of `(..., n, 2)`, real then imaginary part, along `n`. `sign` is that of the exponent."""

    sign: int

    def make_node(self, x: Any) -> Apply:
        return self.node([x], x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array) -> Any:
        z = x[..., 0] + 1j * x[..., 1].astype("float64")
        if z.size:
            z = np.fft.fft(z) if self.sign < 0 else np.fft.ifft(z, norm="forward")
        return _pairs(z, x.dtype)

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Sequence[Any]:
        return [Fourier(-self.sign)(g)]

    def expand(self, node: Apply) -> Variable:
        (x,), n = node.inputs, int(node.inputs[0].static_shape[-2])
        if n == 1 or 0 in x.static_shape:
            return x
        low = max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0)
        if n <= (DIRECT if low > 1 else DIRECT_PRIME):
            w = self._roots(n, n, n)
            matrix = _pairs(np.stack([w, 1j * w], 1), x.dtype).reshape(2 * n, 2 * n)
            return reshape(dot(reshape(x, [-1, 2 * n]), Constant(matrix)), x.static_shape)
        return self._factored(x, low, n // low) if low > 1 else self._by_convolution(x, n)

    def _roots(self, rows: int, columns: int, n: int) -> Array:
        return np.exp(self.sign * 2j * np.pi / n * (np.outer(range(rows), range(columns)) % n))

    def _factored(self, x: Variable, low: int, high: int) -> Variable:
        """Cooley and Tukey's step."""
        columns = self(reshape(x, [-1, low, high, 2]).swapaxes(1, 2))
        turned = _times(columns, self._roots(high, low, low * high))
        return reshape(self(turned.swapaxes(1, 2)).swapaxes(1, 2), x.static_shape)

    def _by_convolution(self, x: Variable, n: int) -> Variable:
        """Bluestein's way, through transforms whose length is a power of two."""
        size, rows = 1 << (2 * n - 2).bit_length(), math.prod(x.static_shape[:-2])
        chirp = np.exp(self.sign * 1j * np.pi / n * (np.arange(n) ** 2 % (2 * n)))
        wrapped = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
        padded = Pad(((0, 1, rows), (0, 1, size), (0, 1, 2)))(
            _times(reshape(x, [rows, n, 2]), chirp)
        )
        spread = Fourier(1)(_times(Fourier(-1)(padded), np.fft.fft(wrapped) / size))
        return reshape(_times(spread[:, :n], chirp), x.static_shape)


def _pairs(z: Array, dtype: Any) -> Array:
    return np.stack([z.real, z.imag], -1).astype(dtype)


def _times(x: Variable, z: Array) -> Variable:
    """The complex product with constants."""
    return x[..., :1] * _pairs(z, x.dtype) + x[..., 1:] * _pairs(1j * z, x.dtype)
