"""Functions that generated code calls on both targets, written in LLVM IR.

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
"""Takes an IR builder and the arguments' values."""


class IntrinsicDefiner:
    """Defines intrinsics for one target, from its `intrinsic` decorator and module of types."""

    def __init__(self, intrinsic: Any, types: Any) -> None:
        self.intrinsic, self.types = intrinsic, types

    def __call__(self, emit: Emit, result: Any = None) -> Any:
        """`result` is a Numba type, the position of an argument that has that type, a function
        of the arguments' types, or None."""
        types = self.types

        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            count = len(signature.args[0])
            value = emit(builder, *(builder.extract_value(arguments[0], i) for i in range(count)))
            return context.get_dummy_value() if result is None else value

        def resolve(typing: Any, *args: Any) -> Any:
            args = tuple(map(types.unliteral, args))
            returned = args[result] if isinstance(result, int) else result or types.none
            returned = returned(*args) if isinstance(returned, FunctionType) else returned
            return returned(types.StarArgTuple.from_types(args)), lower

        return self.intrinsic(resolve)

    def common(self) -> dict[str, Any]:
        types = self.types
        names = {name: getattr(types, name) for name in (*SIGNED, *UNSIGNED, "float32", "float64")}
        words = {
            "int32": ir.IntType(32),
            "int64": ir.IntType(64),
            "float32": ir.FloatType(),
            "float64": ir.DoubleType(),
        }
        for name, word in words.items():
            names[f"as_{name}"] = self(lambda b, x, word=word: b.bitcast(x, word), names[name])
        return names | {
            "power_of_two_float32": self(
                partial(_power_of_two, words["float32"], 32, 23), types.float32
            ),
            "power_of_two_float64": self(
                partial(_power_of_two, words["float64"], 64, 52), types.float64
            ),
            "inf": math.inf,
            "nan": math.nan,
            "select": self(lambda b, condition, yes, no: b.select(condition, yes, no), 1),
            "quotient": self(lambda b, x, y: b.udiv(x, y), 0),  # of indices, which are not negative
            "remainder": self(lambda b, x, y: b.urem(x, y), 0),
            "count": self(lambda b, total, x: b.add(total, b.zext(x, total.type)), 0),
            "larger": self(lambda b, x, y: b.select(b.icmp_signed(">", x, y), x, y), 0),
            "smaller": self(lambda b, x, y: b.select(b.icmp_signed("<", x, y), x, y), 0),
        }


def _power_of_two(kind: Any, bits: int, fraction_bits: int, builder: Any, exponent: Any) -> Any:
    word = ir.IntType(bits)
    resize = builder.sext if exponent.type.width < bits else builder.trunc
    biased = builder.add(resize(exponent, word), word(2 ** (bits - fraction_bits - 2) - 1))
    return builder.bitcast(builder.shl(biased, word(fraction_bits)), kind)


def call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Call an external function, declaring it first if need be."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = builder.module.globals.get(name) or ir.Function(builder.module, kind, name)
    return builder.call(function, args)


def is_single(value: Any) -> bool:
    return isinstance(value.type, ir.FloatType)
