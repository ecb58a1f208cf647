"""The CPU's template for a matrix product. A unit of work is a block of the result.

A block takes its terms in *passes*. Each pass packs the right operand into the workspace, and then
multiplies one *strip* of the left operand's rows after another. Operands are computed as they are
packed, and the epilogue runs on each strip of sums while it is in cache.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np

from symfx.ir.extent import ceil_div, is_dynamic, which_dynamic
from symfx.ir.index import Index, Load, LoopIndex, Matmul, extent, trip_count
from symfx.ir.scalar import Scalar

from ..emitter import ZERO, KernelSource
from ..kernel import lies_along_terms, runs_of, substitute
from ..memory import padded
from ..syntax import (
    Accumulate,
    Assign,
    Expr,
    If,
    Invoke,
    Literal,
    Name,
    Routine,
    as_expr,
    choose,
    parts_of,
    smaller,
)
from . import microkernel
from .blocking import CACHE_LINE, ROWS, blocks_of, depth_of, row_grain
from .emitter import START, STOP, CpuEmitter
from .host import register_lanes
from .microkernel import CHUNK, RUN
from .tiles import LEAST_SAFE, most_steps, packing_for, tile_for
from .vectors import step_along

SHORTEST_RUN = 4
"""A left operand with fewer steps in a run is packed."""
FARTHEST_STEP = 128
"""So is one whose terms lie more elements apart than this."""


class OperandSlice(NamedTuple):
    """`length` rows of the left operand or columns of the right, from `first`, a multiple of `block`."""

    value: Scalar
    axis: Scalar
    first: Expr
    length: Expr
    block: int
    is_left: bool


class Pass(NamedTuple):
    """The `depth` terms from `base`, which fill `steps` words."""

    base: Expr
    depth: Expr
    steps: Expr


class CpuMatmul:
    """Writes the loops of one matrix product."""

    def __init__(self, code: CpuEmitter, threads: int) -> None:
        matmul = code.kernel.main_reduction
        assert isinstance(matmul, Matmul)
        self.code = code
        self.matmul = matmul
        *self.stack, self.row, self.column = code.kernel.axes
        self.k = matmul.reduction_loop

        columns = extent(self.column)
        self.packing = packing_for(matmul.instruction)
        self.tile = tile_for(self.packing, None if is_dynamic(columns) else columns)
        self.depth = depth_of(code.kernel)
        self.passes = ceil_div(extent(self.k), self.depth)
        steps = self.depth // self.packing.group
        self.blocks = blocks_of(code.kernel, steps, self.passes, self.tile.columns, threads)

        self.is_sparse = matmul.summing.sparse and not self.packing.offset
        self.k_step = self._step_in_place()
        """The words between the steps of the left operand, if tiles read it where it lies."""
        self.by_rows = lies_along_terms(matmul.lhs, self.row, self.k)
        """Whether it is otherwise packed with a line for each row, and not for each step."""
        self.line = most_steps() + CACHE_LINE
        """The pitch of an operand that is packed along its terms."""
        self.room = RUN * (most_steps() // min(SHORTEST_RUN, CHUNK) + 2) + 1
        """The entries that a list of runs may need."""
        self._routines: dict[str, Routine] = {}

        pitch = self.blocks.pitch
        self.left = code.workspace("left", self.packing.word, (ROWS + CACHE_LINE) * self.line)
        self.right = code.workspace("right", self.packing.word, padded(steps, 32) * pitch)
        self.sums = code.workspace("sums", matmul.dtype, self.blocks.kept_rows * pitch)
        self.starts = code.workspace("starts", "int64", ROWS)
        self.runs = code.workspace("runs", "int64", (ROWS if self.is_sparse else 1) * self.room)
        self.pitch = code.argument("pitch", pitch)
        self._least: dict[bool, Name] = {}  # For the left operand and the right; see `_term`.

    def _step_in_place(self) -> int | None:
        """Tiles can read a stored operand whose address is a row's part plus a term's part."""
        lhs = self.matmul.lhs
        group = self.packing.group
        if not isinstance(lhs, Load) or lhs.dtype != self.packing.term or self.is_sparse:
            return None
        run, quotients = runs_of(self.k, [lhs])
        step = step_along(lhs.address, self.k, quotients)
        if step is None or not 0 < step <= FARTHEST_STEP:
            return None
        if quotients and (is_dynamic(run) or run < SHORTEST_RUN * group):
            return None
        index = Index.of(lhs.address)
        if any({self.row, self.k} <= atom.free for atom in index.terms):
            return None
        if group == 1:
            return step
        # Words must hold adjacent terms, and lie whole within the runs.
        numbers = [n for atom, n in index.terms.items() if atom is not self.k]
        numbers += [index.offset, extent(self.k), run if quotients else 0]
        are_whole = not any(which_dynamic(numbers)) and all(n % group == 0 for n in numbers)
        return 1 if step == 1 and are_whole else None

    def emit(self) -> KernelSource:
        """Write the kernel. Its blocking is in arguments, so that it changes no source."""
        code = self.code
        m, n, k = (code.number(extent(axis)) for axis in (self.row, self.column, self.k))
        names = "down", "block_m", "across", "block_n", "block_k", "passes"
        numbers = *self.blocks[:4], self.depth, self.passes
        down, block_m, across, block_n, block_k, passes = map(code.argument, names, numbers)
        grain = row_grain(extent(self.row))
        if self.k_step is None:
            with code.loop("i", code.number(ROWS)) as i:
                code.add(Assign(self.starts[i], i * (self.line if self.by_rows else 1)))

        with code.loop("unit", STOP, START) as unit:
            code.bind_flat(self.stack, unit // (down * across))
            top = code.let("top", unit // across % down * block_m)
            first = code.let("first", unit % across * block_n)
            height = code.let("height", smaller(block_m, m - top))
            width = code.let("width", smaller(block_n, n - first))
            columns = OperandSlice(
                self.matmul.rhs, self.column, first, width, self.tile.columns, False
            )
            with code.loop("done", passes) as done:
                base = code.let("base", done * block_k)
                depth = code.let("depth", smaller(block_k, k - base))
                terms = Pass(base, depth, code.let("steps", parts_of(depth, self.packing.group)))
                self._pack_right(columns, terms)
                self._list_runs(terms)
                with code.loop("strip", parts_of(height, ROWS)) as strip:
                    first_row = code.let("first_row", top + strip * ROWS)
                    count = code.let("rows", smaller(height - strip * ROWS, ROWS))
                    rows = OperandSlice(self.matmul.lhs, self.row, first_row, count, grain, True)
                    kept = choose(passes.ne(1), strip * ROWS * self.pitch, 0)
                    sums = code.let("own", self.sums.shifted(kept))
                    self._multiply(rows, columns, terms, sums)
                    with code.nested(If(done.eq(passes - 1))):
                        self._epilogue(rows, columns, sums)
        source = code.finish(trip_count(self.stack) * self.blocks.down * self.blocks.across)
        source.routines = list(self._routines.values())
        return source

    def _invocation(self, routine: Routine, *arguments: Expr | int) -> Invoke:
        self._routines[routine.name] = routine
        return Invoke(routine.name, list(map(as_expr, arguments)))

    def _in_words(self, index: Index) -> Expr:
        """A part of the left operand's address, counted in words."""
        return self.code.value(
            (index // self.packing.group if self.packing.group > 1 else index).scalar()
        )

    def _address_parts(self) -> tuple[Index, Index]:
        """Split the left operand's address into what does not depend on the term, and what does."""
        assert isinstance(self.matmul.lhs, Load)
        index = Index.of(self.matmul.lhs.address)
        moving = Index(0, {atom: n for atom, n in index.terms.items() if self.k in atom.free})
        return index - moving, moving

    def _list_runs(self, terms: Pass) -> None:
        """List the runs that all tiles share. A packed operand has only one."""
        code = self.code
        group = self.packing.group

        def set_run(number: Expr, *entries: Expr) -> None:
            for place, entry in enumerate(entries, 1):
                code.add(Assign(self.runs[number * RUN + place], entry))
            code.add(Assign(self.runs[0], number + 1))

        if self.k_step is None:
            set_run(ZERO, ZERO, terms.steps, ZERO)
            return
        _, moving = self._address_parts()
        lhs = [self.matmul.lhs]
        if not runs_of(self.k, lhs)[1]:
            set_run(ZERO, ZERO, terms.steps, terms.base * self.k_step // group)
            return
        of_run = moving - Index(0, {self.k: moving.terms[self.k]})
        with code.runs(self.k, terms.base, terms.depth, lhs, self.depth) as (number, low, span):
            shift = self._in_words(of_run) + terms.base * self.k_step // group
            set_run(number, *((low + bound) // group for bound in span), shift)

    def _multiply(self, rows: OperandSlice, columns: OperandSlice, terms: Pass, sums: Name) -> None:
        """Find or pack a strip of the left operand, and multiply it into `sums`."""
        code = self.code
        left: Expr = self.left
        if self.k_step is not None:
            assert isinstance(rows.value, Load)
            left = code.buffer(rows.value.buffer)
            k_step = self.k_step
            fixed, _ = self._address_parts()
            with code.loop("i", parts_of(rows.length, self.tile.rows) * self.tile.rows) as i:
                code.bind(self.row, rows.first + smaller(i, rows.length - 1))
                code.add(Assign(self.starts[i], self._in_words(fixed)))
        elif self.by_rows:
            self._begin_packing(rows)
            self._pack_along(rows, terms)
            k_step = 1
        else:
            self._begin_packing(rows)
            self._pack_across(rows, terms, self.left, as_expr(ROWS))
            k_step = ROWS

        room = self.room if self.is_sparse else 0
        if self.is_sparse:
            finder = microkernel.find_runs(self.packing.word, self.tile.rows, self.by_rows)
            pitch = self.line if self.by_rows else ROWS
            code.add(
                self._invocation(finder, left, self.runs, room, pitch, rows.length, terms.steps)
            )

        def invocation(is_careful: bool) -> Invoke:
            routine = microkernel.multiply(self.packing, self.tile, self.matmul.dtype, is_careful)
            arrays = left, self.right, self.starts, self.runs, sums
            sizes = rows.length, columns.length, terms.steps
            fresh = terms.base.eq(0).to("int64")
            return self._invocation(routine, *arrays, k_step, room, self.pitch, *sizes, fresh)

        if self.packing.careful is None:
            code.add(invocation(False))
            return
        least_safe = int(np.float32(LEAST_SAFE).view("uint32"))
        is_tiny = code.let("tiny", smaller(self._least[True], self._least[False]) < least_safe - 1)
        code.add(If(is_tiny, [invocation(True)]), If(is_tiny.eq(False), [invocation(False)]))

    def _epilogue(self, rows: OperandSlice, columns: OperandSlice, sums: Name) -> None:
        code = self.code
        values = code.kernel.values
        with code.loop("i", rows.length) as i:
            code.bind(self.row, rows.first + i)
            with self._across(columns, values) as j:
                code.bind(self.matmul, sums[i * self.pitch + j], "total")
                code.emit_epilogue()

    def _across(self, part: OperandSlice, values: Sequence[Scalar]) -> AbstractContextManager[Expr]:
        return self.code.part_of_axis("j", part.axis, part.first, part.length, values, part.block)

    def _begin_packing(self, part: OperandSlice) -> None:
        if self.packing.careful:
            largest = Literal(2**32 - 1, "uint32")
            self._least[part.is_left] = self.code.declare(self.code.fresh("least"), largest)

    def _term(self, part: OperandSlice, value: Scalar) -> Expr:
        """Compute an element, and pack it as a term.

        If the instruction flushes subnormals, this keeps the least of the magnitudes' bits less 1,
        among which a zero is the largest.
        """
        element = self.code.value(value)
        if self.packing.careful:
            bits = (element.view("uint32") & 2**31 - 1) - 1
            self.code.add(Accumulate(self._least[part.is_left], "min", bits))
        return self.packing.term_of(element, part.is_left)

    def _pack_right(self, columns: OperandSlice, terms: Pass) -> None:
        """Pack one pass of the right operand, with a line for each step."""
        code = self.code
        self._begin_packing(columns)
        if not lies_along_terms(columns.value, self.column, self.k):
            self._pack_across(columns, terms, self.right, self.pitch)
            return
        # A few columns at a time are read along their terms into `left`, which is free for now.
        lanes = register_lanes(self.packing.word)
        with code.loop("part", parts_of(columns.length, lanes)) as part:
            first = code.let("first_column", columns.first + part * lanes)
            count = code.let("columns", smaller(columns.length - part * lanes, lanes))
            self._pack_along(columns._replace(first=first, length=count), terms)
            routine = microkernel.transpose(self.packing.word)
            target = self.right.shifted(part * lanes)
            code.add(
                self._invocation(routine, self.left, target, self.line, self.pitch, terms.steps)
            )

    def _pack_along(self, part: OperandSlice, terms: Pass) -> None:
        """Pack into `left`, with a line of terms for each row or column."""
        code = self.code
        packing = self.packing
        with code.loop("i", part.length) as i:
            code.bind(part.axis, part.first + i)
            line = code.let("line", self.left.shifted(i * self.line, packing.term))
            with code.part_of_axis(
                "k", self.k, terms.base, terms.depth, [part.value], self.depth
            ) as k:
                code.add(Assign(line[k], self._term(part, part.value)))
            for spare in range(packing.group - 1):  # These complete the last word.
                code.add(Assign(line[terms.depth + spare], Literal(0, packing.term)))

    def _pack_across(self, part: OperandSlice, terms: Pass, target: Name, pitch: Expr) -> None:
        """Pack into `target`, with a line of words for each step."""
        code = self.code
        packing = self.packing
        group = packing.group
        with code.loop("k", terms.steps) as k:
            code.bind(self.k, terms.base + k * group, "k")
            values = [part.value]
            # Beyond the depth, the last term is read again and masked out.
            for n in range(1, group):
                later = LoopIndex(extent(self.k))
                values.append(substitute(part.value, self.k, later))
                code.bind(later, terms.base + smaller(k * group + n, terms.depth - 1), "k")
            mask = code.let("exists", packing.mask(terms.depth - k * group)) if group > 1 else None
            with self._across(part, values) as j:
                packed = [self._term(part, value) for value in values]
                word = packed[0] if mask is None else packing.joined(packed) & mask
                code.add(Assign(target[k * pitch + j], word))
