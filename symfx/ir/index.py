"""Affine indices, loops and reductions of the scalar IR.

An index is a sum of multiples of loops with known extents, so reshapes cancel and no kernel
divides unless it must.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from symfx.ir.extent import DynamicDim, derived, which_dynamic
from symfx.ir.scalar import Scalar, apply, const, maximum, minimum, node, walk

SHORT = 32
"""A reduction of up to this many terms is a plain loop in the kernel that reads it."""

COMBINE: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "sum": lambda total, term: apply("add", total, term),
    "prod": lambda total, term: apply("mul", total, term),
    "max": lambda total, term: maximum(term, total),
    "min": lambda total, term: minimum(term, total),
}


class Index:
    """`offset + sum(factor * atom)`, where each atom lies in `range(extent(atom))`."""

    __slots__ = ("terms", "offset")

    def __init__(self, offset: int = 0, terms: dict[Scalar, int] | None = None) -> None:
        self.offset = offset
        self.terms = {atom: factor for atom, factor in (terms or {}).items() if factor}

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.offset + other, self.terms)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return Index(self.offset + other.offset, terms)

    def __mul__(self, scale: int) -> Index:
        return Index(self.offset * scale, {atom: c * scale for atom, c in self.terms.items()})

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __floordiv__(self, divisor: int) -> Index:
        """The quotient of an index that is never negative."""
        whole = {atom: c // divisor for atom, c in self.terms.items() if c % divisor == 0}
        quotient = Index(self.offset // divisor, whole)
        rest = self - quotient * divisor
        low, high = rest.bounds()
        if low // divisor == high // divisor:
            return quotient + low // divisor
        if low < 0:
            quotient, rest, high = Index(), self, self.bounds()[1]
        for unit in sorted(rest.terms.values(), reverse=True):  # drop the terms that never carry
            if unit > 1 and divisor % unit == 0:
                large = {atom: c // unit for atom, c in rest.terms.items() if c % unit == 0}
                units = Index(rest.offset // unit, large)
                least, most = (rest - units * unit).bounds()
                if 0 <= least and most < unit:
                    return quotient + units // (divisor // unit)
        attr = (high // divisor + 1, divisor)
        atom = node("quotient", "int64", rest.scalar(), const(divisor, "int64"), attr=attr)
        return quotient + Index(0, {atom: 1})

    def __mod__(self, divisor: int) -> Index:
        return self - self // divisor * divisor

    def bounds(self) -> tuple[int, int]:
        """Values that the index never goes below and above."""
        spans = [factor * (extent(atom) - 1) for atom, factor in self.terms.items()]
        return (
            self.offset + sum(span for span in spans if span < 0),
            self.offset + sum(span for span in spans if span > 0),
        )

    def same(self, other: Index) -> bool:
        return self.offset == other.offset and self.terms == other.terms

    def scalar(self) -> Scalar:
        """The index as an int64 expression."""
        if not self.terms:
            return const(self.offset, "int64")
        atoms = sorted(self.terms, key=lambda atom: -abs(self.terms[atom]))
        numbers = (self.offset, *(self.terms[atom] for atom in atoms))
        return node("affine", "int64", *atoms, attr=numbers, key=(numbers, which_dynamic(numbers)))

    @staticmethod
    def if_affine(value: Scalar) -> Index | None:
        """The index that an expression is, if it is a sum of multiples of loops."""
        return Index.of(value) if value.op == "affine" else None

    @staticmethod
    def of(value: Scalar, bound: int | None = None) -> Index:
        """An int64 expression as an index. One that is not affine must lie in `range(bound)`."""
        if value.op in ("const", "argument"):
            return Index(derived(int(value.attr), value.attr))
        if value.op == "affine":
            return Index(value.attr[0], dict(zip(value.args, value.attr[1:], strict=True)))
        assert bound is not None
        return Index(0, {node("bounded", "int64", value, attr=(bound,)): 1})


Position = Sequence[Index]
Reader = Callable[[Position], Scalar]
"""Gives a tensor's element at a position."""


def extent(atom: Scalar) -> int:
    return atom.attr[0]


def variable(op: str, dtype: str, *args: Scalar, attr: Any = None) -> Scalar:
    """A value that a kernel's skeleton provides."""
    result = Scalar(op, dtype, args, attr)
    result.free = frozenset([result])
    return result


def loops(shape: Sequence[int]) -> tuple[list[Scalar], list[Index]]:
    """New loops over a shape, and the position that they visit. An extent of 1 needs none."""
    made = [None if n == 1 else variable("loop", "int64", attr=(n,)) for n in shape]
    position = [Index() if loop is None else Index(0, {loop: 1}) for loop in made]
    return [loop for loop in made if loop is not None], position


def ravel(position: Position, shape: Sequence[int]) -> Index:
    flat = Index()
    for index, n in zip(position, shape, strict=True):
        flat = flat * n + index
    return flat


def unravel(flat: Index, shape: Sequence[int]) -> list[Index]:
    position = []
    for axis, n in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        position.append(Index() if n == 1 else flat // stride)
        flat = flat - position[-1] * stride
    return position


def regroup(position: Position, shape: Sequence[int], other: Sequence[int]) -> list[Index]:
    """The same element in another shape. Axes that the two shapes do not mix are kept apart."""
    result: list[Index] = []
    flat, size, start = Index(), 1, 0
    for index, n in zip(position, shape, strict=True):
        flat, size = flat * n + index, size * n
        stops = range(start + 1, len(other) + 1)
        if stop := next((i for i in stops if math.prod(other[start:i]) == size), None):
            result += unravel(flat, other[start:stop])
            flat, size, start = Index(), 1, stop
    return result + unravel(flat, other[start:])


def confine(index: Index, n: int) -> tuple[Index, Scalar]:
    """The nearest index in `range(n)`, and whether it was there already."""
    (low, high), value, inside = index.bounds(), index.scalar(), const(True, "bool")
    if low < 0:
        inside, value = value >= 0, maximum(value, 0)
    if high >= n:
        inside, value = inside & (value < n), minimum(value, n - 1)
    return Index.of(value, n), inside


def broadcast(position: Position, shape: Sequence[int]) -> list[Index]:
    """Where a tensor of `shape` is read when it is broadcast to `position`."""
    tail = position[len(position) - len(shape) :]
    return [Index() if n == 1 else index for index, n in zip(tail, shape, strict=True)]


def is_long(terms: int) -> bool:
    """Whether a reduction needs a kernel built around it."""
    return terms > SHORT or isinstance(terms, DynamicDim)


def neutral(kind: str, dtype: str) -> Scalar:
    """The result of a reduction over nothing."""
    if kind in ("sum", "prod", "steps"):
        return const(kind == "prod", dtype)
    if dtype == "bool":
        return const(kind == "min", dtype)
    low, high = (
        (-np.inf, np.inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return const(low if kind == "max" else high, dtype)


def fold(kind: str, dtype: str, shape: Sequence[int], term: Reader) -> Scalar:
    """Reduce `term` over a shape, by one of `COMBINE`. A long fold is the anchor of its kernel."""
    if 0 in shape:
        return neutral(kind, dtype)
    # A long innermost loop suits vectors, so the last axes share one if that takes no division.
    for first in range(len(shape) - 1 if is_long(math.prod(shape)) else 0):
        over, (*outer, flat) = loops([*shape[:first], math.prod(shape[first:])])
        body = term([*outer, *unravel(flat, shape[first:])]).to(dtype)
        if flat.terms and not any(x.op == "quotient" and over[-1] in x.free for x in walk([body])):
            return _looped(kind, body, over)
    over, position = loops(shape)
    body = term(position).to(dtype)
    return _looped(kind, body, over) if over else body


def recurrence(
    dtype: str, shape: Sequence[int], step: Callable[[Scalar, Position], Scalar]
) -> Scalar:
    """A fold of the kind "steps": from zero, `step` gives each next total, in C order."""
    if 0 in shape:
        return const(0, dtype)
    (over, position), total = loops(shape), variable("total", dtype)
    return (
        _looped("steps", step(total, position), over) if over else step(const(0, dtype), position)
    )


def _looped(kind: str, body: Scalar, over: list[Scalar]) -> Scalar:
    if is_long(math.prod(map(extent, over))):
        return variable("fold", body.dtype, body, attr=(kind, over))
    result = Scalar("fold", body.dtype, (body,), (kind, over))
    result.free = frozenset(x for x in body.free.difference(over) if x.op != "total")
    return result


class Summing(NamedTuple):
    flush_every: int  # the most terms of codes that the target's own accumulator may add up
    sparse: bool = False  # whether the left operand has blocks of zeros that are worth skipping


def product(
    depth: int,
    left: Callable[[Index], Scalar],
    right: Callable[[Index], Scalar],
    dtype: str,
    how: Summing,
) -> Scalar:
    """The anchor of a contraction: the sum of `left(k) * right(k)` over `range(depth)`.

    `left` may not depend on the kernel's last axis, nor `right` on the one before it.
    """
    over, (k,) = loops([depth])
    return variable("product", dtype, left(k), right(k), attr=(how, over))
