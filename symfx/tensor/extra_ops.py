"""Theano's `extra_ops`."""

from __future__ import annotations

from typing import Any

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.ops import cumprod, cumsum, searchsorted, squeeze
from symfx.tensor.arranging import along, compress, identity_like, repeat
from symfx.util.checks import check_integer

__all__ = [
    "bincount", "compress", "cumprod", "cumsum", "diff", "fill_diagonal", "repeat", "searchsorted",
    "squeeze", "to_one_hot", "unique",
]  # fmt: skip


def diff(x: Any, n: int = 1, axis: int = -1) -> Variable:
    check_integer("n", n, 0, 2**31)
    x = as_variable(x)
    (axis,) = ops.normal_axes(axis, x.ndim)
    for _ in range(n):
        x = along(x, axis, slice(1, None)) - along(x, axis, slice(-1))
    return x


def to_one_hot(y: Any, nb_class: Any, dtype: Any = None) -> Variable:
    """A last axis with 1 at each label. A label out of range is an IndexError."""
    classes = ops.arange(nb_class)
    return ops.cast(ops.eq(ops.shape_padright(classes[y]), classes), dtype)


def bincount(x: Any, weights: Any = None, minlength: Any = None) -> Variable:
    x, each = as_variable(x), ops.cast(1, "int64") if weights is None else as_variable(weights)
    if x.ndim != 1:
        raise TypeError(f"bincount needs a vector, not {x.type}")
    least = ops.shape_padleft(ops.cast(0 if minlength is None else minlength, "int64"))
    n = ops.concatenate([x.astype("int64") + 1, least]).max()
    return ops.inc_subtensor(ops.zeros([n], each.dtype)[ops.switch(x < 0, n, x)], each)


def fill_diagonal(a: Any, val: Any) -> Variable:
    x = as_variable(a)
    if x.ndim != 2:
        raise TypeError(f"fill_diagonal needs a matrix, not {x.type}")
    return ops.switch(identity_like(x), ops.cast(val, x.dtype), x)


def unique(
    x: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """NumPy's `unique`, of the flattened tensor. Each NaN counts on its own."""
    flat = as_variable(x).flatten()
    order, n = ops.argsort(flat), flat.shape[0]
    values, places = flat[order], ops.arange(n)
    is_new = ops.eq(places, 0) | ops.neq(values, values[places - 1])
    firsts = ops.flatnonzero(is_new)
    inverse = ops.set_subtensor(places[order], cumsum(is_new) - 1)
    counts = diff(ops.concatenate([firsts, ops.shape_padleft(n)]))
    extras = zip(
        (order[firsts], inverse, counts), (return_index, return_inverse, return_counts), strict=True
    )
    results = [values[firsts], *(extra for extra, wanted in extras if wanted)]
    return results if len(results) > 1 else results[0]
