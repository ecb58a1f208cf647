"""Theano's functions of convolution, which check their options and apply the ops."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from symfx.graph import TensorLike, Variable, as_variable
from symfx.util.checks import check_choice, check_integer

from .convolution import Conv, ConvFilterGrad, ConvInputGrad, Geometry
from .shapes import as_shape
from .windows import PerAxis, per_axis

__all__ = [
    "conv2d", "conv2d_grad_wrt_inputs", "conv2d_grad_wrt_weights", "conv3d",
    "conv3d_grad_wrt_inputs", "conv3d_grad_wrt_weights", "geometry_of",
]  # fmt: skip

PartialShape: TypeAlias = Sequence[int | Variable | None]
"""A shape in which an extent may be symbolic, or None if it is not given."""


def geometry_of(
    border_mode: str | PerAxis,
    subsample: PerAxis,
    flip: bool,
    dilation: PerAxis,
    groups: int,
    rank: int = 2,
) -> Geometry:
    """Check Theano's options of a convolution over `rank` axes, and return them as a `Geometry`."""
    border: str | tuple[int, ...]
    if isinstance(border_mode, str):
        check_choice("border_mode, unless it is a number,", border_mode, ("valid", "full", "half"))
        border = (0,) * rank if border_mode == "valid" else border_mode
    else:
        border = per_axis("border_mode", border_mode, rank, least=0)
    check_integer("num_groups", groups, 1, 2**31)
    return Geometry(
        border,
        stride=per_axis("subsample", subsample, rank, least=1),
        dilation=per_axis("filter_dilation", dilation, rank, least=1),
        groups=int(groups),
        flip=bool(flip),
    )


def _declared(name: str, value: TensorLike, shape: PartialShape | None) -> Variable:
    """Convert an operand to a variable, and check it against the shape that was declared for it.

    Theano's optional shapes only helped it choose an algorithm, so they have no other effect here.
    """
    x = as_variable(value)
    known = [None if isinstance(n, Variable) else n for n in shape or ()]
    if known and not x.type.admits(tuple(known)):
        raise ValueError(f"{name} is {shape}, but the tensor is {x.type}")
    return x


def conv2d(
    input: TensorLike,
    filters: TensorLike,
    input_shape: PartialShape | None = None,
    filter_shape: PartialShape | None = None,
    border_mode: str | PerAxis = "valid",
    subsample: PerAxis = (1, 1),
    filter_flip: bool = True,
    image_shape: PartialShape | None = None,
    filter_dilation: PerAxis = (1, 1),
    num_groups: int = 1,
) -> Variable:
    """Convolve images `(B, C, H, W)` with filters `(F, C / num_groups, kh, kw)`.

    With `k` the dilated size, the border of zeros is 0 ("valid"), `k - 1` ("full"), `k // 2`
    ("half"), or the given number. An axis has `(n + 2 * border - k) // stride + 1` outputs.

    >>> import numpy as np
    >>> from symfx import function
    >>> y = conv2d(np.float32([[[[0, 1, 2]]]]), np.float32([[[[1, 10]]]]))
    >>> function([], y, device="numpy")()
    array([[[[ 1., 12.]]]], dtype=float32)
    """
    geometry = geometry_of(border_mode, subsample, filter_flip, filter_dilation, num_groups)
    x = _declared("input_shape", input, input_shape or image_shape)
    return Conv(geometry)(x, _declared("filter_shape", filters, filter_shape))


def conv3d(
    input: TensorLike,
    filters: TensorLike,
    input_shape: PartialShape | None = None,
    filter_shape: PartialShape | None = None,
    border_mode: str | PerAxis = "valid",
    subsample: PerAxis = 1,
    filter_flip: bool = True,
    filter_dilation: PerAxis = 1,
    num_groups: int = 1,
) -> Variable:
    """Convolve volumes `(B, C, D, H, W)` with filters `(F, C / num_groups, kd, kh, kw)`.

    The options are those of `conv2d`.
    """
    geometry = geometry_of(border_mode, subsample, filter_flip, filter_dilation, num_groups, 3)
    x = _declared("input_shape", input, input_shape)
    return Conv(geometry)(x, _declared("filter_shape", filters, filter_shape))


def _full_shape(
    name: str, shape: PartialShape | Variable, inferred: Sequence[Variable], ndim: int
) -> Variable:
    """Complete an adjoint's output shape, taking the first two extents from `inferred` if None."""
    if isinstance(shape, Variable):
        return as_shape(shape, ndim)
    if len(shape) != ndim or any(n is None for n in shape[2:]):
        raise ValueError(f"{name} must have {ndim} extents, known after the first two: {shape}")
    return as_shape([inferred[axis] if n is None else n for axis, n in enumerate(shape)])


def conv_grad_wrt_inputs(
    rank: int,
    output_grad: TensorLike,
    filters: TensorLike,
    input_shape: PartialShape | Variable,
    filter_shape: PartialShape | None = None,
    border_mode: str | PerAxis = "valid",
    subsample: PerAxis = 1,
    filter_flip: bool = True,
    filter_dilation: PerAxis = 1,
    num_groups: int = 1,
) -> Variable:
    """The gradient of a convolution with respect to its input, which is the transposed convolution.

    The result has `input_shape`, whose first two extents may be None. The other options are those
    of the forward convolution.
    """
    geometry = geometry_of(border_mode, subsample, filter_flip, filter_dilation, num_groups, rank)
    g = as_variable(output_grad)
    w = _declared("filter_shape", filters, filter_shape)
    inferred = [g.shape[0], w.shape[1] * num_groups]
    shape = _full_shape("input_shape", input_shape, inferred, rank + 2)
    return ConvInputGrad(geometry)(g, w, shape)


def conv_grad_wrt_weights(
    rank: int,
    input: TensorLike,
    output_grad: TensorLike,
    filter_shape: PartialShape | Variable,
    input_shape: PartialShape | None = None,
    border_mode: str | PerAxis = "valid",
    subsample: PerAxis = 1,
    filter_flip: bool = True,
    filter_dilation: PerAxis = 1,
    num_groups: int = 1,
) -> Variable:
    """The gradient of a convolution with respect to its filters.

    The result has `filter_shape`, whose first two extents may be None. The other options are those
    of the forward convolution.
    """
    geometry = geometry_of(border_mode, subsample, filter_flip, filter_dilation, num_groups, rank)
    x = _declared("input_shape", input, input_shape)
    g = as_variable(output_grad)
    inferred = [g.shape[1], x.shape[1] // num_groups]
    shape = _full_shape("filter_shape", filter_shape, inferred, rank + 2)
    return ConvFilterGrad(geometry)(x, g, shape)


def _of_rank(function: Callable[..., Variable], rank: int) -> partial[Variable]:
    """Fix the first argument of a function, and keep its docstring."""
    bound = partial(function, rank)
    bound.__doc__ = function.__doc__
    return bound


conv2d_grad_wrt_inputs = _of_rank(conv_grad_wrt_inputs, 2)
conv3d_grad_wrt_inputs = _of_rank(conv_grad_wrt_inputs, 3)
conv2d_grad_wrt_weights = _of_rank(conv_grad_wrt_weights, 2)
conv3d_grad_wrt_weights = _of_rank(conv_grad_wrt_weights, 3)
