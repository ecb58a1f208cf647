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
CHUNK = 8  # steps that are skipped together


def _at(builder: Any, base: Any, *moves: tuple[Any, Any]) -> Any:
    for pair in moves:
        offset = builder.mul(*(I64(x) if isinstance(x, int) else x for x in pair))
        base = builder.gep(base, [offset], inbounds=True)
    return base


def _vector(builder: Any, pointer: Any, lanes: int) -> Any:
    return builder.bitcast(pointer, ir.VectorType(pointer.type.pointee, lanes).as_pointer())


def _pick(builder: Any, lanes: Iterable[int], first: Any, second: Any = None) -> Any:
    chosen = list(lanes)
    return builder.shuffle_vector(first, second or first, ir.VectorType(I32, len(chosen))(chosen))


def _loop(builder: Any, start: Any, stop: Any, step: int = 1) -> Any:
    return cgutils.for_range_slice(builder, start, stop, I64(step))


def multiply_add(builder: Any, total: Any, a: Any, b: Any) -> Any:
    """Of floats. "contract" allows a fused multiply-add, and no more."""
    return builder.fadd(total, builder.fmul(a, b, flags=["contract"]), flags=["contract"])


def _add_product(builder: Any, total: Any, a: Any, b: Any) -> Any:
    if not isinstance(a.type.element, ir.IntType):
        return multiply_add(builder, total, a, b)
    group = a.type.element.width // 16
    count = a.type.count * group
    a, b = (builder.bitcast(x, ir.VectorType(I16, count)) for x in (a, b))
    terms = builder.mul(*(builder.sext(x, ir.VectorType(I32, count)) for x in (a, b)))
    # LLVM knows even lanes plus odd lanes as vpmaddwd, and with the total as vpdpwssd.
    parts = [_pick(builder, range(start, count, group), terms) for start in range(group)]
    return builder.add(total, functools.reduce(builder.add, parts))


def find_runs(tile: RegisterTile, by_rows: bool, builder: Any, *args: Any) -> None:
    """For each tile of rows, list the steps in which `left` is not all zero, as padding is.

    A list starts every `room` entries of `runs`, with its length. Pairs (start, stop) follow.
    """
    left, pitch, rows, steps, runs, room = args
    lanes, lines = (CHUNK, tile.rows) if by_rows else (tile.rows, CHUNK)
    row_step, k_step = (pitch, 1) if by_rows else (1, pitch)
    count, last = (cgutils.alloca_once(builder, I64) for _ in range(2))
    with _loop(builder, I64(0), rows, tile.rows) as (i, number):
        own = _at(builder, runs, (number, room))
        builder.store(I64(0), count)
        builder.store(I64(-1), last)
        with _loop(builder, I64(0), steps, CHUNK) as (k, _):
            corner = _at(builder, left, (i, row_step), (k, k_step))
            pointers = (
                _vector(builder, _at(builder, corner, (n, pitch)), lanes) for n in range(lines)
            )
            bits = functools.reduce(builder.or_, (builder.load(p, align=1) for p in pointers))
            set_lanes = builder.icmp_unsigned("!=", bits, bits.type(None))
            mask = builder.bitcast(set_lanes, ir.IntType(lanes))
            with builder.if_then(builder.icmp_unsigned("!=", mask, mask.type(0))):
                with builder.if_then(builder.icmp_signed("!=", builder.load(last), k)):
                    builder.store(builder.add(builder.load(count), I64(2)), count)
                    builder.store(k, _at(builder, own, (builder.load(count), 1), (-1, 1)))
                stop = builder.add(k, I64(CHUNK))
                stop = builder.select(builder.icmp_signed("<", stop, steps), stop, steps)
                builder.store(stop, _at(builder, own, (builder.load(count), 1)))
                builder.store(stop, last)
        builder.store(builder.load(count), own)


def multiply(tile: RegisterTile, builder: Any, *args: Any) -> None:
    """sums[start + i, j] (+)= the sum over k of left[i, k] * right[k, j], in whole tiles.

    `right` and `sums` have rows of `pitch`. A column of tiles reuses one strip of `right` from the
    first-level cache. Two more arguments, if given, are `runs` and `room` of `find_runs`.
    """
    left, row_step, k_step, right, sums, start, pitch, rows, columns, steps, fresh, *skip = args
    is_float = not isinstance(left.type.pointee, ir.IntType)
    vector = ir.VectorType(left.type.pointee if is_float else I32, tile.lanes)
    places = list(itertools.product(range(tile.rows), range(tile.vectors)))
    cells = {cell: cgutils.alloca_once(builder, vector) for cell in places}

    def lanes(base: Any, v: int) -> Any:
        return _vector(builder, _at(builder, base, (v, tile.lanes)), tile.lanes)

    def accumulate(i: Any, j: Any, first: Any, stop: Any) -> None:
        with _loop(builder, first, stop) as (k, _):
            line = _at(builder, right, (k, pitch), (j, 1))
            b = [builder.load(lanes(line, v), align=1) for v in range(tile.vectors)]
            for r in range(tile.rows):
                word = builder.load(_at(builder, left, (i, row_step), (k, k_step), (r, row_step)))
                a = _pick(
                    builder, [0] * tile.lanes, builder.insert_element(b[0].type(None), word, I32(0))
                )
                for v in range(tile.vectors):
                    builder.store(
                        _add_product(builder, builder.load(cells[r, v]), a, b[v]), cells[r, v]
                    )

    with _loop(builder, I64(0), columns, tile.columns) as (j, _):
        with _loop(builder, I64(0), rows, tile.rows) as (i, number):
            for cell in cells.values():
                builder.store(vector(None), cell)
            if skip:
                own = _at(builder, skip[0], (number, skip[1]))
                with _loop(builder, I64(0), builder.load(own), 2) as (run, _):
                    accumulate(
                        i, j, *(builder.load(_at(builder, own, (run, 1), (n, 1))) for n in (1, 2))
                    )
            else:
                accumulate(i, j, I64(0), steps)
            corner = _at(builder, sums, (builder.add(start, i), pitch), (j, 1))
            targets = [lanes(_at(builder, corner, (r, pitch)), v) for r, v in places]
            with builder.if_else(fresh) as branches:
                for adds, branch in enumerate(branches):
                    with branch:
                        for target, cell in zip(targets, cells.values(), strict=True):
                            _write(builder, builder.load(cell), target, bool(adds))


def _write(builder: Any, value: Any, target: Any, adds: bool) -> None:
    is_integer = isinstance(value.type.element, ir.IntType)
    if value.type != target.type.pointee:
        value = builder.sext(value, target.type.pointee)
    if adds:
        value = (builder.add if is_integer else builder.fadd)(builder.load(target, align=1), value)
    builder.store(value, target, align=1)


def transpose(tile: RegisterTile, builder: Any, *args: Any) -> None:
    """target[k, first + j] = source[j, k] for `tile.lanes` values of j, in whole squares."""
    source, source_pitch, target, first, pitch, steps = args
    n, half = tile.lanes, tile.lanes // 2
    zips = [[start + i // 2 + n * (i % 2) for i in range(n)] for start in (0, half)]
    with _loop(builder, I64(0), steps, n) as (k, _):
        pointers = (_at(builder, source, (j, source_pitch), (k, 1)) for j in range(n))
        lines = [builder.load(_vector(builder, pointer, n), align=1) for pointer in pointers]
        for _ in range(half.bit_length()):
            lines = [
                _pick(builder, z, lines[j], lines[j + half]) for j in range(half) for z in zips
            ]
        for i, line in enumerate(lines):
            pointer = _at(builder, target, (k, pitch), (i, pitch), (first, 1))
            builder.store(line, _vector(builder, pointer, n), align=1)


def pair(builder: Any, low: Any, high: Any) -> Any:
    return builder.or_(builder.zext(low, I32), builder.shl(builder.zext(high, I32), I32(16)))
