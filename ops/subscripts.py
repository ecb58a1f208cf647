"""From Python's subscripts to Subtensor nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, Variable, as_variable
from symfx.ir import scalar
from symfx.ir.scalar import Scalar, clamp, const, select
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .base import Pointwise
from .cumulative import nonzero
from .indexing import Subtensor
from .shapes import ShapeOf, as_shape, integer_scalar, lengths, shape_items
from .views import SpecifyShape

__all__ = ["SliceBounds", "subtensor"]


@dataclass(frozen=True)
class SliceBounds(Pointwise):
    """The first position and the length of a slice, from (extent, start, stop, step).

    The two are separate outputs so that a slice can move without changing any shape.
    """

    has_start: bool
    has_stop: bool

    @property
    def cost(self) -> int:
        return 12

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return ["int64", "int64"]

    def compute(self, node: Apply, *arrays: Array) -> Any:
        n, start, stop, step = map(int, arrays)
        chosen = range(n)[
            start if self.has_start else None : stop if self.has_stop else None : step
        ]
        return [chosen.start if chosen else 0, len(chosen)]

    def formula(self, *inputs: Scalar) -> list[Scalar]:
        n, start, stop, step = inputs
        down = step < 0
        low, high = select(down, const(-1, "int64"), 0), select(down, n - 1, n)
        start, stop = (clamp(select(i < 0, i + n, i), low, high) for i in (start, stop))
        start = start if self.has_start else select(down, high, low)
        stop = stop if self.has_stop else select(down, low, high)
        span, stride = select(down, start - stop, stop - start), scalar.maximum(abs(step), 1)
        return [select(span > 0, start, 0), select(span > 0, (span + stride - 1) // stride, 0)]


def _slice(extent: Variable, entry: slice) -> list[Variable]:
    """(start, step, length)."""
    given = (entry.start, entry.stop, 1 if entry.step is None else entry.step)
    start, stop, step = (integer_scalar(0 if i is None else i) for i in given)
    first, length = SliceBounds(given[0] is not None, given[1] is not None)(
        extent, start, stop, step
    )
    return [first, step, length]


def _index(entry: Any) -> Variable:
    index = as_variable(np.zeros(0, "int64") if isinstance(entry, list) and not entry else entry)
    if index.dtype == "bool" and not index.ndim:
        raise TypeError("a boolean index needs at least one axis")
    if index.dtype in dtypes.FLOATS:
        raise TypeError(f"an index must hold integers, not {index.dtype}")
    return index


def _axes_taken(entry: Any) -> int:
    if isinstance(entry, Variable) and entry.dtype == "bool":
        return entry.ndim
    return entry is not None and entry is not ...


def subtensor(x: Any, key: Any) -> Variable:
    """`x[key]`, by NumPy's rules."""
    x = as_variable(x)
    items = shape_items(x)
    if items is not None and isinstance(key, (int, np.integer)):
        if not -len(items) <= key < len(items):
            raise IndexError(f"a shape of rank {len(items)} has no axis {key}")
        return items[key]
    if items is not None and isinstance(key, slice):
        if not any(isinstance(i, Variable) for i in (key.start, key.stop, key.step)):
            return as_shape(items[key])

    given = key if isinstance(key, tuple) else (key,)
    entries = [e if e is None or e is ... or isinstance(e, slice) else _index(e) for e in given]
    missing = x.ndim - sum(map(_axes_taken, entries))
    gaps = [i for i, entry in enumerate(entries) if entry is ...]
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"too many indices for {x}, which is {x.type}")
    gap = gaps[0] if gaps else len(entries)
    if missing or not 0 < gap < len(entries) - 1:  # even an empty one parts two index arrays
        entries[gap : gap + 1] = [slice(None)] * missing

    kinds: list[str] = []
    layout: list[Variable] = []
    parts: list[Variable] = []
    for entry in entries:
        axis = sum(kind not in ("new", "gap") for kind in kinds)
        if entry is None or entry is ...:
            kinds.append("new" if entry is None else "gap")
        elif isinstance(entry, Variable):
            indices = [entry]
            if entry.dtype == "bool":
                indices = nonzero(SpecifyShape(IndexError)(entry, lengths(x)[axis:][: entry.ndim]))
            kinds += ["index"] * len(indices)
            parts += indices
        elif entry.start is entry.stop is entry.step is None:
            kinds.append("all")
        else:
            start, *numbers = _slice(ShapeOf(axis)(x), entry)
            kinds.append("slice")
            parts.append(start)
            layout += numbers
    op = Subtensor(tuple(kinds), gathers=any(part.ndim for part in parts))
    result: Variable = op(x, as_shape(layout), *parts)
    return result
