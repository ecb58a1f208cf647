"""Fourier transforms. A complex tensor has a last axis with its real and imaginary part.

`norm` is None to divide the inverse by the size, "ortho" to divide both by its root, or "no_norm".
"""

from __future__ import annotations

from typing import Any

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.tensor.arranging import pad
from symfx.tensor.expecting import Expect
from symfx.util import dtypes
from symfx.util.checks import check_choice

__all__ = ["batched_complex_dot", "conv2d_fft", "irfft", "rfft"]


def _checked(function: str, x: Any, norm: str | None, least: int) -> Variable:
    check_choice("norm, unless it is None,", norm or "ortho", ("ortho", "no_norm"))
    if (x := as_variable(x)).ndim < least:
        raise TypeError(
            f"{function} needs a rank of {least} or more, with a batch first: not {x.type}"
        )
    return x if x.dtype in dtypes.FLOATS else x.astype(None)


def _along(sign: int, z: Variable, axes: range) -> Variable:
    for axis in axes:
        z = ops.Fourier(sign)(z.swapaxes(axis, -2)).swapaxes(axis, -2)
    return z


def _size(x: Variable) -> Variable:
    return ops.product_of(ops.lengths(x)[1:]).astype(x.dtype)


def rfft(x: Any, norm: str | None = None) -> Variable:
    """Over all axes but the first: from `(B, ..., n)` to `(B, ..., n // 2 + 1, 2)`."""
    x = _checked("rfft", x, norm, 2)
    half = ops.Fourier(-1)(ops.stack([x, ops.zeros_like(x)], -1))[..., : x.shape[-1] // 2 + 1, :]
    z = _along(-1, half, range(1, x.ndim - 1))
    return z / ops.sqrt(_size(x)) if norm == "ortho" else z


def irfft(x: Any, norm: str | None = None, is_odd: bool = False) -> Variable:
    """The inverse of `rfft`. `is_odd` says whether the last axis of the result is."""
    z = _checked("irfft", x, norm, 3)
    z = ops.SpecifyShape(ValueError, "irfft: x")(z, [*ops.lengths(z)[:-1], 2])
    bins = ops.arange(z.shape[-2])[:, None]
    n = 2 * z.shape[-2] - 2 + int(is_odd)
    z = _along(1, z, range(1, z.ndim - 2)) * ops.switch((bins > 0) & (2 * bins < n), 2, 1)
    y = ops.Fourier(1)(pad(z, [*[(0, 0)] * (z.ndim - 2), (0, n - z.shape[-2]), (0, 0)]))[..., 0]
    return y if norm == "no_norm" else y / (ops.sqrt(_size(y)) if norm else _size(y))


def batched_complex_dot(a: Any, b: Any) -> Variable:
    """The complex matrix products of `(B, m, k, 2)` and `(B, k, n, 2)`."""
    expect = Expect("batched_complex_dot")
    a, b = expect("a", a, "B m k 2"), expect("b", b, "B k n 2")
    (p, q), (r, s) = ((z[..., 0], z[..., 1]) for z in (a, b))
    return ops.stack([p @ r - q @ s, p @ s + q @ r], -1)


def conv2d_fft(input: Any, filters: Any, border_mode: str = "valid") -> Variable:
    """`conv2d`, "valid" or "full", as one complex product for each frequency."""
    check_choice("border_mode", border_mode, ("valid", "full"))
    expect = Expect("conv2d_fft")
    x, w = expect("input", input, "B C H W"), expect("filters", filters, "F C kh kw")
    B, F, H, W, kh, kw = expect["B F H W kh kw"]
    shape = ops.conv2d(x, w, border_mode=border_mode).shape  # which checks that the filters fit
    high, wide = (H + kh - 1, W + kw - 1) if border_mode == "full" else (H, W)
    bins = (wide + 1) // 2  # the transform's length is twice this, and so even

    def spectra(z: Variable) -> Variable:
        """`(frequencies, the first two axes, 2)`."""
        first, second, rows, columns = ops.lengths(z)
        z = pad(z, [(0, 0), (0, 0), (0, high - rows), (0, 2 * bins - columns)])
        z = rfft(ops.reshape(z, [first * second, high, 2 * bins]))
        return ops.reshape(z, [first, second, high * (bins + 1), 2]).transpose(2, 0, 1, 3)

    product = batched_complex_dot(spectra(x), spectra(w).swapaxes(1, 2)).transpose(1, 2, 0, 3)
    y = irfft(ops.reshape(product, [B * F, high, bins + 1, 2]))
    return ops.reshape(y[:, high - shape[2] :, wide - shape[3] : wide], shape)
