"""Everything that a generated CPU kernel can name."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from symfx.scalar import LIBM

from ..intrinsics import Definer, call, is_single
from .host import Tile

define = Definer(intrinsic, types)


def _llvm(name: str, builder: Any, *args: Any) -> Any:
    return call(
        builder, f"llvm.{name}.{'f32' if is_single(args[0]) else 'f64'}", args[0].type, *args
    )


def _libm(name: str, builder: Any, *args: Any) -> Any:
    return call(builder, name + "f" * is_single(args[0]), args[0].type, *args)


def _begin(builder: Any) -> None:
    """Tell LLVM that no buffer that is written overlaps another, and to use the widest vectors."""
    for argument in builder.function.args:
        if isinstance(argument.type, ir.PointerType):
            argument.add_attribute("noalias")
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # its own add() refuses


def _multiply(tile: Tile, builder: Any, *args: Any) -> None:
    """sums[i, j] (+)= the sum over k of left[i, k] * right[k, j], in whole tiles.

    The code is generic vector IR, so any tile is correct on any CPU. `right` and `sums` have rows
    of `pitch` elements. A column of tiles reuses one strip of `right` from the first-level cache.
    """
    left, row_step, k_step, right, sums, start, pitch, rows, columns, depth, fresh = args
    vector, index = ir.VectorType(left.type.pointee, tile.lanes), depth.type
    everywhere = ir.VectorType(ir.IntType(32), tile.lanes)(None)

    def at(base: Any, *steps: tuple[Any, Any]) -> Any:
        for count, stride in steps:
            base = builder.gep(base, [builder.mul(count, stride)], inbounds=True)
        return base

    def lanes(base: Any, v: int) -> Any:
        return builder.bitcast(builder.gep(base, [index(v * tile.lanes)]), vector.as_pointer())

    def loop(stop: Any, step: int) -> Any:
        return cgutils.for_range_slice(builder, index(0), stop, index(step))

    grid = list(itertools.product(range(tile.rows), range(tile.vectors)))
    cells = {cell: cgutils.alloca_once(builder, vector) for cell in grid}
    with loop(columns, tile.columns) as (j, _), loop(rows, tile.rows) as (i, _):
        for cell in cells.values():
            builder.store(vector(None), cell)
        with loop(depth, 1) as (k, _):
            line = at(right, (k, pitch), (j, index(1)))
            b = [builder.load(lanes(line, v), align=1) for v in range(tile.vectors)]
            for r in range(tile.rows):
                a = builder.load(at(left, (i, row_step), (k, k_step), (index(r), row_step)))
                a = builder.insert_element(vector(None), a, ir.IntType(32)(0))
                a = builder.shuffle_vector(a, a, everywhere)
                for v in range(tile.vectors):  # "contract" allows a fused multiply-add, no more
                    term = builder.fmul(a, b[v], flags=["contract"])
                    total = builder.fadd(builder.load(cells[r, v]), term, flags=["contract"])
                    builder.store(total, cells[r, v])
        corner = at(sums, (builder.add(start, i), pitch), (j, index(1)))
        targets = {(r, v): lanes(at(corner, (index(r), pitch)), v) for r, v in grid}
        with builder.if_then(builder.not_(fresh)):
            for cell in grid:
                earlier = builder.load(targets[cell], align=1)
                builder.store(builder.fadd(earlier, builder.load(cells[cell])), cells[cell])
        for cell in grid:
            builder.store(builder.load(cells[cell]), targets[cell], align=1)


def _atomic(operation: str, builder: Any, pointer: Any, value: Any) -> None:
    builder.atomic_rmw(operation, pointer, builder.zext(value, pointer.type.pointee), "monotonic")


_EXACT = ("fabs", "sqrt", "copysign", "floor", "ceil", "trunc", "rint")
_NAMES = {
    **define.common(),
    **{name: define(partial(_llvm, name), 0) for name in _EXACT},
    **{name: define(partial(_libm, name), 0) for name in LIBM},
    "begin": define(_begin),
    "add_in_any_order": define(lambda b, x, y: b.fadd(x, y, flags=["reassoc"]), 0),
    "atomic_add": define(partial(_atomic, "add")),
    "atomic_max": define(partial(_atomic, "max")),
    "multiplier": lambda *tile: define(partial(_multiply, Tile(*tile))),
}
globals().update(_NAMES)
__all__ = list(_NAMES)
