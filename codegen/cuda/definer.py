"""Defining intrinsics for Numba CUDA, and those that are plain LLVM IR.

Numba's own forms of these would widen to 64 bits, branch, or mishandle NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from llvmlite import ir

from symfx.util.dtypes import SIGNED, UNSIGNED

Emit = Callable[..., Any]
"""Takes an IR builder and the values of an intrinsic's arguments, and emits its body."""

LIKE_FIRST, LIKE_SECOND = 0, 1
"""Say that an intrinsic's result has the type of its first, or its second, argument."""

_WORDS = {
    "int32": ir.IntType(32),
    "int64": ir.IntType(64),
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
}


class IntrinsicDefiner:
    """Defines intrinsics for one target, from its `intrinsic` decorator and its module of types."""

    def __init__(self, intrinsic: Any, types: Any) -> None:
        self.intrinsic = intrinsic
        self.types = types

    def __call__(self, emit: Emit, result: Any = None) -> Any:
        """Define an intrinsic that takes any arguments.

        `result` is a Numba type, `LIKE_FIRST` or `LIKE_SECOND`, a function of the arguments' types,
        or None if there is no result.
        """
        types = self.types

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            # Numba passes all the arguments as one tuple.
            (packed,) = arguments
            (packed_type,) = signature.args
            values = [builder.extract_value(packed, i) for i in range(len(packed_type))]
            value = emit(builder, *values)
            return context.get_dummy_value() if result is None else value

        def resolve(typing: Any, *args: Any) -> Any:
            args = tuple(map(types.unliteral, args))
            if isinstance(result, int):
                returned = args[result]
            elif isinstance(result, FunctionType):
                returned = result(*args)
            else:
                returned = result or types.none
            return returned(types.StarArgTuple.from_types(args)), lower

        return self.intrinsic(resolve)

    def common(self) -> dict[str, Any]:
        """Define the names that mean the same on every target."""
        types = self.types
        names = {name: getattr(types, name) for name in (*SIGNED, *UNSIGNED, "float32", "float64")}
        for dtype, word in _WORDS.items():
            names[f"as_{dtype}"] = self(partial(_bitcast, word), names[dtype])
        return names | {
            "power_of_two_float32": self(partial(_power_of_two, "float32", 32, 23), types.float32),
            "power_of_two_float64": self(partial(_power_of_two, "float64", 64, 52), types.float64),
            "inf": math.inf,
            "nan": math.nan,
            "select": self(lambda b, condition, yes, no: b.select(condition, yes, no), LIKE_SECOND),
            # These divide only indices, which are not negative.
            "quotient": self(lambda b, x, y: b.udiv(x, y), LIKE_FIRST),
            "remainder": self(lambda b, x, y: b.urem(x, y), LIKE_FIRST),
            "count": self(lambda b, total, x: b.add(total, b.zext(x, total.type)), LIKE_FIRST),
            "larger": self(lambda b, x, y: b.select(b.icmp_signed(">", x, y), x, y), LIKE_FIRST),
            "smaller": self(lambda b, x, y: b.select(b.icmp_signed("<", x, y), x, y), LIKE_FIRST),
        }


def _bitcast(word: ir.Type, builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return builder.bitcast(x, word)


def _power_of_two(
    dtype: str, bits: int, fraction_bits: int, builder: ir.IRBuilder, exponent: ir.Value
) -> ir.Value:
    """Build a normal float from its exponent alone."""
    word = ir.IntType(bits)
    exponent_bits = bits - fraction_bits - 1
    resize = builder.sext if exponent.type.width < bits else builder.trunc
    biased = builder.add(resize(exponent, word), word(2 ** (exponent_bits - 1) - 1))
    return builder.bitcast(builder.shl(biased, word(fraction_bits)), _WORDS[dtype])


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call an external function, declaring it first if need be."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, args)


def is_single(value: ir.Value) -> bool:
    """Whether a value is a float32."""
    return isinstance(value.type, ir.FloatType)


def c_name(function: str, argument: ir.Value) -> str:
    """C's name for a math function of such an argument: `exp` of a float32 is `expf`."""
    return f"{function}f" if is_single(argument) else function


def float_suffix(value: ir.Value) -> str:
    """How both LLVM and PTX spell the type of a float."""
    return "f32" if is_single(value) else "f64"
