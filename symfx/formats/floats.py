"""Binary floating-point formats of any width."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.formats.base import ROUNDINGS, Format, described, integer_dtype, to_integer
from symfx.ir.elementary import exponent_of, power_of_two
from symfx.ir.scalar import Scalar, apply, clamp, const, select
from symfx.util.checks import check_choice, check_integer
from symfx.util.dtypes import Array

FLOAT32_FRAC_BITS = 23
FLOAT32_BIAS = 127
FLOAT32_MIN_EXPONENT = -126
FLOAT32_MAX_EXPONENT = 127
FLOAT32_EXPONENT_MASK = 0xFF << FLOAT32_FRAC_BITS


@dataclass(frozen=True)
class Float(Format):
    """Floating point, with `exp_bits` of exponent and `frac_bits` of fraction.

    `specials` says what the last codes mean:

    - "ieee" has infinities and NaNs;
    - "fn" has one NaN for each sign, which overflow gives;
    - "fnuz" has NaN in place of -0;
    - "fnu" is "fn" without a sign, so negative values give NaN; with no fraction bits it has no zero;
    - "none" has only numbers, and saturates.

    `bias` defaults to IEEE's, or one more for "fnuz". Without `subnormals`, nothing lies between
    zero and the least normal number.
    """

    exp_bits: int
    frac_bits: int
    bias: int | None = None
    specials: str = "ieee"
    rounding: str = "even"
    saturate: bool = False
    subnormals: bool = True

    def __post_init__(self) -> None:
        check_choice("specials", self.specials, ("ieee", "fn", "fnuz", "fnu", "none"))
        check_integer("exp_bits", self.exp_bits, 1, 10)
        check_integer("frac_bits", self.frac_bits, 0, 52)
        check_choice("rounding", self.rounding, ROUNDINGS)
        check_choice("saturate", self.saturate, (True, False))
        check_choice("subnormals", self.subnormals, (True, False))
        if self.bias is None:
            object.__setattr__(self, "bias", self._usual_bias)
        check_integer("bias", self.bias, 2**self.exp_bits - 900, 900)
        low, high = self.exponents
        if low > high:
            raise ValueError(f"with one exponent bit, {self.specials!r} leaves no normal number")

    @property
    def _usual_bias(self) -> int:
        ieee_bias: int = 2 ** (self.exp_bits - 1) - 1
        return ieee_bias + 1 if self.specials == "fnuz" else ieee_bias

    @property
    def _has_zero(self) -> bool:
        return self.specials != "fnu" or self.frac_bits > 0

    @property
    def _spare_codes(self) -> int:
        """How many codes of one sign lie above the largest number's, for infinity and NaN."""
        spare: dict[str, int] = {"ieee": 2**self.frac_bits, "fn": 1, "fnu": 1}
        return spare.get(self.specials, 0)

    @property
    def bits(self) -> int:  # type: ignore[override]
        """The width of a number: its sign if it has one, its exponent and its fraction."""
        sign_bits = 0 if self.specials == "fnu" else 1
        return sign_bits + self.exp_bits + self.frac_bits

    @property
    def exponents(self) -> tuple[int, int]:
        """The least and the greatest exponent of a normal number."""
        assert self.bias is not None
        # A field of 0 is for zero and the subnormals, and spare codes may fill the highest one.
        lowest_field = 1 if self._has_zero else 0
        highest_field = 2**self.exp_bits - 1 - (self._spare_codes >> self.frac_bits)
        return lowest_field - self.bias, highest_field - self.bias

    @property
    def largest(self) -> float:  # type: ignore[override]
        """The largest finite number."""
        _, high = self.exponents
        steps_below_two = 1 + self._spare_codes % 2**self.frac_bits
        return math.ldexp(2 - steps_below_two * 2.0**-self.frac_bits, high)

    @property
    def saturates(self) -> bool:
        """Whether a value that is too large becomes the largest number, and not infinity or NaN."""
        return self.saturate or self.specials == "none"

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        if x.dtype == "float32" and self == NAMED["float32"]:
            return x
        size = self._rounded_magnitude(x, noise)
        return self._signed(size, x.to(size.dtype)).to(x.dtype)

    def exceeded_by(self, x: Scalar, noise: Scalar | None = None) -> Scalar:
        """Whether `x` rounds to more than the largest number, in the scalar IR."""
        return self._rounded_magnitude(x, noise) > self.largest

    def _rounded_magnitude(self, x: Scalar, noise: Scalar | None) -> Scalar:
        """Round `abs(x)` by the quickest method that suits. The result may be above `largest`."""
        low, high = self.exponents
        dropped = FLOAT32_FRAC_BITS - self.frac_bits
        # This says whether float32 has the bits and the exponents to compute in.
        fits = (
            dropped >= 0
            and low - self.frac_bits >= FLOAT32_MIN_EXPONENT
            and low <= 0 <= high < FLOAT32_MAX_EXPONENT
        )
        is_like_ieee = self.rounding == "even" and self.subnormals and self.frac_bits > 0
        if x.dtype == "float32" and is_like_ieee and dropped > 0:
            if (low, high) == (FLOAT32_MIN_EXPONENT, FLOAT32_MAX_EXPONENT):
                return self._round_by_masking(abs(x))
            largest_addend_exponent = high + 1 + dropped
            if fits and largest_addend_exponent < FLOAT32_MAX_EXPONENT:
                return self._round_by_adding(abs(x))
        return abs(self._round_by_scaling(x if fits else x.to("float64"), noise))

    def _round_by_masking(self, size: Scalar) -> Scalar:
        """Round to nearest even, for a format with float32's own exponents, such as bfloat16.

        Just under half a step is added to the bits, and one more if the last kept bit is odd. The
        dropped bits are then cleared. A carry out of the fraction raises the exponent.
        """
        dropped = FLOAT32_FRAC_BITS - self.frac_bits
        step = 2**dropped
        word = size.view("int32")
        last_kept_bit = (word >> dropped) & 1
        word += last_kept_bit + (step // 2 - 1)
        return select(size.eq(size), (word & -step).view(size.dtype), size)

    def _round_by_adding(self, size: Scalar) -> Scalar:
        """Round to nearest even, by adding and subtracting a power of two.

        That power is so large that the last bit of its float32 is worth one step of this format, so
        the addition itself does the rounding.
        """
        low, high = self.exponents
        lowest = (FLOAT32_BIAS + low) << FLOAT32_FRAC_BITS
        highest = (FLOAT32_BIAS + high + 1) << FLOAT32_FRAC_BITS
        exponent = clamp(size.view("int32") & FLOAT32_EXPONENT_MASK, lowest, highest)
        dropped = FLOAT32_FRAC_BITS - self.frac_bits
        addend = (exponent + (dropped << FLOAT32_FRAC_BITS)).view(size.dtype)
        return (size + addend) - addend

    def _round_by_scaling(self, x: Scalar, noise: Scalar | None) -> Scalar:
        """Round in any way: scale `x` so that a step is 1, round to an integer, and scale back."""
        low, high = self.exponents
        exponent = exponent_of(x)
        step_exponent = clamp(exponent, low, high + 1) - self.frac_bits
        if not self.subnormals:
            step_exponent = select(exponent < low, low, step_exponent)
        scaled = x * power_of_two(-step_exponent, x.dtype)
        code = to_integer(scaled, self.rounding, None if noise is None else noise.to(x.dtype))
        if not self.frac_bits and self.rounding == "even":
            # Without a fraction, the last bit is the exponent's, so a tie goes to the even one.
            is_even = ((step_exponent + self.bias) & 1).eq(0)
            code = select(abs(scaled).eq(1.5) & is_even, 1, code)
        if not self._has_zero:
            code = select(code.eq(0), 1, code)
        return code * power_of_two(step_exponent, x.dtype)

    def _overflowed(self, x: Scalar) -> Scalar:
        """The magnitude that `x` gets if it rounds to more than the largest number."""
        largest = const(self.largest, x.dtype)
        if self.saturates:
            return largest
        special = const(math.inf if self.specials == "ieee" else math.nan, x.dtype)
        # As in IEEE 754, a finite value that is rounded towards zero stops at the largest number.
        towards_zero = {"zero": const(True, "bool"), "up": x < 0, "down": x > 0}
        if self.rounding not in towards_zero:
            return special
        return select(towards_zero[self.rounding] & abs(x).ne(math.inf), largest, special)

    def _signed(self, size: Scalar, x: Scalar) -> Scalar:
        """Finish the rounded magnitude of `x`: handle overflow, and restore the sign."""
        size = select(size > self.largest, self._overflowed(x), size)
        if self.specials == "fnu":
            has_no_code = x < 0 if self._has_zero else x <= 0
            return select(has_no_code, math.nan, size)
        result = apply("copysign", size, x)
        return result + 0 if self.specials == "fnuz" else result  # Adding 0 turns -0 into 0.

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, float]:
        """The values' bit patterns (sign, biased exponent and fraction), and a scale of 1."""
        if not np.isfinite(rounded).all():
            raise ValueError(f"only finite values of {self} are given codes")
        low, _ = self.exponents
        size = np.abs(rounded.astype("float64"))
        exponent = np.where(size > 0, np.maximum(np.frexp(size)[1] - 1, low), low).astype("int64")
        significand = np.ldexp(size, self.frac_bits - exponent).astype("int64")
        # A normal significand's leading bit carries into the exponent field, and raises it by one.
        codes = ((exponent - low) << self.frac_bits) + significand
        if not self._has_zero:  # The field then starts from 0 for normal numbers.
            codes -= 1
        codes |= np.signbit(rounded).astype("int64") << (self.bits - 1)
        return codes.astype(integer_dtype(self.bits, signed=False)), 1.0

    def __str__(self) -> str:
        for name, named in NAMED.items():
            if dataclasses.replace(named, rounding=self.rounding, saturate=self.saturate) != self:
                continue
            notes = []
            if self.rounding != named.rounding:
                notes.append(self.rounding)
            if self.saturate:
                notes.append("saturating")
            return f"{name}({', '.join(notes)})" if notes else name
        return described(self, "exp_bits", "frac_bits").replace(f", bias={self._usual_bias}", "")


NAMED = {
    "float32": Float(8, 23),
    "float16": Float(5, 10),
    "bfloat16": Float(8, 7),
    "float8_e3m4": Float(3, 4),
    "float8_e4m3": Float(4, 3),
    "float8_e4m3fn": Float(4, 3, specials="fn"),
    "float8_e4m3fnuz": Float(4, 3, specials="fnuz"),
    "float8_e4m3b11fnuz": Float(4, 3, bias=11, specials="fnuz"),
    "float8_e5m2": Float(5, 2),
    "float8_e5m2fnuz": Float(5, 2, specials="fnuz"),
    "float8_e5m3fnu": Float(5, 3, specials="fnu"),
    "float8_e8m0fnu": Float(8, 0, specials="fnu", rounding="away"),
    "float6_e2m3fn": Float(2, 3, specials="none"),
    "float6_e3m2fn": Float(3, 2, specials="none"),
    "float4_e2m1fn": Float(2, 1, specials="none"),
}
"""The formats that ml_dtypes or NumPy have a name for."""


def float_format(name: str, **changes: Any) -> Float:
    """A floating-point format by its name in ml_dtypes or NumPy, with any of its fields changed.

    >>> float_format("float8_e4m3fn").largest
    448.0
    """
    check_choice("the format's name", name, NAMED)
    return dataclasses.replace(NAMED[name], **changes)
