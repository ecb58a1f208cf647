"""Random parts of layers, beside `dropout`."""

from __future__ import annotations

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.tensor.expecting import Expect
from symfx.tensor.random import RandomStreams


def gaussian_dropout(
    x: TensorLike, rng: RandomStreams, std: TensorLike = 1.0, active: Variable | bool = True
) -> Variable:
    """Multiply each element by a normal draw of its own, with mean 1 and deviation `std`.

    Unless `active`, which may be symbolic, the result is `x`.
    """
    x = as_variable(x)
    if not isinstance(active, Variable) and not active:
        return x
    if x.dtype == "float16":
        return gaussian_dropout(ops.widened(x), rng, std, active).astype(x.dtype)
    factor = rng.normal(x.shape, 1, std, dtype=x.dtype)
    if isinstance(active, Variable):
        factor = ops.switch(active, factor, 1)
    return x * factor


def fractional_regions(
    rng: RandomStreams, sizes: TensorLike, factor: float, length: Variable | int
) -> Variable:
    """Draw the window ends `(B, length)` of `fractional_max_pool_2d` for one axis, in each call.

    A size `s` gets `min(ceil(s / factor), s - 1)` ends, in steps of 1 and 2 in a random order up to
    `s - 1`, and then -1. It is an IndexError if `length` has no room for them.
    """
    if not 1 < factor <= 2:
        raise ValueError(
            f"fractional_regions: the factor must be above 1 and at most 2, not {factor}"
        )
    expect = Expect("fractional_regions")
    sizes = expect("sizes", sizes, "B", integer=True).astype("int64")[:, None]
    count = ops.ceil(sizes.astype("float64") / factor).astype("int64")
    count = ops.clip(count, 0, ops.maximum(sizes - 1, 0))
    count = ops.arange(length + 1)[count]  # Indexing checks that there is room.
    is_used = ops.arange(length) < count

    # The unused places sort after every draw, so the used ones hold a random permutation.
    keys = ops.switch(is_used, rng.uniform(is_used.shape, dtype="float64"), 2)
    order = ops.argsort(keys)
    long_steps = sizes - 1 - count
    steps = 1 + (order < long_steps).astype("int64")
    return ops.switch(is_used, ops.cumsum(steps, 1), -1)
