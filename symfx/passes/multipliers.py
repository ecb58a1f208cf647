"""Turning a user's multiplier into what a kernel can use: a table, or else a formula."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx import ops
from symfx.formats import FixedPoint
from symfx.formats.base import translated
from symfx.graph import TensorType, Variable
from symfx.ir.scalar import Scalar
from symfx.tensor.user_elemwise import elementwise, trace
from symfx.util.dtypes import Array

MOST_TABULATED_BITS = 20
"""If two codes have no more bits together, a function is called for each pair, and need not be traced."""


@functools.lru_cache(maxsize=16)
def table_of(multiplier: ops.Multiplier, a: FixedPoint, b: FixedPoint) -> Array | None:
    """The product for each pair of bit patterns, unless there are too many and it is a function."""
    if multiplier.table is not None:
        return multiplier.table.reshape(2**a.bits, 2**b.bits)
    if a.bits + b.bits > MOST_TABULATED_BITS:
        return None
    function = _plain(multiplier)
    table = np.array([function(*pair) for pair in itertools.product(_codes(a), _codes(b))])
    if table.ndim != 1 or table.dtype.kind not in "biuf" or not (table * 1.0 % 1 == 0).all():
        raise ValueError(f"the multiplier {multiplier} must give a whole number for any two codes")
    return table.astype("float64").reshape(2**a.bits, 2**b.bits)


def _plain(multiplier: ops.Multiplier) -> Callable[..., Any]:
    function = multiplier.function
    assert function is not None
    return function.fn if isinstance(function, elementwise) else function


def _codes(format: FixedPoint) -> list[int]:
    """The code that each bit pattern stands for, in two's complement if the format is signed."""
    count = 2**format.bits
    return [n - count if format.signed and 2 * n >= count else n for n in range(count)]


@dataclass(frozen=True)
class TracedMultiplier:
    """A multiplier's function as a formula of two int64 codes, which it takes in reverse if `swapped`."""

    multiplier: ops.Multiplier
    swapped: bool

    @functools.cached_property
    def _graph(self) -> tuple[list[Variable], Variable]:
        codes = [TensorType("int64", [None])() for _ in range(2)]
        return codes, trace(_plain(self.multiplier), codes).astype("int64")

    def __call__(self, a: Scalar, b: Scalar) -> Scalar:
        codes, result = self._graph
        values = dict(zip(codes, (b, a) if self.swapped else (a, b), strict=True))
        return translated(result, values, f"the multiplier {self.multiplier}")
