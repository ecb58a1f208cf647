"""Loops, affine indices, loads and reductions in the scalar IR.

An index is a sum of multiples of loops with known extents, so reshapes cancel and no kernel
divides unless it must.

A short reduction is an expression like any other. A long one, or a matrix product, is the *main
reduction* of a kernel that is built around it: the target's template computes it, and the rest of
the kernel sees it as a free variable.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from symfx.ir.extent import derived, is_dynamic
from symfx.ir.scalar import Argument, Const, Scalar, const, find, interned, maximum, minimum, select
from symfx.util.traced import (
    TracedDim,
    always,
    always_equal,
    always_less,
    current,
    identity,
    is_multiple,
)

if TYPE_CHECKING:
    from symfx.graph import Variable

SHORT = 32
"""A reduction of up to this many terms is a plain loop in the kernel that reads it."""

COMBINE: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    "sum": lambda total, term: total + term,
    "prod": lambda total, term: total * term,
    "max": lambda total, term: maximum(term, total),
    "min": lambda total, term: minimum(term, total),
}
"""How each kind of fold takes one more term into its total."""

RECURRENCE = "steps"
"""The one other kind of fold, whose term is the next total itself."""


class Atom(Scalar):
    """An int64 that lies in `range(extent)`. An index is a sum of multiples of atoms."""

    __slots__ = ("extent",)

    def __init__(self, extent: int, operands: tuple[Scalar, ...] = ()) -> None:
        super().__init__("int64", operands)
        self.extent = extent


class LoopIndex(Atom):
    """The counter of a loop, which a kernel or a reduction binds. No two are equal."""

    __slots__ = ()

    def __init__(self, extent: int) -> None:
        super().__init__(extent)
        self.free = frozenset([self])


class Quotient(Atom):
    """An index that is never negative, divided by a known number and rounded down."""

    __slots__ = ("divisor",)

    def __init__(self, dividend: Scalar, divisor: int, extent: int) -> None:
        super().__init__(extent, (dividend,))
        self.divisor = divisor

    @property
    def dividend(self) -> Scalar:
        """The index that is divided."""
        return self.operands[0]


class Bounded(Atom):
    """An int64 that is not affine, with the promise that it lies in `range(extent)`."""

    __slots__ = ()

    def __init__(self, operand: Scalar, extent: int) -> None:
        super().__init__(extent, (operand,))

    @property
    def operand(self) -> Scalar:
        """The expression that computes the value."""
        return self.operands[0]


class Affine(Scalar):
    """An `Index` as an expression: `offset`, plus each atom times its factor."""

    __slots__ = ("offset", "factors")

    def __init__(self, offset: int, factors: tuple[int, ...], atoms: tuple[Scalar, ...]) -> None:
        super().__init__("int64", atoms)
        self.offset = offset
        self.factors = factors

    @property
    def terms(self) -> dict[Scalar, int]:
        """The factor of each atom."""
        return dict(zip(self.operands, self.factors, strict=True))


class Load(Scalar):
    """One element of a buffer. A float16 is loaded as its bits."""

    __slots__ = ("buffer",)

    def __init__(self, buffer: Variable, address: Scalar, dtype: str) -> None:
        super().__init__(dtype, (address,))
        self.buffer = buffer

    @property
    def address(self) -> Scalar:
        """The position in the buffer, counted in elements."""
        return self.operands[0]


class RunningTotal(Scalar):
    """A placeholder for what a fold has accumulated so far. No two are equal."""

    __slots__ = ()

    def __init__(self, dtype: str) -> None:
        super().__init__(dtype)
        self.free = frozenset([self])


class Fold(Scalar):
    """The reduction of a term over nested loops. `kind` is a key of `COMBINE`, or `RECURRENCE`."""

    __slots__ = ("kind", "loops")

    def __init__(self, kind: str, term: Scalar, loops: list[Scalar], is_main: bool) -> None:
        super().__init__(term.dtype, (term,))
        self.kind = kind
        self.loops = loops
        if is_main:
            self.free = frozenset([self])
        else:
            outer = term.free.difference(loops)
            self.free = frozenset(x for x in outer if not isinstance(x, RunningTotal))

    @property
    def term(self) -> Scalar:
        """What one iteration contributes."""
        return self.operands[0]

    @property
    def running_totals(self) -> list[Scalar]:
        """The placeholders through which a recurrence's term reads the total so far."""
        return [x for x in self.term.free if isinstance(x, RunningTotal)]


class Summing(NamedTuple):
    """How a target may add up the terms of a matrix product."""

    flush_every: int
    """The most terms of codes that the target's own accumulator may add up."""

    sparse: bool = False
    """Whether the left operand has blocks of zeros that are worth skipping."""

    instruction: str | None = None
    """The target's matrix instruction, if it is not the one for the operands' dtype."""


class Matmul(Scalar):
    """An element of a matrix product, which is always a main reduction.

    It is the sum of `lhs * rhs` over `reduction_loop`. The kernel's last two axes are the result's
    rows and columns. `lhs` may not depend on the column, nor `rhs` on the row.
    """

    __slots__ = ("reduction_loop", "summing")

    def __init__(
        self, lhs: Scalar, rhs: Scalar, reduction_loop: Scalar, summing: Summing, dtype: str
    ) -> None:
        super().__init__(dtype, (lhs, rhs))
        self.reduction_loop = reduction_loop
        self.summing = summing
        self.free = frozenset([self])

    @property
    def lhs(self) -> Scalar:
        """An element of the left matrix."""
        return self.operands[0]

    @property
    def rhs(self) -> Scalar:
        """An element of the right matrix."""
        return self.operands[1]

    @property
    def instruction(self) -> str:
        """The name of the matrix instruction that multiplies the operands."""
        return self.summing.instruction or self.lhs.dtype

    @property
    def loops(self) -> list[Scalar]:
        """The reduction loop in a list, as a `Fold` has its own."""
        return [self.reduction_loop]


def extent(atom: Scalar) -> int:
    """The number of values that a loop, or another atom, takes."""
    assert isinstance(atom, Atom)
    return atom.extent


def trip_count(nest: Iterable[Scalar]) -> int:
    """The number of iterations of nested loops."""
    return math.prod(map(extent, nest))


class Index:
    """An affine index, `offset + sum(factor * atom)`, with arithmetic that keeps it simplified.

    `terms` holds the factor of each atom.
    """

    __slots__ = ("terms", "offset")

    def __init__(self, offset: int = 0, terms: dict[Scalar, int] | None = None) -> None:
        self.offset = offset
        self.terms = {
            atom: factor
            for atom, factor in (terms or {}).items()
            if type(factor) is TracedDim or factor
        }

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.offset + other, self.terms)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return Index(self.offset + other.offset, terms)

    def __mul__(self, scale: int) -> Index:
        terms = {atom: factor * scale for atom, factor in self.terms.items()}
        return Index(self.offset * scale, terms)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __floordiv__(self, divisor: int) -> Index:
        """Divide an index that is never negative. Only what cannot be simplified is a `Quotient`."""
        quotient, rest = _split(self, divisor)
        low, high = rest.bounds()
        if always_equal(low // divisor, high // divisor):
            return quotient + low // divisor
        if not always_less(-1, low):  # A kernel cannot divide a negative rest, only the whole.
            quotient = Index()
            rest = self
            _, high = self.bounds()

        # Terms that stay below a factor of the divisor never carry into the quotient.
        for unit in sorted(rest.terms.values(), key=current, reverse=True):
            if always_less(1, unit) and always(is_multiple, divisor, unit):
                units, fraction = _split(rest, unit)
                least, most = fraction.bounds()
                if always_less(-1, least) and always_less(most, unit):
                    return quotient + units // (divisor // unit)

        if not rest.terms:
            return quotient + rest.offset // divisor
        atom, *others = rest.terms
        if isinstance(atom, Quotient) and not others and rest.same(Index(0, {atom: 1})):
            return quotient + Index.of(atom.dividend) // (atom.divisor * divisor)

        fields = rest.scalar(), divisor, high // divisor + 1
        atom = interned(Quotient, *fields, key=(fields[0], *map(identity, fields[1:])))
        return quotient + Index(0, {atom: 1})

    def __mod__(self, divisor: int) -> Index:
        return self - self // divisor * divisor

    def bounds(self) -> tuple[int, int]:
        """Two values that the index never goes below and above."""
        low = high = self.offset
        for atom, factor in self.terms.items():
            if factor < 0:
                low += factor * (extent(atom) - 1)
            else:
                high += factor * (extent(atom) - 1)
        return low, high

    def same(self, other: Index) -> bool:
        """Whether two indices have the same offset and the same terms."""
        return (
            self.terms.keys() == other.terms.keys()
            and always_equal(self.offset, other.offset)
            and all(always_equal(factor, other.terms[atom]) for atom, factor in self.terms.items())
        )

    def scalar(self) -> Scalar:
        """The index as an int64 expression."""
        if not self.terms:
            return const(self.offset, "int64")
        atoms = tuple(sorted(self.terms, key=lambda atom: -abs(current(self.terms[atom]))))
        factors = tuple([self.terms[atom] for atom in atoms])
        numbers = (self.offset, *factors)
        key = (atoms, *map(identity, numbers))
        return interned(Affine, self.offset, factors, atoms, key=key)

    @staticmethod
    def if_affine(value: Scalar) -> Index | None:
        """The index that an expression is, if it is a sum of multiples of atoms."""
        return Index.of(value) if isinstance(value, Affine) else None

    @staticmethod
    def of(value: Scalar, bound: int | None = None) -> Index:
        """An int64 expression as an index. One that is not affine must lie in `range(bound)`."""
        if isinstance(value, Affine):
            return Index(value.offset, value.terms)
        if isinstance(value, Const):
            return Index(int(value.value))
        if isinstance(value, Argument):
            return Index(derived(value.value, value.value))
        assert bound is not None
        return Index(0, {interned(Bounded, value, bound, key=(value, identity(bound))): 1})


def _split(index: Index, unit: int) -> tuple[Index, Index]:
    """Write an index as `units * unit + rest`, with the terms that `unit` divides in `units`."""
    terms = {
        atom: factor // unit
        for atom, factor in index.terms.items()
        if always(is_multiple, factor, unit)
    }
    units = Index(index.offset // unit, terms)
    return units, index - units * unit


Position = Sequence[Index]
"""An index for each axis of a tensor."""

Reader = Callable[[Position], Scalar]
"""Gives a tensor's element at a position."""


def loops(shape: Sequence[int]) -> tuple[list[Scalar], list[Index]]:
    """Make new loops over a shape, and the position that they visit. An extent of 1 needs none."""
    nest: list[Scalar] = []
    position = []
    for n in shape:
        if n == 1:
            position.append(Index())
        else:
            loop = LoopIndex(n)
            nest.append(loop)
            position.append(Index(0, {loop: 1}))
    return nest, position


def ravel(position: Position, shape: Sequence[int]) -> Index:
    """The flat index of a position, in C order."""
    flat = Index()
    for index, n in zip(position, shape, strict=True):
        flat = flat * n + index
    return flat


def unravel(flat: Index, shape: Sequence[int]) -> list[Index]:
    """The position of a flat index, in C order."""
    position = []
    for axis, n in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        index = Index() if n == 1 else flat // stride
        position.append(index)
        flat = flat - index * stride
    return position


def confine(index: Index, n: int) -> tuple[Index, Scalar]:
    """The nearest index in `range(n)`, and whether it was there already."""
    low, high = index.bounds()
    value = index.scalar()
    inside = const(True, "bool")
    if not always_less(-1, low):
        inside = value >= 0
        value = maximum(value, 0)
    if not always_less(high, n):
        inside = inside & (value < n)
        value = minimum(value, n - 1)
    return Index.of(value, n), inside


def broadcast(position: Position, shape: Sequence[int]) -> list[Index]:
    """Where a tensor of `shape` is read when it is broadcast to `position`."""
    tail = position[len(position) - len(shape) :]
    return [Index() if n == 1 else index for index, n in zip(tail, shape, strict=True)]


def is_long(terms: int) -> bool:
    """Whether a reduction of so many terms needs a kernel built around it.

    A dynamic one may become long. While it is at most `SHORT`, that kernel must take the terms in
    order, as a short fold does.
    """
    return is_dynamic(terms) or terms > SHORT


def neutral(kind: str, dtype: str) -> Scalar:
    """The result of a fold over nothing."""
    if kind in ("sum", RECURRENCE):
        return const(0, dtype)
    if kind == "prod":
        return const(1, dtype)
    if dtype == "bool":
        return const(kind == "min", dtype)
    if "float" in dtype:
        return const(-np.inf if kind == "max" else np.inf, dtype)
    limits = np.iinfo(dtype)
    return const(limits.min if kind == "max" else limits.max, dtype)


def fold(kind: str, dtype: str, shape: Sequence[int], term: Reader) -> Scalar:
    """Reduce `term` over a shape, by one of `COMBINE`. A long fold is a main reduction."""
    if 0 in shape:
        return neutral(kind, dtype)
    if is_long(math.prod(shape)):
        # A long innermost loop suits vectors, so the last axes share one if that takes no division.
        for first in range(len(shape) - 1):
            nest, (*outer, flat) = loops([*shape[:first], math.prod(shape[first:])])
            body = term([*outer, *unravel(flat, shape[first:])]).to(dtype)
            if flat.terms and not any(nest[-1] in q.free for q in find(Quotient, [body])):
                return _fold_over(nest, kind, body)
    nest, position = loops(shape)
    body = term(position).to(dtype)
    return _fold_over(nest, kind, body) if nest else body


def recurrence(
    dtype: str,
    shape: Sequence[int],
    step: Callable[[Scalar, Position], Scalar],
    initial: Scalar | None = None,
) -> Scalar:
    """Build a main reduction in which `step` gives each next total, in C order.

    It starts from `initial`, or else from zero.
    """
    start = const(0, dtype) if initial is None else initial
    if 0 in shape:
        return start
    nest, position = loops(shape)
    if not nest:
        return step(start, position)
    total: Scalar = RunningTotal(dtype)
    if initial is not None:
        total = select(ravel(position, shape).scalar().eq(0), initial, total)
    return Fold(RECURRENCE, step(total, position), nest, is_main=True)


def _fold_over(nest: list[Scalar], kind: str, term: Scalar) -> Fold:
    return Fold(kind, term, nest, is_main=is_long(trip_count(nest)))


def product(
    depth: int,
    left: Callable[[Index], Scalar],
    right: Callable[[Index], Scalar],
    dtype: str,
    how: Summing,
) -> Scalar:
    """Build a `Matmul`: the sum of `left(k) * right(k)` over `range(depth)`."""
    loop = LoopIndex(depth)
    k = Index(0, {loop: 1})
    return Matmul(left(k), right(k), loop, how, dtype)
