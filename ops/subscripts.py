"""Translating Python's subscripts, such as `x[1:, i]`, into `Subtensor` nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from symfx.graph import Apply, TensorLike, Variable, as_variable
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

KeyEntry: TypeAlias = Variable | slice | EllipsisType | None
"""One entry of a subscript, once numbers, lists and arrays have become variables."""


@dataclass(frozen=True)
class SliceBounds(Pointwise):
    """Gives the first position and the length of a slice, from (extent, start, stop, step).

    The two are separate outputs so that a slice can move without changing any shape.
    """

    has_start: bool
    has_stop: bool

    @property
    def cost(self) -> int:
        return 12

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return ["int64", "int64"]

    def compute(self, node: Apply, *arrays: Array) -> list[Array]:
        n, start, stop, step = map(int, arrays)
        key = slice(start if self.has_start else None, stop if self.has_stop else None, step)
        chosen = range(n)[key]
        return [np.array(chosen.start if chosen else 0), np.array(len(chosen))]

    def formula(self, n: Scalar, start: Scalar, stop: Scalar, step: Scalar) -> list[Scalar]:
        """Apply the rules of Python's `slice.indices`. An empty slice starts at 0."""
        descends = step < 0
        low = select(descends, const(-1, "int64"), 0)
        high = select(descends, n - 1, n)

        def bounded(index: Scalar) -> Scalar:
            return clamp(select(index < 0, index + n, index), low, high)

        start = bounded(start) if self.has_start else select(descends, high, low)
        stop = bounded(stop) if self.has_stop else select(descends, low, high)
        span = select(descends, start - stop, stop - start)
        stride = scalar.maximum(abs(step), 1)
        return [select(span > 0, start, 0), select(span > 0, (span + stride - 1) // stride, 0)]


def _slice(extent: Variable, entry: slice) -> tuple[Variable, Variable, Variable]:
    """The first position, the step and the length of a slice of an axis."""
    start = integer_scalar(0 if entry.start is None else entry.start)
    stop = integer_scalar(0 if entry.stop is None else entry.stop)
    step = integer_scalar(1 if entry.step is None else entry.step)
    bounds = SliceBounds(has_start=entry.start is not None, has_stop=entry.stop is not None)
    first, length = bounds(extent, start, stop, step, return_list=True)
    return first, step, length


def _checked(entry: TensorLike | slice | EllipsisType | None) -> KeyEntry:
    """Check one entry of a subscript, and make a variable of it if it is an index or a mask."""
    if entry is None or isinstance(entry, (EllipsisType, slice)):
        return entry
    if isinstance(entry, list) and not entry:
        entry = np.zeros(0, "int64")
    index = as_variable(entry)
    if index.dtype == "bool" and not index.ndim:
        raise TypeError("a boolean index needs at least one axis")
    if index.dtype in dtypes.FLOATS:
        raise TypeError(f"an index must hold integers, not {index.dtype}")
    return index


def _axes_taken(entry: KeyEntry) -> int:
    """How many of the tensor's axes an entry stands for. An ellipsis is not counted."""
    if entry is None or entry is ...:
        return 0
    if isinstance(entry, Variable) and entry.dtype == "bool":
        return entry.ndim
    return 1


def _entries(x: Variable, key: Any) -> list[KeyEntry]:
    """The checked entries of a subscript, with a whole slice for each axis that it leaves out."""
    # As in old NumPy, a list stands for a tuple if it cannot be an array of indices.
    has_slices = isinstance(key, list) and any(
        i is None or isinstance(i, (slice, EllipsisType)) for i in key
    )
    given = key if isinstance(key, tuple) or has_slices else (key,)
    entries = [_checked(entry) for entry in given]
    missing = x.ndim - sum(map(_axes_taken, entries))
    gaps = [i for i, entry in enumerate(entries) if entry is ...]
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"too many indices for {x}, which is {x.type}")
    gap = gaps[0] if gaps else len(entries)
    # An inner ellipsis stays if it stands for no axis, since it still separates two index arrays.
    is_inner = 0 < gap < len(entries) - 1
    if missing or not is_inner:
        entries[gap : gap + 1] = [slice(None)] * missing
    return entries


def _mask_indices(x: Variable, axis: int, mask: Variable) -> Sequence[Variable]:
    """The index vectors that select what `mask` does, from the axes of `x` that start at `axis`."""
    covered = lengths(x)[axis : axis + mask.ndim]
    return nonzero(SpecifyShape(IndexError)(mask, covered))


def subtensor(x: TensorLike, key: Any) -> Variable:
    """Select `x[key]`, by NumPy's rules of basic and advanced indexing."""
    x = as_variable(x)
    # A fixed part of a shape is taken apart here, so that the compiler can still see its extents.
    items = shape_items(x)
    if items is not None and isinstance(key, (int, np.integer)):
        if not -len(items) <= key < len(items):
            raise IndexError(f"a shape of rank {len(items)} has no axis {key}")
        return items[key]
    if items is not None and isinstance(key, slice):
        if not any(isinstance(i, Variable) for i in (key.start, key.stop, key.step)):
            return as_shape(items[key])

    kinds: list[str] = []
    layout: list[Variable] = []
    parts: list[Variable] = []
    axis = 0
    for entry in _entries(x, key):
        if entry is None:
            kinds.append("new")
        elif isinstance(entry, EllipsisType):
            kinds.append("gap")
        elif isinstance(entry, Variable):
            indices = _mask_indices(x, axis, entry) if entry.dtype == "bool" else [entry]
            kinds += ["index"] * len(indices)
            parts += indices
        elif entry.start is None and entry.stop is None and entry.step is None:
            kinds.append("all")
        else:
            first, step, length = _slice(ShapeOf(axis)(x), entry)
            kinds.append("slice")
            parts.append(first)
            layout += [step, length]
        axis += _axes_taken(entry)
    op = Subtensor(tuple(kinds), gathers=any(part.ndim for part in parts))
    return op(x, as_shape(layout), *parts)
