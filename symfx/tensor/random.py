"""Random variables, from a counter-based generator, and dropout."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.graph.shared import SharedVariable, shared
from symfx.util import dtypes
from symfx.util.checks import check_integer
from symfx.util.dtypes import Array


class RandomStreams:
    """Makes random variables, each with one value for each call of a function that reads it.

    Values depend on the seed, on the order in which the variables were made, and on how many calls
    have drawn from each: not on the device or the threads. Without a seed, one is drawn.

    In each method, `size` is the shape of the sample, or by default that of the parameters. A
    symbolic `size` of unknown length needs `ndim`.
    """

    def __init__(self, seed: int | None = None) -> None:
        self._states: list[SharedVariable] = []
        self.seed(seed)

    def seed(self, seed: int | None = None) -> None:
        """Start every variable of this stream again, from a new seed."""
        if seed is None:
            seed = int(np.random.default_rng().integers(2**63))
        check_integer("the seed", seed, 0, 2**64 - 1)
        self._seed = int(seed)
        for number, state in enumerate(self._states):
            state.set_value(self._first_state(number))

    def updates(self) -> list[tuple[SharedVariable, Variable]]:
        """The updates that advance the generators' states. Functions apply them by default."""
        return [(state, state.default_update) for state in self._states]

    def _first_state(self, number: int) -> Array:
        """A state holds the seed, the number of its variable, and the count of calls so far."""
        return np.array([self._seed, number, 0], "uint64")

    def _unit(self, shape: ops.ShapeLike, dtype: str = "float64") -> Variable:
        """Make a variable that is uniform on [0, 1), with a state of its own.

        For float64 it has steps of 2**-32. For any other dtype it is float32, in steps of 2**-24.
        """
        number = len(self._states)
        shape = ops.as_shape(shape)
        state = shared(self._first_state(number), f"random{number}")
        state.default_update = state + np.array([0, 0, 1], "uint64")
        self._states.append(state)
        count = ops.run_time(ops.product_of(list(shape)))
        bits = ops.reshape(ops.RandomBits()(state, count), shape)
        if dtype == "float64":
            return bits.astype(dtype) * 2.0**-32
        top_24_bits = bits // 2**8
        return top_24_bits.astype("int32").astype("float32") * 2.0**-24

    def uniform(
        self,
        size: ops.ShapeLike | None = None,
        low: Variable | Array | float = 0.0,
        high: Variable | Array | float = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Variable:
        """Draw floats evenly from `low` up to `high`, which is excluded."""
        shape = _shape(size, ndim, low, high)
        dtype = _float_dtype(dtype)
        unit = self._unit(shape, dtype)
        low, high = _as_bound(low, unit.dtype), _as_bound(high, unit.dtype)
        return _below(ops.cast(low + unit * (high - low), dtype), low, high)

    def normal(
        self,
        size: ops.ShapeLike | None = None,
        avg: TensorLike = 0.0,
        std: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Variable:
        """Draw from a normal distribution, by the Box-Muller transform."""
        dtype = _float_dtype(dtype)
        u = self._unit(_shape(size, ndim, avg, std), dtype)
        v = self._unit(_shape(size, ndim, avg, std), dtype)
        standard = ops.sqrt(-2 * ops.log1p(-u)) * ops.cos(2 * math.pi * v)
        return ops.cast(avg + std * standard, dtype)

    def truncated_normal(
        self,
        size: ops.ShapeLike | None = None,
        avg: TensorLike = 0.0,
        std: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Variable:
        """Draw from a normal distribution that is cut at twice its scale.

        The scale is such that the standard deviation after the cut is `std`.
        """
        shape = _shape(size, ndim, avg, std)
        dtype = _float_dtype(dtype)
        unit = self._unit(shape, dtype)
        # These are the mass and the variance of a standard normal between -2 and 2.
        mass = math.erf(math.sqrt(2))
        variance = 1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / mass
        deviation = std * ops.erfinv((2 * unit - 1) * mass) * math.sqrt(2 / variance)
        return ops.cast(avg + deviation, dtype)

    def binomial(
        self,
        size: ops.ShapeLike | None = None,
        n: TensorLike = 1,
        p: TensorLike = 0.5,
        ndim: int | None = None,
        dtype: DTypeLike | None = "int64",
    ) -> Variable:
        """Count the successes in `n` trials of probability `p`. Each trial takes a draw."""
        if not isinstance(p, Variable):
            values = np.asarray(p)
            if not np.all((0 <= values) & (values <= 1)):
                raise ValueError(f"a probability must be between 0 and 1, not {p}")
        shape = _shape(size, ndim, n, p)
        if dtypes.is_weak(n) and n == 1:
            return ops.cast(self._unit(shape, "float32") < p, dtype)
        draws, is_trial = self._trials(n, shape, "float32")
        return ops.cast(ops.sum((draws < p) & is_trial, 0), dtype)

    def _trials(
        self, n: TensorLike, shape: list[Variable], dtype: str
    ) -> tuple[Variable, Variable]:
        """Make uniform draws with a first axis for the most trials, and say which of them count."""
        if not isinstance(n, Variable):
            for count in np.ravel(n):
                check_integer("n", count, 0, 2**31)
        most = ops.max(n)
        is_trial = ops.shape_padright(ops.arange(most), len(shape)) < n
        return self._unit([most, *shape], dtype), is_trial

    def random_integers(
        self,
        size: ops.ShapeLike | None = None,
        low: TensorLike = 0,
        high: TensorLike = 1,
        ndim: int | None = None,
        dtype: DTypeLike | None = "int64",
    ) -> Variable:
        """Draw integers from `low` to `high`, both included. There may be up to 2**32 of them."""
        low = ops.cast(low, "int64")
        high = ops.cast(high, "int64")
        offset = self._unit(_shape(size, ndim, low, high)) * (high - low + 1)
        return ops.cast(low + offset.astype("int64"), dtype)

    def poisson(
        self,
        size: ops.ShapeLike | None = None,
        lam: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = "int64",
    ) -> Variable:
        """Draw from the Poisson distribution with mean `lam`.

        It works by inversion, over the counts within seven deviations of the mean and ten beyond.
        """
        if not isinstance(lam, Variable) and not np.all(np.asarray(lam) >= 0):
            raise ValueError(f"lam must not be negative, but is {lam}")
        unit = self._unit(_shape(size, ndim, lam))
        mean = ops.cast(lam, "float64")
        reach = 7 * ops.sqrt(mean) + 10
        first = ops.floor(ops.maximum(mean - reach, 0))
        k = ops.shape_padright(first) + ops.arange((2 * reach.max()).astype("int64"))
        mean = ops.shape_padright(mean)
        weights = ops.exp(ops.gate(k > 0, k * ops.log(mean)) - mean - ops.gammaln(k + 1))
        return ops.cast(first + _category(unit, weights), dtype)

    def multinomial(
        self,
        size: ops.ShapeLike | None = None,
        n: TensorLike = 1,
        pvals: TensorLike = (0.5, 0.5),
        ndim: int | None = None,
        dtype: DTypeLike | None = "int64",
    ) -> Variable:
        """Count how often each outcome along the last axis of `pvals` comes up in `n` trials."""
        p = _probabilities("multinomial", as_variable(pvals))
        draws, is_trial = self._trials(n, _shape(size, ndim, n, p.sum(-1)), "float64")
        outcomes = ops.switch(is_trial, _category(draws, p), -1)
        one_hot = ops.eq(ops.shape_padright(outcomes), ops.arange(p.shape[-1]))
        return ops.cast(one_hot.sum(0), dtype)

    def permutation(
        self,
        size: ops.ShapeLike | None = None,
        n: Variable | int = 1,
        ndim: int | None = None,
        dtype: DTypeLike | None = "int64",
    ) -> Variable:
        """Draw permutations of `range(n)`. They lie along a last axis, after those of `size`."""
        keys = self._unit([*_shape(size, ndim, 0), n])
        return ops.argsort(keys).astype(dtype)

    def shuffle_row_elements(self, input: TensorLike) -> Variable:
        """Shuffle a tensor along its last axis, each row in an order of its own."""
        *rows, n = ops.lengths(as_variable(input))
        return ops.take_along_axis(input, self.permutation(rows, n))

    def choice(
        self,
        size: ops.ShapeLike | None = None,
        a: TensorLike = 2,
        replace: bool = True,
        p: TensorLike | None = None,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> Variable:
        """Draw elements of the vector `a`, or of `range(a)`, evenly or with the probabilities `p`.

        A matrix `p` gives a sample for each row. Without `size`, a sample is one element.
        """
        items = as_variable(a)
        shape = _shape(size, ndim, 0)
        if not items.ndim:
            items = ops.arange(items)
        weights = ops.ones(items.shape, "float64") if p is None else ops.cast(p, "float64")
        *rows, _ = ops.lengths(weights)
        weights = ops.specify_shape(weights, [*rows, *items.shape])
        count = ops.product_of(shape)
        if p is not None:
            weights = _probabilities("choice", weights)
            least = ops.minimum(count, 1) if replace else count
            problem = "choice: too few items have a probability above 0 for this sample"
            weights = ops.Require(problem)(weights, (weights > 0).sum(-1) >= least)
        if not replace:
            # Each item waits an exponential time, with its weight as the rate. The first ones win.
            waits = -ops.log1p(-self._unit(weights.shape)) / weights
            picks = ops.argsort(waits)[..., :count]
        elif p is None:
            picks = self.random_integers([count], 0, items.shape[0] - 1)
        else:
            picks = _category(self._unit([*rows, count]), ops.shape_padaxis(weights, -2))
        return items[ops.reshape(picks, [*rows, *shape])].astype(dtype or items.dtype)


def _shape(size: ops.ShapeLike | None, ndim: int | None, *parameters: TensorLike) -> list[Variable]:
    """The shape of a sample: `size`, or else the shape to which the parameters broadcast."""
    if size is None:
        return list(ops.add_all(*parameters).shape)
    return list(ops.as_shape(size, ndim))


def _as_bound(bound: Any, dtype: str) -> Any:
    """Give a bound at least the width of `dtype`, so that the distance to the other cannot wrap."""
    if dtypes.is_weak(bound):
        return bound
    bound = as_variable(bound)
    return bound.astype(dtypes.promote([bound.dtype, dtype]))


def _below(draws: Variable, low: TensorLike, high: TensorLike) -> Variable:
    """Replace the draws that were rounded up to `high` by the float just below it."""
    dtype = draws.dtype
    top = ops.widened(ops.cast(high, dtype))
    epsilon = float(np.finfo(dtype).eps)
    previous = top - abs(top) * (epsilon / 2 * (1 + epsilon))  # It is rounded to that float.
    is_too_high = ops.eq(draws, top) & (ops.cast(low, dtype) < top)
    return ops.switch(is_too_high, previous.astype(dtype), draws)


def _float_dtype(dtype: DTypeLike | None) -> str:
    name = dtypes.checked(dtype)
    if name not in dtypes.FLOATS:
        raise TypeError(f"this distribution gives floats, not {name}")
    return name


def _probabilities(function: str, p: Variable) -> Variable:
    return ops.Require(f"{function}: a probability is negative or NaN")(p, p >= 0)


def _category(unit: Variable, weights: Variable) -> Variable:
    """Turn each uniform draw into an index along the last axis of `weights`, by inversion."""
    ends = ops.cumsum(weights.astype("float64"), -1)
    return (ops.shape_padright(unit) * ends[..., -1:] >= ends).sum(-1)


def dropout(
    x: TensorLike,
    p: Variable | float,
    rng: RandomStreams,
    block: int = 1,
    rescale: bool = True,
    active: Variable | bool = True,
) -> Variable:
    """Zero each element with probability `p`, and divide the rest by `1 - p` if `rescale`.

    Each run of `block` elements along the last axis shares a draw. Unless `active`, which may be
    symbolic, the result is the mean of all draws: `x`, or `x * (1 - p)` without `rescale`.
    """
    x = as_variable(x)
    if not isinstance(p, Variable) and not 0 <= p < 1:
        raise ValueError(f"dropout: p must be at least 0 and below 1, not {p}")
    check_integer("dropout's block", block, 1, 2**31)
    if x.dtype == "float16":
        wide = dropout(ops.widened(x), ops.widened(p), rng, block, rescale, active)
        return wide.astype(x.dtype)
    keep = ops.cast(1 - p, x.dtype) if x.dtype in dtypes.FLOATS else 1 - p
    if not isinstance(active, Variable):
        drops_nothing = not isinstance(p, Variable) and p == 0
        if not active or drops_nothing:
            return x if rescale else x * keep

    if block > 1 and x.ndim:
        *rows, n = ops.lengths(x)
        draws = rng.binomial([*rows, (n + block - 1) // block], p=1 - p, dtype=x.dtype)
        mask = draws[..., ops.arange(n) // block]
    else:
        mask = rng.binomial(x.shape, p=1 - p, dtype=x.dtype)

    if not isinstance(active, Variable):
        return x * mask / keep if rescale else x * mask
    if rescale:
        return x * ops.switch(active, mask / keep, 1)
    return x * ops.switch(active, mask, keep)
