"""The scales that a format may ask for, in its `scales`.

The pass `attach_scales` computes each one from the tensor that is rounded, and the format's
`formula` then receives it beside the element.
"""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from symfx.ir.elementary import exponent_of, times_power_of_two
from symfx.ir.scalar import Scalar, clamp, const, minimum, select
from symfx.util.checks import check_choice

E8M0_MAX_EXPONENT = 127
"""An MX scale is a power of two whose exponent lies within plus or minus this."""

BOOST = 60
"""A peak below `2**-BOOST` may be subnormal, so it is first multiplied by `2**BOOST`."""


@dataclass(frozen=True)
class ScaleRule:
    """A scale that several elements share, and that follows from their peak magnitude.

    `per` is "tensor", "row" or "block". A block is `block` adjacent elements along `axis`, and a
    row is the whole last axis. For a product's operand, both follow the axis that is summed over.
    A block is a tile if it has several `rows`, which lie along the matrix's other axis.
    With `history`, the peak is the highest of so many earlier steps, and at first the current one.

    A subclass defines `of_peak`. If the rule `is_relative`, that also gets the format's scale before
    this one, which must be for the whole tensor.
    """

    _: KW_ONLY
    per: str = "tensor"
    block: int = 32
    axis: int = -1
    history: int = 0
    rows: int = 1
    is_relative: bool = False

    is_inverse: ClassVar[bool] = False
    """Whether an element is multiplied by the reciprocal of this number, to give its value."""

    finite: ClassVar[bool] = True
    """Whether the peak is that of the finite elements alone."""

    cost: ClassVar[int] = 12
    """Roughly how many scalar operations `of_peak` takes."""

    def __post_init__(self) -> None:
        check_choice("per", self.per, ("tensor", "row", "block"))
        if self.history and self.per == "block":
            raise ValueError("a scale for each block cannot have a history")

    def of_peak(self, peak: Scalar, dtype: str, *earlier: Scalar) -> Scalar:
        """The scale, in the scalar IR. It is stored as `dtype`, which may be narrower than `peak`."""
        raise NotImplementedError(f"{type(self).__name__} must define of_peak(self, peak, dtype)")


@dataclass(frozen=True)
class FloatScale(ScaleRule):
    """The scale `peak * 2**margin / largest`, kept within the normal numbers."""

    largest: float
    margin: int = 0

    cost: ClassVar[int] = 6

    def of_peak(self, peak: Scalar, dtype: str, *earlier: Scalar) -> Scalar:
        limits = np.finfo(dtype)
        scale = peak / self.largest * 2.0**self.margin
        return clamp(scale, float(limits.tiny), float(limits.max))


@dataclass(frozen=True)
class InverseScale(ScaleRule):
    """The finite factor `largest / peak`, or 1 if that is zero. A NaN makes it NaN."""

    largest: float

    finite: ClassVar[bool] = False
    is_inverse: ClassVar[bool] = True

    def of_peak(self, peak: Scalar, dtype: str, *earlier: Scalar) -> Scalar:
        factor = minimum(self.largest / peak, float(np.finfo(dtype).max))
        return select(factor.eq(0), 1, factor)


def _split(x: Scalar) -> tuple[Scalar, Scalar]:
    """Write a positive number, which may be subnormal, as `m * 2**e` with `1 <= m < 2`."""
    is_tiny = x < 2.0**-BOOST
    normal = select(is_tiny, x * 2.0**BOOST, x)
    exponent = exponent_of(normal)
    return times_power_of_two(normal, -exponent), select(is_tiny, exponent - BOOST, exponent)


@dataclass(frozen=True)
class PowerOfTwoScale(ScaleRule):
    """The scale `2**(floor(log2(peak)) - emax)`, within what E8M0 holds. A NaN makes it NaN.

    The scale of zeros is 1, which is quicker to divide by than a subnormal number.
    """

    emax: int

    finite: ClassVar[bool] = False

    def _exponent(self, peak: Scalar) -> Scalar:
        _, exponent = _split(peak)
        return exponent - self.emax

    def of_peak(self, peak: Scalar, dtype: str, *earlier: Scalar) -> Scalar:
        exponent = clamp(self._exponent(peak), -E8M0_MAX_EXPONENT, E8M0_MAX_EXPONENT)
        exponent = select(peak.eq(math.inf), E8M0_MAX_EXPONENT, exponent)
        scale = times_power_of_two(const(1, peak.dtype), exponent)
        return select(peak.eq(0), 1, select(peak.eq(peak), scale, peak))


@dataclass(frozen=True)
class RaisedScale(PowerOfTwoScale):
    """That power of two or the next, as the `mode` of `MX` says, for elements of `frac_bits`."""

    mode: str
    largest: float
    frac_bits: int

    cost: ClassVar[int] = 20

    def _exponent(self, peak: Scalar) -> Scalar:
        if self.mode == "rceil":
            significand, exponent = _split(peak / self.largest)
        else:
            significand, exponent = _split(peak)
            exponent -= self.emax
        if self.mode == "even":
            return select(significand >= 2 - 2.0 ** -(self.frac_bits + 1), exponent + 1, exponent)
        return select(significand > 1, exponent + 1, exponent)
