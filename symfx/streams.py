"""Random variables."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from symfx import dtypes, ops
from symfx.checks import check_integer
from symfx.graph import Variable, as_variable
from symfx.state import SharedVariable, shared


class RandomStreams:
    """Makes random variables, each with one value for each call of a function that reads it.

    Values depend on the seed, on the order in which the variables were made, and on how many calls
    have drawn from each: not on the device or the threads. Without a seed, one is drawn.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._states: list[SharedVariable] = []
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Start every variable of this stream again."""
        if seed is None:
            seed = int(np.random.default_rng().integers(2**63))
        check_integer("the seed", seed, 0, 2**64 - 1)
        self._seed = int(seed)
        for site, state in enumerate(self._states):
            state.set_value(np.array([self._seed, site, 0], "uint64"))

    def updates(self) -> list[tuple[SharedVariable, Variable]]:
        """The updates that functions apply by default."""
        return [(state, state.default_update) for state in self._states]

    def _unit(self, size: Any, dtype: str, *like: Any) -> Variable:
        """Uniform on [0, 1), in steps of 2**-24 for float32 and 2**-32 for float64."""
        if dtype not in dtypes.FLOATS:
            raise TypeError(f"this distribution gives floats, not {dtype}")
        shape = ops.as_shape(ops.add_all(*like).shape if size is None else size)
        site = len(self._states)
        state = shared(np.array([self._seed, site, 0], "uint64"), f"random{site}")
        state.default_update = state + np.array([0, 0, 1], "uint64")
        self._states.append(state)
        count = ops.run_time(ops.product_of(list(shape)))
        bits = ops.reshape(ops.RandomBits()(state, count), shape)
        if dtype == "float64":
            return bits.astype(dtype) * 2.0**-32
        return (bits // 256).astype("int32").astype(dtype) * 2.0**-24

    def uniform(
        self, size: Any = None, low: Any = 0.0, high: Any = 1.0, dtype: Any = None
    ) -> Variable:
        dtype = dtypes.checked(dtype)
        unit = self._unit(size, dtype, low, high)
        return ops.cast(low + unit * (high - low), dtype)

    def normal(
        self, size: Any = None, avg: Any = 0.0, std: Any = 1.0, dtype: Any = None
    ) -> Variable:
        dtype = dtypes.checked(dtype)
        u, v = (self._unit(size, dtype, avg, std) for _ in range(2))
        standard = ops.sqrt(-2 * ops.log1p(-u)) * ops.cos(2 * math.pi * v)
        return ops.cast(avg + std * standard, dtype)

    def binomial(
        self, size: Any = None, n: int = 1, p: Any = 0.5, dtype: Any = "int64"
    ) -> Variable:
        """The successes in `n` trials, where `n` is a Python integer."""
        check_integer("n", n, 0, 2**31)
        if not isinstance(p, Variable) and not np.all((0 <= np.asarray(p)) & (np.asarray(p) <= 1)):
            raise ValueError(f"a probability must be between 0 and 1, not {p}")
        shape = list(ops.as_shape(as_variable(p).shape if size is None else size))
        if n == 1:
            return ops.cast(self._unit(shape, "float32") < p, dtype)
        return ops.cast(ops.sum(self._unit([n, *shape], "float32") < p, 0), dtype)


def dropout(
    x: Any, p: Any, rng: RandomStreams, block: int = 1, rescale: bool = True, active: Any = True
) -> Variable:
    """Zero each element with probability `p`, and divide the rest by `1 - p` if `rescale`.

    Each run of `block` elements along the last axis shares a draw. Unless `active`, which may be
    symbolic, the result is the mean of all draws: `x`, or `x * (1 - p)` without `rescale`.
    """
    x = as_variable(x)
    if not isinstance(p, Variable) and not 0 <= p < 1:
        raise ValueError(f"dropout: p must be at least 0 and below 1, not {p}")
    check_integer("dropout's block", block, 1, 2**31)
    keep = ops.cast(1 - p, x.dtype) if x.dtype in dtypes.FLOATS else 1 - p
    if not isinstance(active, Variable) and not (active and (isinstance(p, Variable) or p)):
        return x if rescale else x * keep
    if block > 1 and x.ndim:
        *rows, n = ops.lengths(x)
        draws = rng.binomial([*rows, (n + block - 1) // block], p=1 - p, dtype=x.dtype)
        mask = draws[..., ops.arange(n) // block]
    else:
        mask = rng.binomial(x.shape, p=1 - p, dtype=x.dtype)
    if isinstance(active, Variable):
        return x * ops.switch(active, mask / keep if rescale else mask, 1 if rescale else keep)
    return x * mask / keep if rescale else x * mask
