"""Fixed-point values as integer codes. Only the compiler makes these ops, after differentiating."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from symfx.graph import Apply, TensorLike, Variable
from symfx.ir.elementary import exponent_of, times_power_of_two
from symfx.ir.index import Position, Reader, Summing, product
from symfx.ir.scalar import Scalar, from_half, select, to_half
from symfx.util.dtypes import FLOATS, HALF, NO_CODE, POISON, Array

from .base import Pointwise
from .elemwise import trunc
from .products import Dot

__all__ = [
    "CodeDot", "Decode", "Encode", "JoinLimbs", "NarrowDot", "ShiftToTop", "limb_products", "limbs",
]  # fmt: skip

BFLOAT16_NAN = 0x7FC0

LIMB_BITS = 16
"""A code that is too wide for an exact float64 product is split into limbs of this many bits."""

LIMB_MASK = 2**LIMB_BITS - 1

STICKY_BITS = 24
"""The low bits that a sum too large for int64 gives up, before it is rounded to a narrow float."""


@dataclass(frozen=True)
class Encode(Pointwise):
    """Gives the whole number `x * 2**frac_bits` as a code of int16, `HALF`, int64 or a float.

    For `HALF` and "bfloat16", it may be any number that those floats hold, and gives its bits.
    Integers cannot hold NaN or infinity, so these become `NO_CODE` in int16 and `POISON` in int64.
    """

    dtype: str

    @property
    def cost(self) -> int:
        return 3

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [HALF if self.dtype == "bfloat16" else self.dtype]

    def formula(self, x: Scalar, frac_bits: Scalar) -> Scalar:
        code = times_power_of_two(from_half(x) if x.dtype == HALF else x, frac_bits)
        if self.dtype == HALF:
            return to_half(code.to("float32"))
        if self.dtype == "bfloat16":
            return select(code.eq(code), code.view("int32") >> 16, BFLOAT16_NAN).to(HALF)
        if self.dtype in FLOATS:
            return code.to(self.dtype)
        finite = abs(code) < math.inf
        if self.dtype == "int64":
            return select(finite, code, POISON).to("int64")
        return select(finite, code, NO_CODE).to("int32").to("int16")


@dataclass(frozen=True)
class Decode(Pointwise):
    """Gives the value `code * 2**-frac_bits`, rounded once to `dtype`.

    If `poisoned`, the code is a sum of int64 from `Encode`, and gives NaN if it holds a `POISON`.
    """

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


@dataclass(frozen=True)
class ShiftToTop(Pointwise):
    """Gives the largest `shift` for which a float32 `peak * 2**shift` surely lies below `2**top`."""

    top: int

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return ["int32"]

    def formula(self, peak: Scalar) -> Scalar:
        return self.top - 1 - exponent_of(peak)


def limbs(codes: Variable) -> list[Variable]:
    """Split float64 codes of up to 32 bits into a high and a low limb."""
    high = trunc(codes * 2.0**-LIMB_BITS)
    return [high, codes - high * 2.0**LIMB_BITS]


def limb_products(
    multiply: Callable[..., Variable], a: Sequence[Variable], b: Sequence[Variable]
) -> list[Variable]:
    """Multiply two pairs of limbs into the inputs of `JoinLimbs`, exactly for up to 2**20 terms."""
    a_high, a_low = a
    b_high, b_low = b
    high = multiply(a_high, b_high)
    middle = multiply(a_high, b_low) + multiply(a_low, b_high)
    return [high, middle, multiply(a_low, b_low)]


@dataclass(frozen=True)
class JoinLimbs(Pointwise):
    """Gives `high * 2**32 + middle * 2**16 + low` of whole float64 numbers, rounded once.

    The sum may need more than 64 bits. So the carries are passed up in integers, which leaves an
    upper part and 32 lower bits, and only the last step that joins those two rounds.
    """

    dtype: str

    @property
    def cost(self) -> int:
        return 24

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [self.dtype]

    def formula(self, *parts: Scalar) -> Scalar:
        is_number = parts[0].eq(parts[0])  # A NaN in either operand reaches all three parts.
        high, middle, low = (select(x.eq(x), x, 0).to("int64") for x in parts)
        middle += low >> LIMB_BITS
        high += middle >> LIMB_BITS
        rest = ((middle & LIMB_MASK) << LIMB_BITS) | (low & LIMB_MASK)
        return select(is_number, self._rounded(high, rest), math.nan)

    def _rounded(self, high: Scalar, rest: Scalar) -> Scalar:
        """Round `high * 2**32 + rest` once to the dtype."""
        rest_bits = 2 * LIMB_BITS
        if self.dtype == "float64":  # It holds both parts exactly, so only their sum rounds.
            return high.to(self.dtype) * 2.0**rest_bits + rest.to(self.dtype)
        fits = abs(high) < 2 ** (63 - rest_bits)
        whole = (high << rest_bits) | rest
        # Otherwise the lowest bits only have to show whether they are zero, in one sticky bit.
        sticky = (rest & (2**STICKY_BITS - 1)).ne(0).to("int64")
        shortened = (high << (rest_bits - STICKY_BITS)) | (rest >> STICKY_BITS) | sticky
        return select(fits, whole.to(self.dtype), shortened.to(self.dtype) * 2.0**STICKY_BITS)


@dataclass(frozen=True)
class CodeDot(Dot):
    """Multiplies matrices of int16 or `HALF` codes, and adds in `dtype` as `how` says."""

    dtype: str
    how: Summing

    are_whole: bool = True
    """Whether the codes are whole numbers. If not, they are floats of the instruction's type."""

    def make_node(self, a: TensorLike, b: TensorLike) -> Apply:
        plain = super().make_node(a, b)
        return self.node(plain.inputs, self.dtype, plain.outputs[0].type.shape)

    def compute(self, node: Apply, a: Array, b: Array) -> Array:
        def widened(codes: Array) -> Array:
            if self.how.instruction == "bfloat16":
                return np.asarray((codes.astype("uint32") << 16).view("float32"), "float64")
            numbers = codes.view("float16") if codes.dtype == HALF else codes
            return numbers.astype("float64")

        return widened(a) @ widened(b)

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
        return f"CodeDot{{{self.dtype if self.are_whole else self.how.instruction}}}"


@dataclass(frozen=True)
class NarrowDot(Dot):
    """A `Dot` of floats that the operands of a target's `instruction` hold exactly."""

    instruction: str

    def summing(self, node: Apply) -> Summing:
        return Summing(self.terms(node), instruction=self.instruction)

    def __str__(self) -> str:
        return f"NarrowDot{{{self.instruction}}}"
