"""Random variables."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.graph.shared import SharedVariable, shared
from symfx.util import dtypes
from symfx.util.checks import check_integer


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

    def _unit(self, shape: Any, dtype: str = "float64") -> Variable:
        """Uniform on [0, 1), in steps of 2**-24 for float32 and 2**-32 for float64."""
        site, shape = len(self._states), ops.as_shape(shape)
        state = shared(np.array([self._seed, site, 0], "uint64"), f"random{site}")
        state.default_update = state + np.array([0, 0, 1], "uint64")
        self._states.append(state)
        count = ops.run_time(ops.product_of(list(shape)))
        bits = ops.reshape(ops.RandomBits()(state, count), shape)
        if dtype == "float64":
            return bits.astype(dtype) * 2.0**-32
        return (bits // 256).astype("int32").astype("float32") * 2.0**-24

    def uniform(
        self, size: Any = None, low: Any = 0.0, high: Any = 1.0, ndim: Any = None, dtype: Any = None
    ) -> Variable:
        unit = self._unit(_shape(size, ndim, low, high), dtype := _float(dtype))
        return ops.cast(low + unit * (high - low), dtype)

    def normal(
        self, size: Any = None, avg: Any = 0.0, std: Any = 1.0, ndim: Any = None, dtype: Any = None
    ) -> Variable:
        dtype = _float(dtype)
        u, v = (self._unit(_shape(size, ndim, avg, std), dtype) for _ in range(2))
        standard = ops.sqrt(-2 * ops.log1p(-u)) * ops.cos(2 * math.pi * v)
        return ops.cast(avg + std * standard, dtype)

    def truncated_normal(
        self, size: Any = None, avg: Any = 0.0, std: Any = 1.0, ndim: Any = None, dtype: Any = None
    ) -> Variable:
        """A normal variable cut at twice its scale, which is such that the deviation is `std`."""
        unit = self._unit(_shape(size, ndim, avg, std), dtype := _float(dtype))
        mass = math.erf(math.sqrt(2))
        variance = 1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / mass
        return ops.cast(
            avg + std * ops.erfinv((2 * unit - 1) * mass) * math.sqrt(2 / variance), dtype
        )

    def binomial(
        self, size: Any = None, n: Any = 1, p: Any = 0.5, ndim: Any = None, dtype: Any = "int64"
    ) -> Variable:
        """The successes in `n` trials. It makes each trial."""
        if not isinstance(p, Variable) and not np.all((0 <= np.asarray(p)) & (np.asarray(p) <= 1)):
            raise ValueError(f"a probability must be between 0 and 1, not {p}")
        shape = _shape(size, ndim, n, p)
        if dtypes.is_weak(n) and n == 1:
            return ops.cast(self._unit(shape, "float32") < p, dtype)
        draws, made = self._trials(n, shape, "float32")
        return ops.cast(ops.sum((draws < p) & made, 0), dtype)

    def _trials(self, n: Any, shape: list[Variable], dtype: str) -> tuple[Variable, Variable]:
        """Draws with a first axis for the most trials, and which of them count."""
        if not isinstance(n, Variable):
            for count in np.ravel(n):
                check_integer("n", count, 0, 2**31)
        most = ops.max(n)
        made = ops.shape_padright(ops.arange(most), len(shape)) < n
        return self._unit([most, *shape], dtype), made

    def random_integers(
        self, size: Any = None, low: Any = 0, high: Any = 1, ndim: Any = None, dtype: Any = "int64"
    ) -> Variable:
        """From `low` to `high`, both included, of which there may be up to 2**32."""
        low, high = ops.cast(low, "int64"), ops.cast(high, "int64")
        offset = self._unit(_shape(size, ndim, low, high)) * (high - low + 1)
        return ops.cast(low + offset.astype("int64"), dtype)

    def poisson(
        self, size: Any = None, lam: Any = 1.0, ndim: Any = None, dtype: Any = "int64"
    ) -> Variable:
        """By inversion, over the counts within seven deviations of the mean."""
        if not isinstance(lam, Variable) and not np.all(np.asarray(lam) >= 0):
            raise ValueError(f"lam must not be negative, but is {lam}")
        unit, mean = self._unit(_shape(size, ndim, lam)), ops.cast(lam, "float64")
        reach = 7 * ops.sqrt(mean) + 10
        first = ops.floor(ops.maximum(mean - reach, 0))
        k = ops.shape_padright(first) + ops.arange((2 * reach.max()).astype("int64"))
        mean = ops.shape_padright(mean)
        weights = ops.exp(ops.gate(k > 0, k * ops.log(mean)) - mean - ops.gammaln(k + 1))
        return ops.cast(first + _category(unit, weights), dtype)

    def multinomial(
        self,
        size: Any = None,
        n: Any = 1,
        pvals: Any = (0.5, 0.5),
        ndim: Any = None,
        dtype: Any = "int64",
    ) -> Variable:
        """How often each outcome along the last axis of `pvals` comes up in `n` trials."""
        p = as_variable(pvals)
        draws, made = self._trials(n, _shape(size, ndim, n, p.sum(-1)), "float64")
        outcomes = ops.switch(made, _category(draws, p), -1)
        return ops.cast(ops.eq(ops.shape_padright(outcomes), ops.arange(p.shape[-1])).sum(0), dtype)

    def permutation(
        self, size: Any = None, n: Any = 1, ndim: Any = None, dtype: Any = "int64"
    ) -> Variable:
        """Orders of `range(n)`, along a last axis."""
        return ops.argsort(self._unit([*_shape(size, ndim, 0), n])).astype(dtype)

    def shuffle_row_elements(self, input: Any) -> Variable:
        *rows, n = ops.lengths(as_variable(input))
        return ops.take_along_axis(input, self.permutation(rows, n))

    def choice(
        self,
        size: Any = None,
        a: Any = 2,
        replace: bool = True,
        p: Any = None,
        ndim: Any = None,
        dtype: Any = None,
    ) -> Variable:
        """Elements of the vector `a`, or of `range(a)`. A matrix `p` gives a sample for each row."""
        items, shape = as_variable(a), _shape(size, ndim, 0)
        items = items if items.ndim else ops.arange(items)
        weights = ops.ones(items.shape, "float64") if p is None else ops.cast(p, "float64")
        *rows, _ = ops.lengths(weights)
        weights, count = ops.specify_shape(weights, [*rows, *items.shape]), ops.product_of(shape)
        if not replace:  # the first to arrive, of exponential waiting times
            picks = ops.argsort(-ops.log1p(-self._unit(weights.shape)) / weights)[..., :count]
        elif p is None:
            picks = self.random_integers([count], 0, items.shape[0] - 1)
        else:
            picks = _category(self._unit([*rows, count]), ops.shape_padaxis(weights, -2))
        return items[ops.reshape(picks, [*rows, *shape])].astype(dtype or items.dtype)


def _shape(size: Any, ndim: int | None, *parameters: Any) -> list[Variable]:
    """Without a `size`, that of the parameters."""
    return list(ops.add_all(*parameters).shape if size is None else ops.as_shape(size, ndim))


def _float(dtype: Any) -> str:
    if (name := dtypes.checked(dtype)) not in dtypes.FLOATS:
        raise TypeError(f"this distribution gives floats, not {name}")
    return name


def _category(unit: Variable, weights: Variable) -> Variable:
    """For each uniform draw, an index along the last axis of `weights`."""
    ends = ops.cumsum(weights.astype("float64"), -1)
    return (ops.shape_padright(unit) * ends[..., -1:] >= ends).sum(-1)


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
