"""The functions that Theano keeps in `extra_ops`. Most are NumPy's."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.ops import cumprod, cumsum, searchsorted, squeeze
from symfx.tensor.arranging import along, compress, identity_like, repeat
from symfx.util.checks import check_integer

__all__ = [
    "bincount", "compress", "cumprod", "cumsum", "diff", "fill_diagonal", "repeat", "searchsorted",
    "squeeze", "to_one_hot", "unique",
]  # fmt: skip


def diff(x: TensorLike, n: int = 1, axis: int = -1) -> Variable:
    """The differences `x[i + 1] - x[i]` along an axis, taken `n` times over."""
    check_integer("n", n, 0, 2**31)
    x = as_variable(x)
    (axis,) = ops.normal_axes(axis, x.ndim)
    for _ in range(n):
        x = along(x, axis, slice(1, None)) - along(x, axis, slice(None, -1))
    return x


def to_one_hot(y: TensorLike, nb_class: Variable | int, dtype: DTypeLike | None = None) -> Variable:
    """Encode labels along a new last axis of length `nb_class`: 1 at the label, and 0 elsewhere.

    A label out of range is an IndexError.
    """
    classes = ops.arange(nb_class)
    labels = classes[y]  # Indexing checks the range.
    return ops.cast(ops.eq(ops.shape_padright(labels), classes), dtype)


def bincount(
    x: TensorLike, weights: TensorLike | None = None, minlength: Variable | int | None = None
) -> Variable:
    """Count how often each of 0, 1, ... occurs in an integer vector, or sum its `weights`.

    The result has `max(x) + 1` elements, or `minlength` if that is more. A negative value is an
    IndexError.
    """
    x = as_variable(x)
    increments = ops.cast(1, "int64") if weights is None else as_variable(weights)
    if x.ndim != 1:
        raise TypeError(f"bincount needs a vector, not {x.type}")
    least = ops.shape_padleft(ops.cast(0 if minlength is None else minlength, "int64"))
    length = ops.concatenate([x.astype("int64") + 1, least]).max()
    counts = ops.zeros([length], ops.total_dtype(increments.dtype))
    bins = ops.switch(x < 0, length, x)  # A negative index would count from the end.
    return ops.inc_subtensor(counts[bins], increments)


def fill_diagonal(a: TensorLike, val: TensorLike) -> Variable:
    """A copy of a matrix, with `val` on its main diagonal."""
    x = as_variable(a)
    if x.ndim != 2:
        raise TypeError(f"fill_diagonal needs a matrix, not {x.type}")
    return ops.switch(identity_like(x), ops.cast(val, x.dtype), x)


def unique(
    x: TensorLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Any:
    """The distinct values of the flattened tensor, sorted. Each NaN counts on its own.

    With options, the result is a list. They add, in order: where each value first occurs, each
    element's place among the values, and how often each value occurs.
    """
    flat = as_variable(x).flatten()
    order = ops.argsort(flat)
    length = flat.shape[0]
    values = flat[order]
    places = ops.arange(length)
    is_new = ops.eq(places, 0) | ops.neq(values, values[places - 1])
    firsts = ops.flatnonzero(is_new)
    inverse = ops.set_subtensor(places[order], cumsum(is_new) - 1)
    counts = diff(ops.concatenate([firsts, ops.shape_padleft(length)]))
    index = order[firsts]

    results = [values[firsts]]
    if return_index:
        results.append(index)
    if return_inverse:
        results.append(inverse)
    if return_counts:
        results.append(counts)
    return results if len(results) > 1 else results[0]
