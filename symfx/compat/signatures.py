"""Functions of symfx's with their arguments in Theano's order, and by Theano's dtype rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

import symfx as sx
import symfx.tensor as T
from symfx.compat.flags import config
from symfx.compat.promotion import as_tensor, promoted
from symfx.graph import TensorLike, Variable
from symfx.util.dtypes import Array


def alloc(value: TensorLike, *shape: Any) -> Variable:
    """A tensor of some shape that is filled with `value`, and has its dtype."""
    return T.alloc(as_tensor(value), *shape)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> Variable:
    """Evenly spaced numbers, which are int64 or else have the common dtype of the arguments."""
    common = np.result_type(*(as_tensor(x).dtype for x in (start, stop, step) if x is not None))
    return T.arange(start, stop, step, common if dtype is None and common.kind == "f" else dtype)


def fill(model: TensorLike, value: TensorLike) -> Variable:
    """`value` in the shape of `model`, with its own dtype."""
    return T.fill(model, as_tensor(value))


def inv(a: TensorLike) -> Variable:
    """The reciprocal."""
    return T.true_div(*promoted(1.0, a))


def largest(*args: TensorLike) -> Variable:
    """The elementwise maximum of any number of tensors."""
    return functools.reduce(T.maximum, promoted(*args))


def smallest(*args: TensorLike) -> Variable:
    """The elementwise minimum of any number of tensors."""
    return functools.reduce(T.minimum, promoted(*args))


def ceil_intdiv(a: TensorLike, b: TensorLike) -> Variable:
    """The quotient, rounded up."""
    x, y = promoted(a, b)
    return x // y + T.neq(x % y, 0)


def zeros_like(model: TensorLike, dtype: DTypeLike | None = None, opt: bool = False) -> Variable:
    """Zeros in the shape of `model`. `opt` has no effect."""
    return T.zeros_like(as_tensor(model), dtype)


def ones_like(model: TensorLike, dtype: DTypeLike | None = None, opt: bool = False) -> Variable:
    """Ones in the shape of `model`. `opt` has no effect."""
    return T.ones_like(as_tensor(model), dtype)


def mean(
    input: TensorLike,
    axis: Any = None,
    dtype: DTypeLike | None = None,
    op: bool = False,
    keepdims: bool = False,
    acc_dtype: Any = None,
    **options: Any,
) -> Variable:
    """The mean along some axes. `op` and `acc_dtype` have no effect."""
    options.pop("no_zeros_in_input", None)
    return T.mean(as_tensor(input), axis, dtype=dtype, keepdims=keepdims, **options)


def var(
    input: TensorLike,
    axis: Any = None,
    ddof: int = 0,
    keepdims: bool = False,
    corrected: bool = False,
) -> Variable:
    """The variance. With `corrected`, the rounding error of the mean is taken out of it."""
    x = as_tensor(input)
    usual = T.var(x, axis, ddof, keepdims)
    if not corrected:
        return usual
    error = T.mean(x - T.mean(x, axis, keepdims=True), axis, keepdims=keepdims) ** 2
    count = (x.size // usual.size).astype(usual.dtype)
    return usual - error * (count / (count - ddof))


def std(
    input: TensorLike,
    axis: Any = None,
    ddof: int = 0,
    keepdims: bool = False,
    corrected: bool = False,
) -> Variable:
    """The square root of `var`."""
    return (
        T.sqrt(var(input, axis, ddof, keepdims, True))
        if corrected
        else T.std(as_tensor(input), axis, ddof, keepdims)
    )


def set_subtensor(
    x: Variable, y: TensorLike, inplace: bool = False, tolerate_inplace_aliasing: bool = False
) -> Variable:
    """The tensor of which `x` is a part, with `y` in its place."""
    return T.set_subtensor(x, y)


def inc_subtensor(
    x: Variable,
    y: TensorLike,
    inplace: bool = False,
    set_instead_of_inc: bool = False,
    tolerate_inplace_aliasing: bool = False,
) -> Variable:
    """The tensor of which `x` is a part, with `y` added to that part."""
    return T.set_subtensor(x, y) if set_instead_of_inc else T.inc_subtensor(x, y)


def abstract_conv2d(
    input: TensorLike,
    filters: TensorLike,
    input_shape: Any = None,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = (1, 1),
    filter_flip: bool = True,
    filter_dilation: Any = (1, 1),
    num_groups: int = 1,
    unshared: bool = False,
    **options: Any,
) -> Variable:
    """The `conv2d` of `abstract_conv`, which has no `image_shape` among its positional arguments."""
    options |= {"filter_dilation": filter_dilation, "num_groups": num_groups, "unshared": unshared}
    return T.nnet.conv2d(
        input, filters, input_shape, filter_shape, border_mode, subsample, filter_flip, **options
    )


def max_pool_2d_same_size(input: TensorLike, patch_size: Sequence[int]) -> Variable:
    """The maximum of each patch in its own place, and zeros elsewhere."""
    x = as_tensor(input).copy()
    pooled = T.signal.pool.pool_2d(x, patch_size, ignore_border=True)
    result: Variable = sx.grad(None, x, known_grads={pooled: pooled})
    return result


def xlogx(x: TensorLike) -> Variable:
    """`x * log(x)`, which is 0 at 0."""
    value = as_tensor(x)
    return T.special.xlogy(value, value)


def asarray(a: Any, dtype: Any, order: Any = None) -> Array:
    """NumPy's `asarray`, for which "floatX" is a dtype too."""
    return np.asarray(a, config.floatX if str(dtype) == "floatX" else dtype, order)


def use_device(device: str, force: bool = False, **options: Any) -> None:
    """Choose the device of the functions that are made from now on, as `sandbox.cuda.use` did."""
    config.device, config.force_device = device, force
