"""Everything that a generated CPU kernel can name."""

from __future__ import annotations

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from symfx.ir.scalar import LIBM

from ..intrinsics import IntrinsicDefiner, call, is_single
from . import microkernel
from .host import RegisterTile

define = IntrinsicDefiner(intrinsic, types)


def _llvm(name: str, builder: Any, *args: Any) -> Any:
    return call(
        builder, f"llvm.{name}.{'f32' if is_single(args[0]) else 'f64'}", args[0].type, *args
    )


def _libm(name: str, builder: Any, *args: Any) -> Any:
    result = call(builder, name + "f" * is_single(args[0]), args[0].type, *args)
    set.add(result.attributes, "nobuiltin")  # or pow(2, x) would become exp2(x), with other bits
    return result


def _begin(builder: Any) -> None:
    """Tell LLVM that no buffer that is written overlaps another, and to use the widest vectors."""
    for argument in builder.function.args:
        if isinstance(argument.type, ir.PointerType):
            argument.add_attribute("noalias")
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # its own add() refuses


def _atomic(operation: str, builder: Any, pointer: Any, value: Any) -> None:
    builder.atomic_rmw(operation, pointer, builder.zext(value, pointer.type.pointee), "monotonic")


def _inner_loops(by_rows: bool, *shape: int) -> list[Any]:
    tile = RegisterTile(*shape)
    return [
        define(partial(microkernel.multiply, tile)),
        define(partial(microkernel.transpose, tile)),
        define(partial(microkernel.find_runs, tile, by_rows)),
    ]


_EXACT = ("fabs", "sqrt", "copysign", "floor", "ceil", "trunc", "rint")
_NAMES = {
    **define.common(),
    **{name: define(partial(_llvm, name), 0) for name in _EXACT},
    **{name: define(partial(_libm, name), 0) for name in LIBM},
    "begin": define(_begin),
    "add_in_any_order": define(lambda b, x, y: b.fadd(x, y, flags=["reassoc"]), 0),
    "multiply_add": define(microkernel.multiply_add, 0),
    "atomic_add": define(partial(_atomic, "add")),
    "atomic_max": define(partial(_atomic, "max")),
    "pair": define(microkernel.pair, types.int32),
    "as_terms": define(
        lambda b, words: b.bitcast(words, ir.IntType(16).as_pointer()), types.CPointer(types.int16)
    ),
    "inner_loops": _inner_loops,
}
globals().update(_NAMES)
__all__ = list(_NAMES)
