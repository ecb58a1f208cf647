"""The registers in which a product adds up its terms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from symfx.formats.base import described
from symfx.formats.floats import NAMED, Float
from symfx.formats.tensor_cores import TensorCore
from symfx.ir.scalar import Scalar, apply, clamp, select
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

    def confine_and_mark(self, total: Scalar) -> Scalar:
        """Confine a sum, and add a fraction to it if it overflows. A sum that has such a mark keeps one.

        The fraction lies from -1/4 to 1/2.
        """
        if self.bits is None:
            return total
        if self.overflow == "saturate":
            half = 2.0 ** (self.bits - 1)
            if self.bits < np.finfo(total.dtype).nmant:  # Both marks then come from a plain clamp.
                return clamp(total, -half - 0.25, half - 0.75)
            return select(total < -half, 0.5 - half, select(total > half - 0.5, half - 0.5, total))
        whole = apply("floor", total)
        wrapped = self.confine(whole)
        return select(wrapped.eq(whole), total, wrapped + 0.5)

    def __str__(self) -> str:
        return described(self, "bits")


@dataclass(frozen=True)
class Chunked:
    """Sums each run of `terms` from zero in `inner`, and adds the runs in order in `outer`.

    None is float32. DeepSeek's promotion is `Chunked(TensorCore("H100"), 128)`.
    """

    inner: AnyAccumulator | None
    terms: int
    outer: Accumulator | Float | None = None

    def __post_init__(self) -> None:
        check_accumulator("inner", self.inner)
        check_integer("terms", self.terms, 1, 2**31)
        check_accumulator("outer", self.outer)
        if isinstance(self.outer, (Chunked, TensorCore)):
            raise TypeError(
                f"outer must be an sx.Accumulator, an sx.Float or None, not {self.outer}"
            )
        inner = registers(self.inner)
        if isinstance(self.outer, Accumulator) and not isinstance(inner[-1], Accumulator):
            raise ValueError(f"{self.outer} adds integers, and the sums of {inner[-1]} are floats")

    def __str__(self) -> str:
        outer = f", {self.outer}" if self.outer else ""
        return f"Chunked({self.inner}, {self.terms}{outer})"


AnyAccumulator = Accumulator | Float | Chunked | TensorCore


def registers(accumulator: AnyAccumulator | None) -> list[Accumulator | Float | TensorCore]:
    """The registers through which a term passes, in order."""
    if isinstance(accumulator, Chunked):
        return registers(accumulator.inner) + registers(accumulator.outer)
    return [accumulator or NAMED["float32"]]


def can_overflow(accumulator: AnyAccumulator | None) -> bool:
    """Whether there is an accumulator, and its sums are not exact."""
    if isinstance(accumulator, Accumulator):
        return accumulator.bits is not None
    return accumulator is not None


def check_accumulator(name: str, value: object) -> None:
    """Refuse anything but an accumulator or None."""
    if value is not None and not isinstance(value, AnyAccumulator):
        raise TypeError(
            f"{name} must be an sx.Accumulator or an sx.Float, an sx.Chunked or an sx.TensorCore, "
            f"not {value!r}"
        )
    if isinstance(value, Float):
        check_integer("an accumulator's frac_bits", value.frac_bits, 0, 50)
