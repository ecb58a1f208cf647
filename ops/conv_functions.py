"""Theano's functions of convolution, which check their options and apply the ops."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from symfx.graph import Variable, as_variable
from symfx.util.checks import check_choice, check_integer

from .convolution import Conv, ConvFilterGrad, ConvInputGrad, Geometry
from .shapes import as_shape
from .windows import per_axis

__all__ = [
    "conv2d", "conv2d_grad_wrt_inputs", "conv2d_grad_wrt_weights", "conv3d",
    "conv3d_grad_wrt_inputs", "conv3d_grad_wrt_weights", "geometry_of",
]  # fmt: skip


def geometry_of(
    border_mode: Any, subsample: Any, flip: Any, dilation: Any, groups: Any, rank: int = 2
) -> Geometry:
    if isinstance(border_mode, str):
        check_choice("border_mode, unless it is a number,", border_mode, ("valid", "full", "half"))
    if not isinstance(border_mode, str) or border_mode == "valid":
        border_mode = per_axis(
            "border_mode", 0 if isinstance(border_mode, str) else border_mode, rank, 0
        )
    check_integer("num_groups", groups, 1, 2**31)
    steps = (
        per_axis("subsample", subsample, rank, 1),
        per_axis("filter_dilation", dilation, rank, 1),
    )
    return Geometry(border_mode, *steps, int(groups), bool(flip))


def _declared(name: str, value: Any, shape: Any) -> Variable:
    """Theano's optional shapes only helped it choose an algorithm, so they are merely checked."""
    x = as_variable(value)
    known = [None if isinstance(n, Variable) else n for n in shape or ()]
    if known and not x.type.admits(tuple(known)):
        raise ValueError(f"{name} is {shape}, but the tensor is {x.type}")
    return x


def conv2d(
    input: Any,
    filters: Any,
    input_shape: Any = None,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    filter_flip: bool = True,
    image_shape: Any = None,
    filter_dilation: Any = (1, 1),
    num_groups: int = 1,
) -> Variable:
    """Images `(B, C, H, W)` convolved with filters `(F, C / num_groups, kh, kw)`.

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
    input: Any,
    filters: Any,
    input_shape: Any = None,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = 1,
    filter_flip: bool = True,
    filter_dilation: Any = 1,
    num_groups: int = 1,
) -> Variable:
    """As `conv2d`, of volumes `(B, C, D, H, W)` with filters `(F, C / num_groups, kd, kh, kw)`."""
    geometry = geometry_of(border_mode, subsample, filter_flip, filter_dilation, num_groups, 3)
    x = _declared("input_shape", input, input_shape)
    return Conv(geometry)(x, _declared("filter_shape", filters, filter_shape))


def _full_shape(name: str, shape: Any, inferred: Sequence[Any], ndim: int) -> Variable:
    """The first two extents follow from the operands, so they may be None."""
    if isinstance(shape, Variable):
        return as_shape(shape, ndim)
    if len(shape) != ndim or any(n is None for n in shape[2:]):
        raise ValueError(f"{name} must have {ndim} extents, known after the first two: {shape}")
    return as_shape([inferred[axis] if n is None else n for axis, n in enumerate(shape)])


def conv_grad_wrt_inputs(
    rank: int,
    output_grad: Any,
    filters: Any,
    input_shape: Any,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = 1,
    filter_flip: bool = True,
    filter_dilation: Any = 1,
    num_groups: int = 1,
) -> Variable:
    """The transposed convolution. The options are those of the forward one."""
    geometry = geometry_of(border_mode, subsample, filter_flip, filter_dilation, num_groups, rank)
    g, w = as_variable(output_grad), _declared("filter_shape", filters, filter_shape)
    shape = _full_shape("input_shape", input_shape, [g.shape[0], w.shape[1] * num_groups], rank + 2)
    return ConvInputGrad(geometry)(g, w, shape)


def conv_grad_wrt_weights(
    rank: int,
    input: Any,
    output_grad: Any,
    filter_shape: Any,
    input_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = 1,
    filter_flip: bool = True,
    filter_dilation: Any = 1,
    num_groups: int = 1,
) -> Variable:
    """The gradient of a convolution with respect to its filters."""
    geometry = geometry_of(border_mode, subsample, filter_flip, filter_dilation, num_groups, rank)
    x, g = _declared("input_shape", input, input_shape), as_variable(output_grad)
    inferred = [g.shape[1], x.shape[1] // num_groups]
    return ConvFilterGrad(geometry)(
        x, g, _full_shape("filter_shape", filter_shape, inferred, rank + 2)
    )


conv2d_grad_wrt_inputs, conv3d_grad_wrt_inputs = (partial(conv_grad_wrt_inputs, n) for n in (2, 3))
conv2d_grad_wrt_weights, conv3d_grad_wrt_weights = (
    partial(conv_grad_wrt_weights, n) for n in (2, 3)
)
