"""Random parts of layers, beside `dropout`."""

from __future__ import annotations

from typing import Any

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.tensor.expecting import Expect
from symfx.tensor.random import RandomStreams


def gaussian_dropout(x: Any, rng: RandomStreams, std: Any = 1.0, active: Any = True) -> Variable:
    """`x * (1 + std * normal)`, with a draw for each element; or `x`, unless `active`."""
    x = as_variable(x)
    if not isinstance(active, Variable) and not active:
        return x
    factor = rng.normal(x.shape, 1, std, dtype=x.dtype)
    return x * (ops.switch(active, factor, 1) if isinstance(active, Variable) else factor)


def fractional_regions(rng: RandomStreams, sizes: Any, factor: float, length: Any) -> Variable:
    """The window ends `(B, length)` of `fractional_max_pool_2d` for one axis, new in each call.

    A size `s` gets `min(ceil(s / factor), s - 1)` ends, in steps of 1 and 2 in a random order up to
    `s - 1`, and then -1. It is an IndexError if `length` has no room for them.
    """
    if not 1 < factor <= 2:
        raise ValueError(
            f"fractional_regions: the factor must be above 1 and at most 2, not {factor}"
        )
    s = Expect("fractional_regions")("sizes", sizes, "B", integer=True).astype("int64")[:, None]
    count = ops.clip(
        ops.ceil(s.astype("float64") / factor).astype("int64"), 0, ops.maximum(s - 1, 0)
    )
    count = ops.arange(length + 1)[count]
    used = ops.arange(length) < count
    order = ops.argsort(ops.switch(used, rng.uniform(used.shape, dtype="float64"), 2))
    return ops.switch(used, ops.cumsum(1 + (order < s - 1 - count).astype("int64"), 1), -1)
