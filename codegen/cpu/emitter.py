"""What the CPU's templates share. A kernel's function does the units in `range(start, stop)`.

Threads share out results, never the terms of one, so no result depends on their number.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from symfx.formats.floats import NAMED
from symfx.graph import Variable
from symfx.ir.extent import ceil_div, is_dynamic, which_dynamic
from symfx.ir.index import RECURRENCE, SHORT, Fold, extent, trip_count
from symfx.ir.scalar import Operation, Scalar
from symfx.util.dtypes import in_memory
from symfx.util.traced import computed_each

from ..emitter import ZERO, Emitter, KernelSource, Span
from ..kernel import Kernel, runs_of, unit_strides
from ..memory import padded
from ..syntax import (
    Accumulate,
    Expr,
    For,
    If,
    Invoke,
    Literal,
    Name,
    VectorFor,
    larger,
    parts_of,
    smaller,
)
from .host import SUM_LANES, has, register_lanes
from .vectors import lanes_for, suits_vectors

START, STOP = Name("start", "int64"), Name("stop", "int64")


class CpuEmitter(Emitter):
    """Writes one kernel as a function of raw pointers."""

    def __init__(self, kernel: Kernel, *later: Kernel) -> None:
        super().__init__(kernel, *later)
        self._workspace_bytes = 0
        self._scalar_depth = math.inf  # How many scopes lie outside the open vector loop.

    def workspace(self, name: str, dtype: str, count: int) -> Name:
        """Declare an array that each thread has its own copy of."""
        pointer = self.argument(name, self._workspace_bytes, dtype)
        self._workspace_bytes += padded(count * np.dtype(dtype).itemsize)
        return pointer

    def keep_in_workspace(self, x: Variable, length: int, row: Expr) -> None:
        """Let the rest of the block find a buffer's current row of `length` in the workspace."""
        memory = self.workspace(self.fresh("room"), in_memory(x.dtype), length)
        start = ZERO - row * self.number(length)
        self._parameter_names[x] = self.let(self.fresh("kept"), memory.shifted(start))

    def _expression(self, value: Scalar) -> Expr:
        is_half = isinstance(value, Operation) and value.opcode == "round_to_half"
        if is_half and not (has("f16c") or has("neon")):
            return self.value(NAMED["float16"].formula(*value.operands))
        return super()._expression(value)

    @contextmanager
    def vectors(self, loop: VectorFor) -> Iterator[Name]:
        """Open a vector loop, and give its counter."""
        self._scalar_depth = len(self.scopes)
        with self.nested(loop):
            yield loop.counter
        self._scalar_depth = math.inf

    @contextmanager
    def along(
        self,
        name: str,
        span: Span,
        axis: Scalar,
        values: Sequence[Scalar],
        multiple: int = 1,
        steady: Collection[Scalar] = (),
        most: int | None = None,
    ) -> Iterator[Name]:
        """Open a loop that computes `values` along an axis, in vectors if that suits them.

        The caller binds the axis. The number of iterations is a multiple of `multiple`, up to `most`
        or else the axis's extent. The `steady` expressions cost nothing in them.
        """
        start, stop = span
        counter = Name(name, "int64")
        count = None
        if isinstance(start, Literal) and isinstance(stop, Literal):
            count = int(stop.value - start.value)
        if count != 1 and suits_vectors(axis, values, self.kernel.stores, steady):
            lanes, has_rest = lanes_for(extent(axis) if most is None else most, count, multiple)
            with self.vectors(VectorFor(counter, start, stop, lanes, has_rest)):
                yield counter
        else:
            with self.nested(For(counter, start, stop)):
                yield counter

    @contextmanager
    def part_of_axis(
        self,
        name: str,
        axis: Scalar,
        first: Expr,
        count: Expr,
        values: Sequence[Scalar],
        block: int,
        known: Sequence[Scalar] = (),
    ) -> Iterator[Expr]:
        """Open a loop of `name` over `range(count)`, in which `axis` is `first + name`.

        If `values` divide the axis, it goes in runs, so that they load adjacent elements. `first` is
        a multiple of `block`, and so is `count` unless the part reaches the end of the axis. The
        caller binds the `known` folds.
        """
        run, quotients = runs_of(axis, values)
        if not quotients:
            multiple = _common_factor(extent(axis), block)
            with self.along(name, (ZERO, count), axis, values, multiple, known) as counter:
                self.bind(axis, first + counter)
                yield counter
            return
        with self.runs(axis, first, count, values, block) as (_, low, span):
            multiple = _common_factor(extent(axis), block, run)
            steady = [*known, *quotients]
            with self.along("step", span, axis, values, multiple, steady, run) as step:
                counter = self.let(name, low + step)
                self.bind(axis, first + counter)
                yield counter

    @contextmanager
    def runs(
        self, axis: Scalar, first: Expr, count: Expr, values: Sequence[Scalar], block: int
    ) -> Iterator[tuple[Expr, Expr, Span]]:
        """Open a loop over the runs that meet `count` iterations of an axis from `first`.

        It binds the quotients that stay the same in a run. It gives the run's number, its start
        counted from `first`, and the span of its steps that lie among those iterations.
        """
        run, quotients = runs_of(axis, values)
        length = self.number(run)
        are_whole = _has_whole_runs(extent(axis), run, block)
        offset = ZERO if are_whole else self.let("offset", first % length)
        with self.loop("run", parts_of(count + offset, length)) as number:
            low = self.let("low", number * length - offset)
            for quotient in quotients:
                self.bind(quotient, (first + low) // self.number(quotient.divisor))
            if are_whole:
                yield number, low, (ZERO, length)
            else:
                yield number, low, (larger(ZERO - low, 0), smaller(length, count - low))

    def folds_in_vectors(self, fold: Fold) -> bool:
        """Whether a fold's terms lie side by side in memory, and may be taken in any order."""
        if fold.kind == RECURRENCE:
            return False
        if fold.is_float:
            is_short_sum = fold.kind == "sum" and fold not in fold.free
            if self.kernel.ordered or fold.kind == "prod" or is_short_sum:
                return False
        last = fold.loops[-1]
        is_long = is_dynamic(extent(last)) or extent(last) >= register_lanes()
        is_wide = is_long or (fold.is_float and fold.kind == "sum")
        return is_wide and unit_strides(fold.term, last) > 0 and suits_vectors(last, [fold.term])

    def fold(self, fold: Fold) -> Name:
        """Compute a reduction: in vectors, unless its order matters or the results have the lanes."""
        if len(self.scopes) > self._scalar_depth or not self.folds_in_vectors(fold):
            return super().fold(fold)
        total = self.new_total(fold)
        terms = trip_count(fold.loops)
        if not (fold.is_float and is_dynamic(terms)):
            self._take_in_vectors(fold, total)
            return total
        is_long = self.let(self.fresh("long"), Literal(SHORT, "int64") < self.number(terms))
        with self.nested(If(is_long)):
            self._take_in_vectors(fold, total)
        with self.nested(If(is_long.eq(False))), self.loops(fold.loops, prefix="k"):
            self.add(Accumulate(total, fold.kind, self.value(fold.term)))
        return total

    def _take_in_vectors(self, fold: Fold, total: Name) -> None:
        *outer, last = fold.loops
        n = extent(last)
        count = None if is_dynamic(n) else n
        if fold.is_float and fold.kind == "sum":
            # The rounding may depend on nothing but the shape.
            lanes, has_rest = SUM_LANES, count is None or count % SUM_LANES != 0
        else:
            lanes, has_rest = lanes_for(n, count, 1)
        loop = VectorFor(Name(self.fresh("k"), "int64"), ZERO, self.number(n), lanes, has_rest)
        outside = self._scalar_depth  # This fold may have been moved out of an open vector loop.
        with self.loops(outer, prefix="k"), self.vectors(loop) as counter:
            self.bind(last, counter)
            self.add(Accumulate(total, fold.kind, self.value(fold.term)))
        self._scalar_depth = outside

    def finish(self, units: int) -> KernelSource:
        """Add the thread's parts of the side reductions to their buffers, and return the source."""
        for reduction, total in self.side_totals:
            atomic = "atomic_add" if reduction.is_count else "atomic_max"
            self.add(Invoke(atomic, [self.buffer(reduction.buffer, reduction.total_dtype), total]))
        return self.source(units, self._workspace_bytes)


def _common_factor(*numbers: int) -> int:
    """The largest number that is known to divide these, in this call and in any later one."""
    return 1 if any(which_dynamic(numbers)) else math.gcd(*numbers)


def _has_whole_runs(length: int, run: int, block: int) -> bool:
    """Whether cutting an axis into blocks cuts no run, in this call and in any later one."""
    if any(which_dynamic([length, run, block])):
        return False
    return length % run == 0 and (block % run == 0 or block >= length)


def pieces(total: int, most: int, others: int, threads: int, multiple: int) -> list[int]:
    """Cut `total` into pieces of at most about `most`, and return their count and their length.

    Each piece makes `others` units of work, which are to divide evenly among the threads. The
    length is a multiple of `multiple`.
    """
    return computed_each(_pieces, total, most, others, threads, multiple)


def _pieces(total: int, most: int, others: int, threads: int, multiple: int) -> tuple[int, int]:
    step = threads // math.gcd(threads, others)
    count = padded(ceil_div(total, most), step)
    length = padded(ceil_div(total, count), multiple)
    return ceil_div(total, length), length
