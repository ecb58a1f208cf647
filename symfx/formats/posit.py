"""Posits, whose precision tapers away from 1."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from symfx.formats.base import Format, described, integer_dtype
from symfx.ir.scalar import Scalar, apply, clamp, const, maximum, select
from symfx.util.checks import check_integer
from symfx.util.dtypes import Array


@dataclass(frozen=True)
class Posit(Format):
    """A posit: a sign, a run of equal bits (the regime), `es` bits of exponent, and a fraction.

    The bit pattern is rounded to nearest, with ties to the even code. Nothing but zero rounds to
    zero, and nothing finite overflows. NaN and infinity become NaN, which stands for NaR.
    """

    bits: int
    es: int = 2

    def __post_init__(self) -> None:
        check_integer("bits", self.bits, 2, 32)
        check_integer("es", self.es, 0, 6)
        if self._top_exponent > 126:
            raise ValueError(f"{self} reaches 2**{self._top_exponent}, which is beyond float32")

    @property
    def _top_exponent(self) -> int:
        return (self.bits - 2) << self.es

    @property
    def largest(self) -> float:  # type: ignore[override]
        """The largest number. The least positive one is its reciprocal."""
        return math.ldexp(1, self._top_exponent)

    @property
    def rounding_cost(self) -> int:
        """Roughly how many scalar operations rounding takes."""
        return 30

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        # Without its bias, a float's word is the regime's number, then the exponent, then the
        # fraction. So a posit keeps the upper bits of that word, and a carry does the right thing.
        word_dtype = x.dtype.replace("float", "int")
        one = const(1, x.dtype).view(word_dtype)
        word = clamp(abs(x), 1 / self.largest, self.largest).view(word_dtype) - one
        after_regime = np.finfo(x.dtype).nmant + self.es
        regime = word >> after_regime
        kept = maximum(self.bits - 1 - select(regime < 0, 1 - regime, regime + 2), 0)
        dropped = maximum(after_regime - kept, 0)
        # With no bit after it, the regime ends the code: in 1 if it is negative.
        last_bit = select(kept > 0, (word >> dropped) & 1, (regime < 0).to(word_dtype))
        step = 1 << dropped
        rounded = (word + ((step - 1 + last_bit) >> 1)) & -step
        signed = apply("copysign", (rounded + one).view(x.dtype), x)
        return select(abs(x) < math.inf, select(x.eq(0), 0, signed), math.nan)

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, float]:
        """The values' bit patterns, and a scale of 1."""
        is_number = np.isfinite(rounded) & (rounded != 0)
        size = np.where(is_number, abs(rounded), 1).astype("float64")
        word = size.view("int64") - np.float64(1).view("int64")
        after_regime = 52 + self.es
        regime = word >> after_regime
        rest = word - (regime << after_regime)
        # The code is built with one bit more, since the largest has no room to end its regime.
        run = np.where(regime < 0, 1, (4 << np.maximum(regime, 0)) - 2)
        kept = self.bits - np.where(regime < 0, 1 - regime, regime + 2)
        codes = ((run << kept) | (rest >> (after_regime - kept))) >> 1
        codes = np.where(rounded < 0, 2**self.bits - codes, codes)
        codes = np.where(is_number, codes, np.where(rounded == 0, 0, 2 ** (self.bits - 1)))
        return codes.astype(integer_dtype(self.bits, signed=False)), 1.0

    def __str__(self) -> str:
        return described(self, "bits")
