"""The register in which a product adds up integer codes."""

from __future__ import annotations

from dataclasses import dataclass

from symfx.formats.base import described
from symfx.ir.scalar import Scalar, apply, clamp
from symfx.util.checks import check_choice, check_integer


@dataclass(frozen=True)
class Accumulator:
    """A two's complement register of `bits`, in which a product adds up its terms.

    Its unit is the product of the operands' steps. After every addition it saturates, or wraps if
    `overflow` is "wrap". With `bits=None` the sum is exact, in any order.
    """

    bits: int | None
    overflow: str = "saturate"

    def __post_init__(self) -> None:
        if self.bits is not None:
            check_integer("an accumulator's bits", self.bits, 2, 128)
        check_choice("overflow", self.overflow, ("saturate", "wrap"))

    def confine(self, total: Scalar) -> Scalar:
        """Saturate or wrap a sum, which is a whole number in a float, into the register's range."""
        assert self.bits is not None
        half = 2.0 ** (self.bits - 1)
        if self.overflow == "saturate":
            return clamp(total, -half, half - 1)
        return total - apply("floor", (total + half) * (0.5 / half)) * (2 * half)

    def __str__(self) -> str:
        return described(self, "bits")
