"""Fourier transforms. A complex tensor has a last axis with its real and imaginary part.

`norm` is None to divide the inverse by the size, "ortho" to divide both by its root, or "no_norm".
"""

from __future__ import annotations

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.ops import rounds_once
from symfx.tensor.arranging import pad
from symfx.tensor.expecting import Expect
from symfx.util import dtypes
from symfx.util.checks import check_choice

__all__ = ["batched_complex_dot", "conv2d_fft", "irfft", "rfft"]

# The sign of the exponent, in each direction.
FORWARD = -1
INVERSE = 1


def _checked(function: str, x: TensorLike, norm: str | None, least_rank: int) -> Variable:
    """Check the arguments of a transform, and return `x` as floats."""
    check_choice("norm, unless it is None,", norm or "ortho", ("ortho", "no_norm"))
    x = as_variable(x)
    if x.ndim < least_rank:
        raise TypeError(
            f"{function} needs a rank of {least_rank} or more, with a batch first: not {x.type}"
        )
    return x if x.dtype in dtypes.FLOATS else x.astype("floatX")


def _transformed(sign: int, z: Variable, axes: range) -> Variable:
    """Transform a complex tensor along each of some axes."""
    for axis in axes:
        z = ops.Fourier(sign)(z.swapaxes(axis, -2)).swapaxes(axis, -2)
    return z


def _signal_size(x: Variable) -> Variable:
    """The number of elements in each signal of a batch, in the batch's dtype."""
    return ops.product_of(ops.lengths(x)[1:]).astype(x.dtype)


@rounds_once
def rfft(x: TensorLike, norm: str | None = None) -> Variable:
    """The Fourier transform of real signals, over all axes but the first.

    It takes `(B, ..., n)` to `(B, ..., n // 2 + 1, 2)`.
    """
    x = _checked("rfft", x, norm, least_rank=2)
    whole = ops.Fourier(FORWARD)(ops.stack([x, ops.zeros_like(x)], -1))
    half = whole[..., : x.shape[-1] // 2 + 1, :]
    z = _transformed(FORWARD, half, range(1, x.ndim - 1))
    return z / ops.sqrt(_signal_size(x)) if norm == "ortho" else z


@rounds_once
def irfft(x: TensorLike, norm: str | None = None, is_odd: bool = False) -> Variable:
    """The inverse of `rfft`. `is_odd` says whether the result's last axis has an odd length."""
    z = _checked("irfft", x, norm, least_rank=3)
    z = ops.SpecifyShape(ValueError, "irfft: x")(z, [*ops.lengths(z)[:-1], 2])
    bins = ops.arange(z.shape[-2])[:, None]
    length = 2 * z.shape[-2] - 2 + int(is_odd)
    z = _transformed(INVERSE, z, range(1, z.ndim - 2))

    # A bin whose conjugate was left out counts twice, and zeros stand in for the conjugates.
    z = z * ops.switch((bins > 0) & (2 * bins < length), 2, 1)
    leading = [(0, 0)] * (z.ndim - 2)
    whole = pad(z, [*leading, (0, length - z.shape[-2]), (0, 0)])
    y = ops.Fourier(INVERSE)(whole)[..., 0]
    if norm == "no_norm":
        return y
    size = _signal_size(y)
    return y / ops.sqrt(size) if norm == "ortho" else y / size


@rounds_once
def batched_complex_dot(a: TensorLike, b: TensorLike) -> Variable:
    """The complex matrix products of `(B, m, k, 2)` and `(B, k, n, 2)`."""
    expect = Expect("batched_complex_dot")
    a = expect("a", a, "B m k 2")
    b = expect("b", b, "B k n 2")
    a_real, a_imag = a[..., 0], a[..., 1]
    b_real, b_imag = b[..., 0], b[..., 1]
    real = a_real @ b_real - a_imag @ b_imag
    imag = a_real @ b_imag + a_imag @ b_real
    return ops.stack([real, imag], -1)


@rounds_once
def conv2d_fft(input: TensorLike, filters: TensorLike, border_mode: str = "valid") -> Variable:
    """The "valid" or "full" `conv2d`, computed as one complex product for each frequency."""
    check_choice("border_mode", border_mode, ("valid", "full"))
    expect = Expect("conv2d_fft")
    x = expect("input", input, "B C H W")
    w = expect("filters", filters, "F C kh kw")
    B, F, H, W, kh, kw = expect["B F H W kh kw"]
    shape = ops.conv2d(x, w, border_mode=border_mode).shape  # This checks that the filters fit.
    height, width = (H + kh - 1, W + kw - 1) if border_mode == "full" else (H, W)
    half = (width + 1) // 2  # The transform's length is twice this, and so even.

    def spectra(z: Variable) -> Variable:
        """Transform each image of `(m, n, rows, columns)`, to give `(frequencies, m, n, 2)`."""
        m, n, rows, columns = ops.lengths(z)
        z = pad(z, [(0, 0), (0, 0), (0, height - rows), (0, 2 * half - columns)])
        z = rfft(ops.reshape(z, [m * n, height, 2 * half]))
        return ops.reshape(z, [m, n, height * (half + 1), 2]).transpose(2, 0, 1, 3)

    product = batched_complex_dot(spectra(x), spectra(w).swapaxes(1, 2)).transpose(1, 2, 0, 3)
    y = irfft(ops.reshape(product, [B * F, height, half + 1, 2]))
    return ops.reshape(y[:, height - shape[2] :, width - shape[3] : width], shape)
