"""How the tensor cores of NVIDIA's cards add up their products.

The rule and its constants are from Khattak and Mikaitis, "Accurate Models of NVIDIA Tensor Cores",
and agree with MMA-Sim (arXiv 2511.10909).
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from symfx.formats.base import Format
from symfx.formats.floats import FLOAT32_MIN_EXPONENT, NAMED, Float
from symfx.ir.scalar import Scalar, apply, clamp, const, select
from symfx.util.checks import check_choice

OPERANDS = {
    "float16": [NAMED["float16"]],
    "bfloat16": [NAMED["bfloat16"]],
    "tf32": [Float(8, 10)],
    "FP8": [NAMED["float8_e4m3fn"], NAMED["float8_e5m2"]],
}
"""The kinds of operand that tensor cores take. Two operands must be of one kind."""


def binade(x: Scalar, least_exponent: int) -> Scalar:
    """The power of two that the exponent field of `x` encodes, in a format with this least exponent.

    It is 0 for zero, and finite for any `x`.
    """
    word_dtype = x.dtype.replace("float", "int")
    exponent_field = const(math.inf, x.dtype).view(word_dtype)
    power = (x.view(word_dtype) & exponent_field).view(x.dtype)
    power = clamp(select(power < math.inf, power, 1), 2.0**least_exponent, 2.0**127)
    return select(x.eq(0), 0, power)


class FusedSum(NamedTuple):
    """One instruction's addition of `terms` exact products to a running sum.

    Each addend is cut towards zero, to `aligned_bits` below the largest exponent among them. They
    are added exactly, and the result is cut towards zero to `frac_bits` of fraction.
    """

    terms: int
    aligned_bits: int
    frac_bits: int
    least_exponent: int = -133
    """The addends are never aligned to a lower exponent than this."""

    @property
    def fits_float32(self) -> bool:
        """Whether float32 can compute it from a sum of zero. That is so for the narrow rules of FP8."""
        return self.aligned_bits + 2 + self.terms.bit_length() <= 24

    def add(self, total: Scalar, products: Sequence[Scalar], binades: Sequence[Scalar]) -> Scalar:
        """The new sum. `binades` has the product of the operands' `binade` for each product."""
        dtype = total.dtype
        # In float32, the bound only keeps zeros from being divided by zero.
        least = self.least_exponent if dtype == "float64" else -100
        top = const(2.0**least, dtype)
        for power in (*binades, binade(total, FLOAT32_MIN_EXPONENT)):
            top = select(power > top, power, top)
        to_units = 2.0**self.aligned_bits / top
        units = [apply("trunc", addend * to_units) for addend in (*products, total)]
        exact = functools.reduce(operator.add, units) * (top * 2.0**-self.aligned_bits)

        dropped = int(np.finfo(dtype).nmant) - self.frac_bits
        cut = (exact.view(dtype.replace("float", "int")) & -(2**dropped)).view(dtype)
        if dtype == "float64":  # The result is a float32, which may be subnormal or infinite.
            tiny = 2.0 ** (FLOAT32_MIN_EXPONENT - self.frac_bits)
            is_subnormal = abs(cut) < 2.0**FLOAT32_MIN_EXPONENT
            cut = select(is_subnormal, apply("trunc", cut * (1 / tiny)) * tiny, cut)
            cut = cut.to("float32").to(dtype)
        return apply("add", cut, 0)  # Adding 0 turns -0 into 0.


def _sixteen_bits(terms: int, aligned_bits: int, least_exponent: int) -> dict[str, FusedSum]:
    """The rules for operands of 16 bits, and for tf32, which takes half as many terms."""
    rule = FusedSum(terms, aligned_bits, 23, least_exponent)
    return {"float16": rule, "bfloat16": rule, "tf32": rule._replace(terms=terms // 2)}


CARDS = {
    "V100": {"float16": FusedSum(4, 23, 23)},
    "A100": _sixteen_bits(8, 24, -132),
    "Ada": _sixteen_bits(8, 24, -132) | {"FP8": FusedSum(16, 13, 13, -132)},
    "H100": _sixteen_bits(16, 25, -133) | {"FP8": FusedSum(32, 13, 13)},
    "B200": _sixteen_bits(16, 25, -133) | {"FP8": FusedSum(32, 25, 23)},
}
"""Each card's rule for each kind of operand. For FP8, they are those of `wgmma` and `tcgen05`."""


@dataclass(frozen=True)
class TensorCore:
    """Sums as the tensor cores of a `card` do, into float32: "V100", "A100", "Ada", "H100" or "B200".

    The operands' elements must be float16, bfloat16, `Float(8, 10)` for tf32, E4M3 or E5M2.
    """

    card: str

    def __post_init__(self) -> None:
        check_choice("the card", self.card, CARDS)

    def rule(self, a: Format | None, b: Format | None) -> FusedSum:
        """The card's rule for elements of these formats. If it has none, this raises ValueError."""
        rules = CARDS[self.card]
        for kind, rule in rules.items():
            if all(any(_has_values_of(x, own) for own in OPERANDS[kind]) for x in (a, b)):
                return rule
        raise ValueError(
            f"the tensor cores of the {self.card} cannot multiply {a or 'float'} by {b or 'float'}; "
            f"both operands must be of one of these: {', '.join(rules)}"
        )

    def __str__(self) -> str:
        return f"TensorCore({self.card!r})"


def _has_values_of(x: Format | None, format: Float) -> bool:
    """Whether two formats differ at most in how they round."""
    fields = operator.attrgetter("exp_bits", "frac_bits", "bias", "specials")
    return isinstance(x, Float) and fields(x) == fields(format)
