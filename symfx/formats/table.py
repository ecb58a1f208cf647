"""A format that is given by a list of its values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from symfx.formats.base import Format, integer_dtype
from symfx.ir.scalar import Scalar, const, select
from symfx.util.checks import check_choice
from symfx.util.dtypes import Array

MOST_VALUES = 1024
"""A kernel compares each element with every boundary, so a longer table would compile too slowly."""


@dataclass(frozen=True, init=False)
class Table(Format):
    """Any finite `values`, such as those of NF4. A value's code is its place in ascending order.

    Rounding is to the nearest value, with ties towards zero, or else "stochastic". It saturates.
    """

    values: tuple[float, ...]
    rounding: str

    def __init__(self, values: Iterable[float], rounding: str = "even") -> None:
        check_choice("a table's rounding", rounding, ("even", "stochastic"))
        given = np.asarray(list(values), "float64")
        if given.ndim != 1 or not np.isfinite(given).all():
            raise ValueError(f"a table needs a flat list of finite numbers, not {given}")
        distinct = np.unique(given + 0.0)  # Adding 0 turns -0 into 0.
        if not 2 <= len(distinct) <= MOST_VALUES:
            raise ValueError(
                f"a table has 2 to {MOST_VALUES} different values, not {len(distinct)}"
            )
        object.__setattr__(self, "values", tuple(distinct.tolist()))
        object.__setattr__(self, "rounding", rounding)

    @property
    def bits(self) -> int:  # type: ignore[override]
        """The width of a code."""
        return (len(self.values) - 1).bit_length()

    @property
    def largest(self) -> float:  # type: ignore[override]
        """The largest magnitude."""
        return max(-self.values[0], self.values[-1])

    @property
    def value_bounds(self) -> tuple[float, float]:
        """The first value and the last."""
        return self.values[0], self.values[-1]

    @property
    def rounding_cost(self) -> int:
        """A comparison and a choice for each value."""
        return 2 * len(self.values)

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        values: list[float] = np.array(self.values, x.dtype).tolist()
        if noise is None:
            limits = [_last_below(low, high, x.dtype) for low, high in itertools.pairwise(values)]
            rounded = _choose(x, limits, values)
        else:
            low = _choose(x, values[1:-1], values[:-1])
            high = _choose(x, values[1:-1], values[1:])
            rounded = select((noise * (high - low) < x - low) | (x >= high), high, low)
        return select(x.eq(x), rounded, x)

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, float]:
        """The place of each value in the table, and a scale of 1."""
        if np.isnan(rounded).any():
            raise ValueError("NaN has no code")
        places = np.searchsorted(np.array(self.values, rounded.dtype), rounded)
        return places.astype(integer_dtype(self.bits, signed=False)), 1.0

    def __str__(self) -> str:
        rounding = ", stochastic" if self.stochastic else ""
        return f"Table({len(self.values)} values{rounding})"


def _last_below(low: float, high: float, dtype: str) -> float:
    """The greatest number of `dtype` that rounds to `low` and not to its neighbour `high`."""
    middle = (Fraction(low) + Fraction(high)) / 2
    nearest = np.array(float(middle), dtype)
    excess = Fraction(float(nearest)) - middle
    if excess > 0 or (excess == 0 and middle <= 0):
        return float(np.nextafter(nearest, np.array(-math.inf, dtype)))
    return float(nearest)


def _choose(x: Scalar, limits: Sequence[float], values: Sequence[float]) -> Scalar:
    """The value whose place is the number of ascending `limits` that `x` exceeds."""
    if not limits:
        return const(values[0], x.dtype)
    half = len(limits) // 2
    below = _choose(x, limits[:half], values[: half + 1])
    above = _choose(x, limits[half + 1 :], values[half + 1 :])
    return select(x > limits[half], above, below)
