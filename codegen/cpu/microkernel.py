"""The inner loops of a product, as generic LLVM vector code, so any tile is correct on any CPU.

Operands are packed as *words*: one float, or `tile.group` adjacent int16 terms. A *step* is one
word along the reduction. Strides count words.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .host import RegisterTile

I16, I32, I64 = map(ir.IntType, (16, 32, 64))
CHUNK = 8
"""How many steps are skipped together."""


def _at(builder: ir.IRBuilder, base: ir.Value, *moves: tuple[Any, Any]) -> ir.Value:
    """Advance a pointer by pairs of (count, stride), each an int or a value."""
    for move in moves:
        offset = builder.mul(*(I64(x) if isinstance(x, int) else x for x in move))
        base = builder.gep(base, [offset], inbounds=True)
    return base


def _vector(builder: ir.IRBuilder, pointer: ir.Value, lanes: int) -> ir.Value:
    """View a pointer to words as one to a vector of them."""
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer())


def _shuffle(
    builder: ir.IRBuilder, lanes: Iterable[int], first: ir.Value, second: ir.Value | None = None
) -> ir.Value:
    """Make a vector from lanes of one vector, or of two whose lanes are numbered in a row."""
    chosen = list(lanes)
    return builder.shuffle_vector(first, second or first, ir.VectorType(I32, len(chosen))(chosen))


def _loop(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: int = 1) -> Any:
    """Open a loop, as a context that gives its index and the number of the iteration."""
    return cgutils.for_range_slice(builder, start, stop, I64(step))


def multiply_add(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Compute `total + a * b` of floats. "contract" allows a fused multiply-add, and no more."""
    return builder.fadd(total, builder.fmul(a, b, flags=["contract"]), flags=["contract"])


def _add_product(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Add the products of the terms in two vectors of words to a vector of sums."""
    if not isinstance(a.type.element, ir.IntType):
        return multiply_add(builder, total, a, b)
    group = a.type.element.width // 16
    count = a.type.count * group
    a, b = (builder.bitcast(x, ir.VectorType(I16, count)) for x in (a, b))
    terms = builder.mul(*(builder.sext(x, ir.VectorType(I32, count)) for x in (a, b)))
    # LLVM knows even lanes plus odd lanes as vpmaddwd, and with the total as vpdpwssd.
    parts = [_shuffle(builder, range(start, count, group), terms) for start in range(group)]
    return builder.add(total, functools.reduce(builder.add, parts))


def find_runs(tile: RegisterTile, by_rows: bool, builder: ir.IRBuilder, *args: ir.Value) -> None:
    """For each tile of rows, list the steps in which `left` is not all zero, as padding is.

    A list starts every `room` entries of `runs`, with its length. Pairs (start, stop) follow.
    """
    left, pitch, rows, steps, runs, room = args
    lanes, lines = (CHUNK, tile.rows) if by_rows else (tile.rows, CHUNK)
    row_step, k_step = (pitch, 1) if by_rows else (1, pitch)
    length = cgutils.alloca_once(builder, I64)
    last_stop = cgutils.alloca_once(builder, I64)
    with _loop(builder, I64(0), rows, tile.rows) as (i, number):
        own = _at(builder, runs, (number, room))
        builder.store(I64(0), length)
        builder.store(I64(-1), last_stop)
        with _loop(builder, I64(0), steps, CHUNK) as (k, _):
            corner = _at(builder, left, (i, row_step), (k, k_step))
            with builder.if_then(_any_nonzero(builder, corner, pitch, lines, lanes)):
                # A chunk starts a new run, unless it continues the last one.
                with builder.if_then(builder.icmp_signed("!=", builder.load(last_stop), k)):
                    builder.store(builder.add(builder.load(length), I64(2)), length)
                    builder.store(k, _at(builder, own, (builder.load(length), 1), (-1, 1)))
                stop = builder.add(k, I64(CHUNK))
                stop = builder.select(builder.icmp_signed("<", stop, steps), stop, steps)
                builder.store(stop, _at(builder, own, (builder.load(length), 1)))
                builder.store(stop, last_stop)
        builder.store(builder.load(length), own)


def _any_nonzero(
    builder: ir.IRBuilder, corner: ir.Value, pitch: ir.Value, lines: int, lanes: int
) -> ir.Value:
    """Test whether a block of `lines` by `lanes` integer words holds anything but zeros."""
    pointers = (_vector(builder, _at(builder, corner, (n, pitch)), lanes) for n in range(lines))
    bits = functools.reduce(builder.or_, (builder.load(pointer, align=1) for pointer in pointers))
    set_lanes = builder.icmp_unsigned("!=", bits, bits.type(None))
    mask = builder.bitcast(set_lanes, ir.IntType(lanes))
    return builder.icmp_unsigned("!=", mask, mask.type(0))


def multiply(tile: RegisterTile, builder: ir.IRBuilder, *args: ir.Value) -> None:
    """Add the sum over k of `left[i, k] * right[k, j]` to `sums[start + i, j]`, in whole tiles.

    With `fresh`, it overwrites the sums instead. `right` and `sums` have rows of `pitch`. A column
    of tiles reuses one strip of `right` from the first-level cache. Two more arguments, if given,
    are `runs` and `room` of `find_runs`.
    """
    left, row_step, k_step, right, sums, start, pitch, rows, columns, steps, fresh, *sparse = args
    is_float = not isinstance(left.type.pointee, ir.IntType)
    vector = ir.VectorType(left.type.pointee if is_float else I32, tile.lanes)
    places = list(itertools.product(range(tile.rows), range(tile.vectors)))
    cells = {place: cgutils.alloca_once(builder, vector) for place in places}  # future registers

    def vector_at(base: ir.Value, v: int) -> ir.Value:
        return _vector(builder, _at(builder, base, (v, tile.lanes)), tile.lanes)

    def accumulate(i: ir.Value, j: ir.Value, first: ir.Value, stop: ir.Value) -> None:
        """Add the steps from `first` to `stop` to the cells of the tile at (i, j)."""
        with _loop(builder, first, stop) as (k, _):
            line = _at(builder, right, (k, pitch), (j, 1))
            b = [builder.load(vector_at(line, v), align=1) for v in range(tile.vectors)]
            for r in range(tile.rows):
                word = builder.load(_at(builder, left, (i, row_step), (k, k_step), (r, row_step)))
                in_first_lane = builder.insert_element(b[0].type(None), word, I32(0))
                a = _shuffle(builder, [0] * tile.lanes, in_first_lane)
                for v in range(tile.vectors):
                    total = _add_product(builder, builder.load(cells[r, v]), a, b[v])
                    builder.store(total, cells[r, v])

    def accumulate_runs(i: ir.Value, j: ir.Value, number: ir.Value) -> None:
        """Add only the steps that `find_runs` has listed for the tile of rows with this number."""
        runs, room = sparse
        own = _at(builder, runs, (number, room))
        with _loop(builder, I64(0), builder.load(own), 2) as (run, _):
            first = builder.load(_at(builder, own, (run, 1), (1, 1)))
            stop = builder.load(_at(builder, own, (run, 1), (2, 1)))
            accumulate(i, j, first, stop)

    def write_cells(i: ir.Value, j: ir.Value) -> None:
        corner = _at(builder, sums, (builder.add(start, i), pitch), (j, 1))
        targets = {(r, v): vector_at(_at(builder, corner, (r, pitch)), v) for r, v in places}
        with builder.if_else(fresh) as (if_fresh, otherwise):
            for branch, adds in ((if_fresh, False), (otherwise, True)):
                with branch:
                    for place in places:
                        _write(builder, builder.load(cells[place]), targets[place], adds)

    with _loop(builder, I64(0), columns, tile.columns) as (j, _):
        with _loop(builder, I64(0), rows, tile.rows) as (i, number):
            for cell in cells.values():
                builder.store(vector(None), cell)
            if sparse:
                accumulate_runs(i, j, number)
            else:
                accumulate(i, j, I64(0), steps)
            write_cells(i, j)


def _write(builder: ir.IRBuilder, value: ir.Value, target: ir.Value, adds: bool) -> None:
    """Store a vector of sums, or add it to what is there. Integers are widened if need be."""
    add = builder.add if isinstance(value.type.element, ir.IntType) else builder.fadd
    if value.type != target.type.pointee:
        value = builder.sext(value, target.type.pointee)
    if adds:
        value = add(builder.load(target, align=1), value)
    builder.store(value, target, align=1)


def transpose(tile: RegisterTile, builder: ir.IRBuilder, *args: ir.Value) -> None:
    """Set `target[k, first + j] = source[j, k]` for `tile.lanes` values of j, in whole squares."""
    source, source_pitch, target, first, pitch, steps = args
    n = tile.lanes
    half = n // 2
    # These lanes interleave the lower halves of two vectors, and their upper halves.
    zips = [[start + i // 2 + n * (i % 2) for i in range(n)] for start in (0, half)]
    with _loop(builder, I64(0), steps, n) as (k, _):
        pointers = (_at(builder, source, (j, source_pitch), (k, 1)) for j in range(n))
        lines = [builder.load(_vector(builder, pointer, n), align=1) for pointer in pointers]
        for _ in range(half.bit_length()):  # log2(n) perfect shuffles transpose the square.
            pairs = zip(lines[:half], lines[half:], strict=True)
            lines = [_shuffle(builder, lanes, a, b) for a, b in pairs for lanes in zips]
        for i, line in enumerate(lines):
            pointer = _at(builder, target, (k, pitch), (i, pitch), (first, 1))
            builder.store(line, _vector(builder, pointer, n), align=1)


def pair(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    """Pack two int16 terms into one word."""
    return builder.or_(builder.zext(low, I32), builder.shl(builder.zext(high, I32), I32(16)))
