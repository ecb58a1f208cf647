"""Elementwise ops in ONNX, by formulas that hold at infinity and near zero too."""

from __future__ import annotations

import math
from collections.abc import Callable

from symfx import ops
from symfx.export.builder import Builder
from symfx.util.dtypes import FLOATS

OPERATORS = {
    **{name: name.title() for name in "add sub mul neg abs sqrt exp log sin cos tan".split()},
    **{name: name.title() for name in "tanh softplus floor ceil xor sinh cosh erf".split()},
    **{f"arc{name}": f"A{name}" for name in "sin cos tan sinh cosh tanh".split()},
    "true_div": "Div", "inv": "Reciprocal", "round_half_to_even": "Round", "pow": "Pow",
    "maximum": "Max", "minimum": "Min", "isnan": "IsNaN", "isinf": "IsInf", "relu": "Relu",
    "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal",
    "and_": "And", "or_": "Or", "invert": "Not",
}  # fmt: skip
"""The ONNX operator for each elementwise op that has one."""

ROUNDINGS = ("floor", "ceil", "trunc", "round_half_to_even", "round_half_away")


class Formulas:
    """The ops that take several ONNX nodes, each under its name, for operands of one dtype."""

    def __init__(self, b: Builder, dtype: str) -> None:
        self.b = b
        self.dtype = dtype

    def _number(self, value: float) -> str:
        return self.b.constant(value, self.dtype)

    def _equals(self, x: str, value: float) -> str:
        return self.b("Equal", x, self._number(value))

    def sqr(self, x: str) -> str:
        return self.b("Mul", x, x)

    def neq(self, x: str, y: str) -> str:
        return self.b("Not", self.b("Equal", x, y))

    def switch(self, condition: str, x: str, y: str) -> str:
        return self.b("Where", condition, x, y)

    def gate(self, condition: str, x: str) -> str:
        return self.switch(condition, x, self._number(0))

    def clip(self, x: str, low: str, high: str) -> str:
        below_high = self.switch(self.b("Greater", x, high), high, x)
        return self.switch(self.b("Less", x, low), low, below_high)

    def sgn(self, x: str) -> str:
        sign = self.b("Sign", x)
        return self.switch(self.b("IsNaN", x), x, sign) if self.dtype in FLOATS else sign

    def trunc(self, x: str) -> str:
        b = self.b
        return self.switch(b("Less", x, self._number(0)), b("Ceil", x), b("Floor", x))

    def round_half_away(self, x: str) -> str:
        b = self.b
        whole = self.trunc(x)
        rounds_up = b("GreaterOrEqual", b("Abs", b("Sub", x, whole)), self._number(0.5))
        return self.switch(rounds_up, b("Add", whole, b("Sign", x)), whole)

    def sigmoid(self, x: str) -> str:
        """onnxruntime's own Sigmoid is accurate only in absolute terms, so its tail is all error."""
        b = self.b
        return b("Reciprocal", b("Add", self._number(1), b("Exp", b("Neg", x))))

    def log1p(self, x: str) -> str:
        """The quotient makes up for what `1 + x` rounds off (Kahan)."""
        b = self.b
        near = b("Add", x, self._number(1))
        corrected = b("Mul", b("Log", near), b("Div", x, b("Sub", near, self._number(1))))
        return self.switch(b("Or", self._equals(near, 1), self._equals(x, math.inf)), x, corrected)

    def expm1(self, x: str) -> str:
        """Near zero, the quotient makes up for what the exponential rounds off (Kahan)."""
        b = self.b
        power = b("Exp", x)
        plain = b("Sub", power, self._number(1))
        corrected = b("Mul", plain, b("Div", x, b("Log", power)))
        near_zero = self.switch(self._equals(power, 1), x, corrected)
        return self.switch(b("Less", b("Abs", x), self._number(1)), near_zero, plain)

    def erfc(self, x: str) -> str:
        """ONNX has only erf, so the tail of this one is accurate in absolute terms alone."""
        return self.b("Sub", self._number(1), self.b("Erf", x))

    def exp2(self, x: str) -> str:
        return self.b("Pow", self._number(2), x)

    def log2(self, x: str) -> str:
        return self.b("Div", self.b("Log", x), self._number(math.log(2)))

    def log10(self, x: str) -> str:
        return self.b("Div", self.b("Log", x), self._number(math.log(10)))


def computing_dtype(dtype: str) -> str:
    """The dtype in which to compute one for which runtimes have few kernels. Casting back wraps."""
    return dtype if dtype in (*FLOATS, "int32") else "int64"


def elementwise(b: Builder, op: ops.Elemwise, dtype: str, *operands: str) -> str | None:
    """Add the nodes of an op whose operands have been converted to `dtype`; or give None."""
    if op.kind == "bits":
        return b(
            OPERATORS[op.name] if dtype == "bool" else f"Bitwise{OPERATORS[op.name]}", *operands
        )
    if dtype not in FLOATS:
        if op.name in ROUNDINGS:
            return operands[0]
        if op in (ops.isnan, ops.isinf):
            return Formulas(b, dtype).neq(*operands, *operands)
        if op == ops.rectify:
            return b("Max", *operands, b.constant(0, dtype))
        if op == ops.pow:  # Runtimes compute it in floats.
            return None
    formula: Callable[..., str] | None = getattr(Formulas(b, dtype), op.name, None)
    if formula is not None:
        return formula(*operands)
    return b(OPERATORS[op.name], *operands) if op.name in OPERATORS else None
