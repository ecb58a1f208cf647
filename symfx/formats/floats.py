"""Binary floating point."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.formats.base import ROUNDINGS, Format, container, described, to_integer
from symfx.ir.elementary import exponent_of, power_of_two
from symfx.ir.scalar import Scalar, apply, clamp, const, select
from symfx.util.checks import check_choice, check_integer
from symfx.util.dtypes import Array


@dataclass(frozen=True)
class Float(Format):
    """`specials` says what the last codes mean:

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
        if self.exponents[0] > self.exponents[1]:
            raise ValueError(f"with one exponent bit, {self.specials!r} leaves no normal number")

    @property
    def _usual_bias(self) -> int:
        return 2 ** (self.exp_bits - 1) - (self.specials != "fnuz")

    @property
    def _has_zero(self) -> bool:
        return self.specials != "fnu" or self.frac_bits > 0

    @property
    def _spare_codes(self) -> int:
        """The magnitudes above the largest number's."""
        return {"ieee": 2**self.frac_bits, "fn": 1, "fnu": 1}.get(self.specials, 0)

    @property
    def bits(self) -> int:  # type: ignore[override]
        return (self.specials != "fnu") + self.exp_bits + self.frac_bits

    @property
    def exponents(self) -> tuple[int, int]:
        """The least and the greatest exponent of a normal number."""
        assert self.bias is not None
        top = 2**self.exp_bits - 1 - (self._spare_codes >> self.frac_bits)
        return self._has_zero - self.bias, top - self.bias

    @property
    def largest(self) -> float:  # type: ignore[override]
        spare = 1 + self._spare_codes % 2**self.frac_bits
        return math.ldexp(2 - spare * 2.0**-self.frac_bits, self.exponents[1])

    @property
    def saturates(self) -> bool:
        return self.saturate or self.specials == "none"

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        low, high = self.exponents
        single = x.dtype == "float32"
        if single and self == NAMED["float32"]:
            return x
        fits = self.frac_bits <= 23 and self.frac_bits - 126 <= low and low <= 0 <= high < 127
        usual = single and self.rounding == "even" and self.subnormals and 0 < self.frac_bits < 23
        if usual and (low, high) == (-126, 127):
            size = self._shortened(abs(x))
        elif usual and fits and high + 24 - self.frac_bits < 127:
            size = self._absorbed(abs(x))
        else:
            size = abs(self._scaled(x if fits else x.to("float64"), noise))
        return self._signed(size, x.to(size.dtype)).to(x.dtype)

    def _shortened(self, size: Scalar) -> Scalar:
        """To nearest even, where the exponents are float32's own."""
        word, dropped = size.view("int32"), 23 - self.frac_bits
        word += (word >> dropped & 1) + (2 ** (dropped - 1) - 1)
        return select(size.eq(size), (word & -(2**dropped)).view(size.dtype), size)

    def _absorbed(self, size: Scalar) -> Scalar:
        """To nearest even, by adding a power of two whose last bit is worth one step."""
        low, high = (127 + e << 23 for e in self.exponents)
        exponent = clamp(size.view("int32") & 0xFF << 23, low, high + 2**23)
        large = (exponent + (23 - self.frac_bits << 23)).view(size.dtype)
        return size + large - large

    def _scaled(self, x: Scalar, noise: Scalar | None) -> Scalar:
        """In any way, by scaling the last bit to 1."""
        (low, high), exponent = self.exponents, exponent_of(x)
        step = clamp(exponent, low, high + 1) - self.frac_bits
        if not self.subnormals:
            step = select(exponent < low, low, step)
        scaled = x * power_of_two(-step, x.dtype)
        code = to_integer(scaled, self.rounding, None if noise is None else noise.to(x.dtype))
        if not self.frac_bits and self.rounding == "even":  # the exponent holds the last bit
            code = select(abs(scaled).eq(1.5) & ((step + self.bias) & 1).eq(0), 1, code)
        if not self._has_zero:
            code = select(code.eq(0), 1, code)
        return code * power_of_two(step, x.dtype)

    def _signed(self, size: Scalar, x: Scalar) -> Scalar:
        """The result from its rounded magnitude, which may be too large."""
        beyond = const(self.largest, x.dtype)
        if not self.saturates:
            never = const(False, "bool")
            inward = {"zero": ~never, "up": x < 0, "down": x > 0}.get(self.rounding)
            special = const(math.inf if self.specials == "ieee" else math.nan, x.dtype)
            kept = never if inward is None else inward & abs(x).ne(math.inf)
            beyond = select(kept, beyond, special)
        size = select(size > self.largest, beyond, size)
        if self.specials == "fnu":
            return select(x < 0 if self._has_zero else x <= 0, math.nan, size)
        result = apply("copysign", size, x)
        return result + 0 if self.specials == "fnuz" else result  # -0 becomes 0

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, Any]:
        """Bit patterns: the sign, the biased exponent and the fraction."""
        if not np.isfinite(rounded).all():
            raise ValueError(f"only finite values of {self} are given codes")
        size, low = np.abs(rounded.astype("float64")), self.exponents[0]
        exponent = np.where(size > 0, np.maximum(np.frexp(size)[1] - 1, low), low).astype("int64")
        significand = np.ldexp(size, self.frac_bits - exponent).astype("int64")
        codes = (exponent - low << self.frac_bits) + significand - (not self._has_zero)
        codes |= np.signbit(rounded).astype("int64") << self.bits - 1
        return codes.astype(container(self.bits, signed=False)), 1.0

    def __str__(self) -> str:
        for name, named in NAMED.items():
            if dataclasses.replace(named, rounding=self.rounding, saturate=self.saturate) == self:
                notes = [self.rounding] * (self.rounding != named.rounding)
                notes += ["saturating"] * self.saturate
                return name + f"({', '.join(notes)})" * bool(notes)
        return described(self, "exp_bits", "frac_bits").replace(f", bias={self._usual_bias}", "")


NAMED = {
    "float32": Float(8, 23),
    "float16": Float(5, 10),
    "bfloat16": Float(8, 7),
    "float8_e3m4": Float(3, 4),
    "float8_e4m3": Float(4, 3),
    "float8_e4m3fn": Float(4, 3, specials="fn"),
    "float8_e4m3fnuz": Float(4, 3, specials="fnuz"),
    "float8_e4m3b11fnuz": Float(4, 3, 11, "fnuz"),
    "float8_e5m2": Float(5, 2),
    "float8_e5m2fnuz": Float(5, 2, specials="fnuz"),
    "float8_e5m3fnu": Float(5, 3, specials="fnu"),
    "float8_e8m0fnu": Float(8, 0, specials="fnu", rounding="away"),
    "float6_e2m3fn": Float(2, 3, specials="none"),
    "float6_e3m2fn": Float(3, 2, specials="none"),
    "float4_e2m1fn": Float(2, 1, specials="none"),
}


def float_format(name: str, **changes: Any) -> Float:
    """A floating-point format by its name in ml_dtypes or NumPy, with any of its fields changed.

    >>> float_format("float8_e4m3fn").largest
    448.0
    """
    check_choice("the format's name", name, NAMED)
    return dataclasses.replace(NAMED[name], **changes)
