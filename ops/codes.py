"""Fixed-point values as integer codes. Only the compiler makes these ops, after differentiating."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from symfx.graph import Apply, Variable
from symfx.ir.elementary import times_power_of_two
from symfx.ir.index import Position, Reader, Summing, product
from symfx.ir.scalar import Scalar, from_half, select, to_half
from symfx.util.dtypes import HALF, NO_CODE, POISON, Array

from .base import Pointwise
from .elemwise import trunc
from .products import Dot

__all__ = [
    "CodeDot", "Decode", "Encode", "JoinLimbs", "limb_products", "limbs",
]  # fmt: skip


@dataclass(frozen=True)
class Encode(Pointwise):
    """`x * 2**frac_bits`, which is a whole number, as int16, `HALF`, int64 or float64."""

    dtype: str

    @property
    def cost(self) -> int:
        return 3

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [self.dtype]

    def formula(self, x: Scalar, frac_bits: Scalar) -> Scalar:
        code = times_power_of_two(from_half(x) if x.dtype == HALF else x, frac_bits)
        if self.dtype == HALF:
            return to_half(code.to("float32"))
        if self.dtype == "float64":
            return code.to("float64")
        finite = abs(code) < math.inf
        if self.dtype == "int64":
            return select(finite, code, POISON).to("int64")
        return select(finite, code, NO_CODE).to("int32").to("int16")


@dataclass(frozen=True)
class Decode(Pointwise):
    """`code * 2**-frac_bits`, rounded once. A `poisoned` code is a sum of int64 from `Encode`."""

    dtype: str
    poisoned: bool = False

    @property
    def cost(self) -> int:
        return 3

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [self.dtype]

    def formula(self, code: Scalar, frac_bits: Scalar) -> Scalar:
        value = times_power_of_two(code.to(self.dtype), -frac_bits)
        return select(code < POISON // 2, value, math.nan) if self.poisoned else value


def limbs(codes: Variable) -> list[Variable]:
    """The high and the low 16 bits of float64 codes of up to 32."""
    high = trunc(codes * 2.0**-16)
    return [high, codes - high * 2.0**16]


def limb_products(
    multiply: Callable[..., Variable], a: Sequence[Variable], b: Sequence[Variable]
) -> list[Variable]:
    """The inputs of `JoinLimbs`. They are exact for up to 2**20 terms."""
    (a1, a0), (b1, b0) = a, b
    return [multiply(a1, b1), multiply(a1, b0) + multiply(a0, b1), multiply(a0, b0)]


@dataclass(frozen=True)
class JoinLimbs(Pointwise):
    """`high * 2**32 + middle * 2**16 + low` of whole float64 numbers, rounded once to `dtype`."""

    dtype: str

    @property
    def cost(self) -> int:
        return 24

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [self.dtype]

    def formula(self, *parts: Scalar) -> Scalar:
        high, middle, low = (select(x.eq(x), x, 0).to("int64") for x in parts)
        middle += low >> 16
        high += middle >> 16
        rest = (middle & 0xFFFF) << 16 | low & 0xFFFF
        if self.dtype == "float64":
            joined = high.to(self.dtype) * 2.0**32 + rest.to(self.dtype)
            return select(parts[0].eq(parts[0]), joined, math.nan)
        # What does not fit in 63 bits only has to show that it is not zero.
        top = (high << 8 | rest >> 24 | (rest & 0xFFFFFF).ne(0).to("int64")).to(self.dtype)
        whole = select(abs(high) < 2**31, (high << 32 | rest).to(self.dtype), top * 2.0**24)
        return select(parts[0].eq(parts[0]), whole, math.nan)


@dataclass(frozen=True)
class CodeDot(Dot):
    """The product of int16 or `HALF` codes, with sums of `dtype`."""

    dtype: str
    how: Summing

    def make_node(self, a: Any, b: Any) -> Apply:
        return self.node([a, b], self.dtype, super().make_node(a, b).outputs[0].type.shape)

    def compute(self, node: Apply, a: Array, b: Array) -> Any:
        a, b = ((x.view("float16") if x.dtype == HALF else x).astype("float64") for x in (a, b))
        return a @ b

    def element(self, node: Apply, at: Position, a: Reader, b: Reader) -> Scalar:
        *stack, row, column = at
        return product(
            self.terms(node),
            lambda k: a([*stack, row, k]),
            lambda k: b([*stack, k, column]),
            self.dtype,
            self.how,
        )

    def __str__(self) -> str:
        return f"CodeDot{{{self.dtype}}}"
