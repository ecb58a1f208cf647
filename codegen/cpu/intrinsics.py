"""Everything that a generated CPU kernel can name."""

from __future__ import annotations

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from symfx.ir.scalar import LIBM

from ..intrinsics import LIKE_FIRST, IntrinsicDefiner, c_name, call, float_suffix
from . import microkernel
from .host import RegisterTile

define = IntrinsicDefiner(intrinsic, types)


def _llvm(name: str, builder: ir.IRBuilder, x: ir.Value, *others: ir.Value) -> ir.Value:
    """Call one of LLVM's own functions of floats."""
    return call(builder, f"llvm.{name}.{float_suffix(x)}", x.type, x, *others)


def _libm(name: str, builder: ir.IRBuilder, x: ir.Value, *others: ir.Value) -> ir.Value:
    """Call a function of C's math library."""
    result = call(builder, c_name(name, x), x.type, x, *others)
    set.add(result.attributes, "nobuiltin")  # Or pow(2, x) would become exp2(x), with other bits.
    return result


def _begin(builder: ir.IRBuilder) -> None:
    """Tell LLVM that no buffer that is written overlaps another, and to use the widest vectors."""
    for argument in builder.function.args:
        if isinstance(argument.type, ir.PointerType):
            argument.add_attribute("noalias")
    # The attributes' own `add` refuses a name that llvmlite does not know.
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')


def _atomic(operation: str, builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    builder.atomic_rmw(operation, pointer, builder.zext(value, pointer.type.pointee), "monotonic")


def _as_terms(builder: ir.IRBuilder, words: ir.Value) -> ir.Value:
    """View a pointer to words as one to the int16 terms within them."""
    return builder.bitcast(words, ir.IntType(16).as_pointer())


def _inner_loops(by_rows: bool, *fields: int) -> list[Any]:
    """Define `multiply`, `transpose` and `find_runs` for the tile that has these fields."""
    tile = RegisterTile(*fields)
    return [
        define(partial(microkernel.multiply, tile)),
        define(partial(microkernel.transpose, tile)),
        define(partial(microkernel.find_runs, tile, by_rows)),
    ]


_IN_LLVM = ("fabs", "sqrt", "copysign", "floor", "ceil", "trunc", "rint")
_NAMES = {
    **define.common(),
    **{name: define(partial(_llvm, name), LIKE_FIRST) for name in _IN_LLVM},
    **{name: define(partial(_libm, name), LIKE_FIRST) for name in LIBM},
    "begin": define(_begin),
    "add_in_any_order": define(lambda b, x, y: b.fadd(x, y, flags=["reassoc"]), LIKE_FIRST),
    "multiply_add": define(microkernel.multiply_add, LIKE_FIRST),
    "atomic_add": define(partial(_atomic, "add")),
    "atomic_max": define(partial(_atomic, "max")),
    "pair": define(microkernel.pair, types.int32),
    "as_terms": define(_as_terms, types.CPointer(types.int16)),
    "inner_loops": _inner_loops,
}
globals().update(_NAMES)
__all__ = list(_NAMES)
