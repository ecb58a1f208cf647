"""Fixed-point formats, whose values are integer codes times a power of two."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np

from symfx.formats.base import ROUNDINGS, Format, described, integer_dtype, to_integer
from symfx.ir.elementary import just_under_half, power_of_two
from symfx.ir.scalar import Scalar, apply, clamp, const, select
from symfx.util.checks import check_choice, check_integer
from symfx.util.dtypes import Array

RANGE_LIMIT = 90
"""Moving ranges stay within ±90 bits, so that every scale is a normal float32."""

Integer = TypeVar("Integer", int, Scalar)


class FixedPoint(Format):
    """The base of the formats whose run-time parameters are a width and a range.

    A value is a code of `bits` times a step of `2**-frac_bits`, and lies below `2**range`.
    """

    signed: bool
    overflow: str
    symmetric: bool

    @property
    def _sign_bits(self) -> int:
        return 1 if self.signed else 0

    def frac_bits_at(self, bits: Integer, range: Integer) -> Integer:
        """The number of fraction bits at a given width and range."""
        return bits - self._sign_bits - range

    def check_params(self, bits: int, range: int) -> None:
        """Raise an error unless the format can have this width and range."""
        check_integer("bits", bits, 1 + self._sign_bits, 64)
        check_integer("the range", range, -126, 127)
        check_integer("the number of fraction bits", self.frac_bits_at(bits, range), -126, 126)

    def code(self, x: Scalar, bits: Scalar, range: Scalar, noise: Scalar | None = None) -> Scalar:
        """The integer code that stands for `x`, as a float in the scalar IR."""
        scaled = x * power_of_two(self.frac_bits_at(bits, range), x.dtype)
        bound = power_of_two(bits - self._sign_bits, x.dtype)
        highest = bound - 1
        if self.rounding == "away" and self.symmetric:  # This gives the same in fewer operations.
            size = abs(scaled) + just_under_half(x.dtype)
            return apply("copysign", apply("trunc", select(size > highest, highest, size)), x)
        if self.rounding in (
            "up",
            "down",
        ):  # Underflow must not hide which side of 0 a value is on.
            scaled = select(scaled.eq(0), x, scaled)
        code = to_integer(scaled, self.rounding, noise)

        if self.symmetric:
            lowest = -highest
        elif self.signed:
            lowest = -bound
        else:
            lowest = const(0, x.dtype)
        saturated = clamp(code, lowest, highest)
        if self.overflow == "saturate":
            return saturated

        period = power_of_two(bits, x.dtype)
        rest = code - apply("trunc", code / period) * period
        wrapped = select(rest < lowest, rest + period, select(rest >= bound, rest - period, rest))
        # A finite value whose code overflowed the float is a multiple of the period.
        wrapped = select(abs(code).eq(math.inf), 0, wrapped)
        return select(abs(x).eq(math.inf), saturated, wrapped)

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        bits, range = params
        step = power_of_two(-self.frac_bits_at(bits, range), x.dtype)
        return self.code(x, bits, range, noise) * step

    @property
    def largest(self) -> float:  # type: ignore[override]
        """The largest value, at the initial width and range."""
        return self._largest_at(*self.runtime_params)

    @property
    def value_bounds(self) -> tuple[float, float]:
        """The least value and the greatest, at the initial width and range."""
        if not self.signed:
            return 0.0, self.largest
        _, range = self.runtime_params
        return -self.largest if self.symmetric else -math.ldexp(1, range), self.largest

    def _largest_at(self, bits: int, range: int) -> float:
        highest_code = 2 ** (bits - self._sign_bits) - 1
        return math.ldexp(highest_code, -self.frac_bits_at(bits, range))

    def largest_for(self, *params: Array) -> Array:
        bits, range = map(int, params)
        return np.array(self._largest_at(bits, range))

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, float]:
        bits, range = map(int, params)
        scale = math.ldexp(1, -self.frac_bits_at(bits, range))
        return _codes(rounded, scale, integer_dtype(bits, self.signed)), scale

    def limit(self, dtype: str, *params: Scalar) -> Scalar:
        bits, range = params
        highest_code = power_of_two(bits - self._sign_bits, dtype) - 1
        return highest_code * power_of_two(-self.frac_bits_at(bits, range), dtype)


@dataclass(frozen=True)
class Fixed(FixedPoint):
    """Fixed point: multiples of `2**-frac_bits`, in two's complement unless it is unsigned.

    `symmetric` drops the lowest code. Infinity saturates. With `overflow="wrap"`, finite values
    round first and then wrap around.
    """

    bits: int
    frac_bits: int
    signed: bool = True
    rounding: str = "even"
    overflow: str = "saturate"
    symmetric: bool = False

    def __post_init__(self) -> None:
        check_integer("bits", self.bits, 1 + self._sign_bits, 64)
        check_integer("frac_bits", self.frac_bits, -63, 126)
        check_choice("signed", self.signed, (True, False))
        check_choice("rounding", self.rounding, ROUNDINGS)
        check_choice("overflow", self.overflow, ("saturate", "wrap"))
        if self.symmetric and (not self.signed or self.overflow == "wrap"):
            raise ValueError("a symmetric format must be signed and saturate")

    @property
    def runtime_params(self) -> tuple[int, ...]:
        """The width, and the range that leaves `frac_bits` for the fraction."""
        return self.bits, self.bits - self._sign_bits - self.frac_bits

    def __str__(self) -> str:
        return described(self, "bits", "frac_bits")


@dataclass(frozen=True)
class DynamicFixed(FixedPoint):
    """Symmetric, saturating fixed point whose range follows the data.

    Every `interval` training steps, a site's range grows by one bit if more than `max_overflow`
    of its values overflowed, and shrinks by one if at most that many would overflow half the
    range. With `interval=None`, ranges move only in `Precision.update_ranges`.
    """

    bits: int
    initial_range: int = 5
    max_overflow: float = 1e-4
    interval: int | None = 100
    rounding: str = "away"

    signed: ClassVar[bool] = True  # type: ignore[misc]
    overflow: ClassVar[str] = "saturate"  # type: ignore[misc]
    symmetric: ClassVar[bool] = True  # type: ignore[misc]

    def __post_init__(self) -> None:
        self.check_params(self.bits, self.initial_range)
        check_choice("rounding", self.rounding, ROUNDINGS)
        if self.interval is not None:
            check_integer("interval", self.interval, 1, 2**62)
        is_number = isinstance(self.max_overflow, numbers.Real)
        if not is_number or not 0 <= float(self.max_overflow) <= 1:
            raise ValueError(f"max_overflow must be between 0 and 1, not {self.max_overflow!r}")

    def check_params(self, bits: int, range: int) -> None:
        check_integer("bits", bits, 2, 32)
        check_integer("the range", range, -RANGE_LIMIT, RANGE_LIMIT)

    @property
    def runtime_params(self) -> tuple[int, ...]:
        """The width and the initial range."""
        return self.bits, self.initial_range

    def __str__(self) -> str:
        rounding = "" if self.rounding == "away" else f", rounding={self.rounding!r}"
        return f"DynamicFixed({self.bits}{rounding})"


@dataclass(frozen=True)
class Ternary(FixedPoint):
    """The three values -1, 0 and 1, times `2**-frac_bits`."""

    frac_bits: int = 0
    rounding: str = "even"

    bits: ClassVar[int] = 2  # type: ignore[misc]
    signed: ClassVar[bool] = True  # type: ignore[misc]
    overflow: ClassVar[str] = "saturate"  # type: ignore[misc]
    symmetric: ClassVar[bool] = True  # type: ignore[misc]

    def __post_init__(self) -> None:
        check_integer("frac_bits", self.frac_bits, -63, 126)
        check_choice("rounding", self.rounding, ROUNDINGS)

    @property
    def runtime_params(self) -> tuple[int, ...]:
        """The width, and the range that leaves `frac_bits` for the fraction."""
        return 2, 1 - self.frac_bits

    def __str__(self) -> str:
        return described(self)


@dataclass(frozen=True)
class Binary(Format):
    """The two values -1 and 1, times `2**-frac_bits`.

    Rounding to nearest, or towards zero, takes 0 upwards.
    """

    frac_bits: int = 0
    rounding: str = "even"

    bits: ClassVar[int] = 1  # type: ignore[misc]

    def __post_init__(self) -> None:
        check_integer("frac_bits", self.frac_bits, -63, 126)
        check_choice("rounding", self.rounding, ROUNDINGS)

    @property
    def largest(self) -> float:  # type: ignore[override]
        """The magnitude of both values."""
        return math.ldexp(1, -self.frac_bits)

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        one = const(self.largest, x.dtype)
        if noise is not None:
            positive = (x > (noise * 2 - 1) * one) | (x >= one)
        elif self.rounding == "up":
            positive = x > -one
        elif self.rounding == "down":
            positive = x >= one
        else:
            positive = x >= 0
        return select(positive, one, select(x.eq(x), -one, x))

    def limit(self, dtype: str, *params: Scalar) -> Scalar:
        """The limit is infinite: every value has the largest magnitude, which is no overflow."""
        return const(math.inf, dtype)

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, float]:
        return _codes(rounded, self.largest, "int8"), self.largest

    def __str__(self) -> str:
        return described(self)


def _codes(rounded: Array, scale: float, dtype: str) -> Array:
    """The integers of `dtype` that give the rounded values when multiplied by `scale`."""
    if np.isnan(rounded).any():
        raise ValueError("NaN has no code")
    codes: Array = rounded.astype("float64") / scale
    return codes.astype(dtype)
