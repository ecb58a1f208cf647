"""The inner loops of a product, as routines that all kernels share. Any tile is correct on any CPU.

A tile reads word `k` of row `i` of the left operand at `left[starts[i] + shift + k * k_step]`. The
`shift` is that of the *run* in which step `k` lies. So the operand may be packed in either order,
or lie where it is, as the patches of a convolution do.

A list of runs holds their number, and then `(first, stop, shift)` for each.
"""

from __future__ import annotations

import functools
import operator

from ..emitter import ZERO, CodeWriter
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
    VectorFor,
    as_expr,
    call,
    parts_of,
    smaller,
)
from .host import register_lanes
from .tiles import Packing, RegisterTile

CHUNK = 8
"""How many steps are skipped together."""
RUN = 3
"""The entries of one run in a list."""


def _routine(name: str, code: CodeWriter) -> Routine:
    return Routine(name, code.parameters, code.scopes[0].body)


@functools.cache
def multiply(packing: Packing, tile: RegisterTile, dtype: str, is_careful: bool) -> Routine:
    """Add the sum over k of `left[i, k] * right[k, j]` to `sums[i, j]`, in whole tiles.

    If `fresh` is not 0, it overwrites the sums instead. `right` and `sums` have rows of `pitch`.
    Each tile of rows has a list of runs, `room` entries after that of the one before.
    """
    step = packing.careful if is_careful and packing.careful else packing.step
    code = CodeWriter()
    left, right = (code.argument(name, dtype=packing.word) for name in ("left", "right"))
    starts, runs = (code.argument(name, dtype="int64") for name in ("starts", "runs"))
    sums = code.argument("sums", dtype=dtype)
    numbers = "k_step room pitch rows columns steps fresh".split()
    k_step, room, pitch, rows, columns, steps, fresh = map(code.argument, numbers)

    def initial_sums(js: list[Name]) -> list[Expr]:
        """Zeros, less what the offset of the left operand's terms will add."""
        zero = Literal(0, packing.total)
        if not packing.offset:
            return [zero for _ in js]
        offsets = Literal(int.from_bytes([packing.offset] * 4, signed=True), packing.word)
        excesses = [code.declare(code.fresh("excess"), zero) for _ in js]
        with code.loop("k", steps) as k:
            for excess, j in zip(excesses, js, strict=True):
                code.add(Assign(excess, step(excess, offsets, right[k * pitch + j])))
        return [code.let(code.fresh("initial"), zero - excess) for excess in excesses]

    def add_runs(own: Name, lines: list[Name], totals: list[list[Name]], js: list[Name]) -> None:
        with code.loop("run", own[0]) as number:
            run = code.let("entry", own.shifted(number * RUN + 1))
            shift = code.let("shift", run[2])
            with code.loop("k", run[1], run[0]) as k:
                bs = [code.let(code.fresh("b"), right[k * pitch + j]) for j in js]
                # If LLVM could follow this index, it would advance a pointer for each row.
                at = code.let("at", call("opaque", k * k_step + shift))
                for line, row in zip(lines, totals, strict=True):
                    a = code.let(code.fresh("a"), line[at])
                    for total, b in zip(row, bs, strict=True):
                        code.add(Assign(total, step(total, a, b)))

    def write(i: Name, totals: list[list[Name]], js: list[Name]) -> None:
        pairs = [
            (sums[(i + r) * pitch + j], total.to(dtype))
            for r, row in enumerate(totals)
            for total, j in zip(row, js, strict=True)
        ]
        code.add(If(fresh.ne(0), [Assign(place, total) for place, total in pairs]))
        code.add(If(fresh.eq(0), [Assign(place, place + total) for place, total in pairs]))

    # A column of tiles reuses one strip of `right` from the first-level cache.
    lane = Name("lane", "int64")
    with (
        code.loop("strip", parts_of(columns, tile.columns)) as strip,
        code.nested(VectorFor(lane, ZERO, as_expr(tile.lanes), tile.lanes, has_rest=False)),
    ):
        first = strip * tile.columns + lane
        js = [code.let(f"j{v}", first + v * tile.lanes) for v in range(tile.vectors)]
        initial = initial_sums(js)
        with code.loop("tile", parts_of(rows, tile.rows)) as number:
            i = code.let("i", number * tile.rows)
            lines = [code.let(f"line{r}", left.shifted(starts[i + r])) for r in range(tile.rows)]
            totals = [[code.declare(code.fresh("total"), x) for x in initial] for _ in lines]
            add_runs(code.let("own", runs.shifted(number * room)), lines, totals, js)
            write(i, totals, js)
    name = f"multiply_{packing.name}_into_{dtype}_{tile.rows}x{tile.columns}"
    return _routine(f"{name}_carefully" if is_careful else name, code)


@functools.cache
def find_runs(word: str, rows_in_tile: int, by_rows: bool) -> Routine:
    """For each tile of rows, list the steps in which a packed `left` is not all zero, as padding is."""
    code = CodeWriter()
    left = code.argument("left", dtype=word)
    runs = code.argument("runs", dtype="int64")
    room, pitch, rows, steps = map(code.argument, ("room", "pitch", "rows", "steps"))
    # A whole vector of rows is quicker to test. Those beyond the tile can only lengthen a run.
    lanes, lines = (CHUNK, rows_in_tile) if by_rows else (padded(rows_in_tile, 8), CHUNK)

    with code.loop("tile", parts_of(rows, rows_in_tile)) as tile:
        own = code.let("own", runs.shifted(tile * room))
        count = code.declare("count", ZERO)
        last_stop = code.declare("last_stop", Literal(-1, "int64"))
        with code.loop("chunk", parts_of(steps, CHUNK)) as chunk:
            i, k = code.let("i", tile * rows_in_tile), code.let("k", chunk * CHUNK)
            corner = code.let("corner", left.shifted(i * pitch + k if by_rows else k * pitch + i))
            found = code.declare("found", Literal(False, "bool"))
            lane = Name("lane", "int64")
            words = [corner[pitch * line + lane] for line in range(lines)]
            test = Accumulate(found, "sum", functools.reduce(operator.or_, words).ne(0))
            code.add(VectorFor(lane, ZERO, Literal(lanes, "int64"), lanes, False, body=[test]))
            with code.nested(If(found)):
                # A chunk starts a new run, unless it continues the last one.
                with code.nested(If(last_stop.ne(k))):
                    code.add(Assign(own[count * RUN + 1], k), Assign(own[count * RUN + 3], ZERO))
                    code.add(Assign(count, count + 1))
                code.add(Assign(last_stop, smaller(k + CHUNK, steps)))
                code.add(Assign(own[count * RUN - 1], last_stop))
        code.add(Assign(own[0], count))
    order = "by_rows" if by_rows else "by_steps"
    return _routine(f"find_runs_{word}_{rows_in_tile}_{order}", code)


@functools.cache
def transpose(word: str) -> Routine:
    """Set `target[k, j] = source[j, k]` for as many j as fill a register, in whole squares."""
    code = CodeWriter()
    source, target = (code.argument(name, dtype=word) for name in ("source", "target"))
    source_pitch, pitch, steps = map(code.argument, ("source_pitch", "pitch", "steps"))
    side = register_lanes(word)
    with code.loop("square", parts_of(steps, side)) as square:
        k = code.let("k", square * side)
        arguments = [source.shifted(k), source_pitch, target.shifted(k * pitch), pitch]
        code.add(Invoke("transpose_square", arguments))
    return _routine(f"transpose_{word}", code)
