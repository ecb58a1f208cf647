"""Converting float16. Kernels have no such type: they load and store its bits, as uint16."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from symfx.formats.floats import FLOAT32_BIAS, FLOAT32_EXPONENT_MASK, FLOAT32_FRAC_BITS
from symfx.graph import Apply
from symfx.ir.scalar import Scalar, select
from symfx.util.dtypes import Array

from .base import Pointwise

__all__ = ["Half"]

FRAC_BITS = 10
BIAS = 15

# These are bit patterns of a float16.
SIGN = 0x8000
MAGNITUDE = 0x7FFF
INFINITY = 0x7C00
LEAST_NORMAL = 0x0400

SHIFT = FLOAT32_FRAC_BITS - FRAC_BITS
"""How much further left the exponent and the fraction lie in a float32."""

REBIAS = (FLOAT32_BIAS - BIAS) << FLOAT32_FRAC_BITS
"""What a shifted exponent lacks to be a float32's."""

SUBNORMAL_STEP = 2.0 ** (1 - BIAS - FRAC_BITS)
"""The least subnormal number. The bits of a subnormal number count these steps."""


def _to_bits(x: Scalar) -> Scalar:
    """The float16 bits of a float32 that needs no rounding."""
    size = abs(x)
    # All cases are computed for every value, so a large one is kept from the cast to an integer.
    subnormal = (select(size < 1, size, 0) * (1 / SUBNORMAL_STEP)).to("int32")
    normal = (size.view("int32") - REBIAS) >> SHIFT
    nan_bit = x.ne(x).to("int32") << (FRAC_BITS - 1)
    not_finite = INFINITY | nan_bit
    finite = select(size < 2.0 ** (1 - BIAS), subnormal, normal)
    magnitude = select(size < 2.0 ** (BIAS + 1), finite, not_finite)
    sign = (x.view("int32") >> 16) & SIGN
    return (magnitude | sign).to("uint16")


def _from_bits(bits: Scalar) -> Scalar:
    """The float32 that has the value of some float16 bits."""
    magnitude = bits.to("int32") & MAGNITUDE
    shifted = magnitude << SHIFT
    word = select(magnitude < INFINITY, shifted + REBIAS, shifted | FLOAT32_EXPONENT_MASK)
    subnormal = magnitude.to("float32") * SUBNORMAL_STEP
    size = select(magnitude < LEAST_NORMAL, subnormal, word.view("float32"))
    return select(bits < SIGN, size, -size)


@dataclass(frozen=True)
class Half(Pointwise):
    """Converts float16 to float32; or converts to float16 a float32 that it holds exactly.

    A normal number moves its exponent and fraction by a shift, and changes its exponent's bias. A
    subnormal one is a whole number of steps, and is converted by a multiplication.
    """

    @property
    def cost(self) -> int:
        return 10

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return ["float32" if inputs[0] == "float16" else "float16"]

    def compute(self, node: Apply, *arrays: Array) -> Array:
        return arrays[0].astype(node.outputs[0].dtype)

    def formula(self, x: Scalar) -> Scalar:
        return _to_bits(x) if x.is_float else _from_bits(x)
