"""Integer codes times a power of two."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from symfx.formats.base import ROUNDINGS, Format, container, described, to_integer
from symfx.ir.elementary import just_under_half, power_of_two
from symfx.ir.scalar import Scalar, apply, clamp, const, select
from symfx.util.checks import check_choice, check_integer
from symfx.util.dtypes import Array

RANGE_LIMIT = 90
"""Moving ranges stay within ±90 bits, so that every scale is a normal float32."""


class FixedPoint(Format):
    """The grid is (bits, range): values lie below 2**range."""

    signed: bool
    overflow: str
    symmetric: bool

    def frac_bits_at(self, bits: Any, range: Any) -> Any:
        return bits - int(self.signed) - range

    def check_params(self, bits: int, range: int) -> None:
        check_integer("bits", bits, 1 + self.signed, 64)
        check_integer("the range", range, -126, 127)
        check_integer("the number of fraction bits", self.frac_bits_at(bits, range), -126, 126)

    def code(self, x: Scalar, bits: Scalar, range: Scalar, noise: Scalar | None = None) -> Scalar:
        """The integer that stands for `x`, as a float."""
        scaled = x * power_of_two(self.frac_bits_at(bits, range), x.dtype)
        count = power_of_two(bits - int(self.signed), x.dtype)
        top = count - 1
        if self.rounding == "away" and self.symmetric:  # the same result in fewer operations
            size = abs(scaled) + just_under_half(x.dtype)
            return apply("copysign", apply("trunc", select(size > top, top, size)), x)
        if self.rounding in ("up", "down"):  # underflow must not hide which side of 0 it is on
            scaled = select(scaled.eq(0), x, scaled)
        code = to_integer(scaled, self.rounding, noise)
        low = -top if self.symmetric else -count if self.signed else const(0, x.dtype)
        saturated = clamp(code, low, top)
        if self.overflow == "saturate":
            return saturated
        period = power_of_two(bits, x.dtype)
        rest = code - apply("trunc", code / period) * period
        rest = select(rest < low, rest + period, select(rest >= count, rest - period, rest))
        return select(abs(x).eq(math.inf), saturated, select(abs(code).eq(math.inf), 0, rest))

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        bits, range = params
        return self.code(x, bits, range, noise) * power_of_two(-self.frac_bits_at(*params), x.dtype)

    @property
    def largest(self) -> float:  # type: ignore[override]
        return math.ldexp(
            2 ** (self.bits - self.signed) - 1, -self.frac_bits_at(*self.runtime_params)
        )

    def largest_for(self, *params: Array) -> Array:
        bits, range = map(int, params)
        return np.array(math.ldexp(2 ** (bits - self.signed) - 1, -self.frac_bits_at(bits, range)))

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, Any]:
        bits, range = map(int, params)
        scale = math.ldexp(1, -self.frac_bits_at(bits, range))
        return _codes(rounded, scale, container(bits, self.signed)), scale

    def limit(self, dtype: str, *params: Scalar) -> Scalar:
        top = power_of_two(params[0] - int(self.signed), dtype) - 1
        return top * power_of_two(-self.frac_bits_at(*params), dtype)


@dataclass(frozen=True)
class Fixed(FixedPoint):
    """Multiples of 2**-frac_bits in two's complement; `symmetric` drops the lowest code.

    Infinity saturates. With `overflow="wrap"`, finite values round first and then wrap around.
    """

    bits: int
    frac_bits: int
    signed: bool = True
    rounding: str = "even"
    overflow: str = "saturate"
    symmetric: bool = False

    def __post_init__(self) -> None:
        check_integer("bits", self.bits, 1 + bool(self.signed), 64)
        check_integer("frac_bits", self.frac_bits, -63, 126)
        check_choice("signed", self.signed, (True, False))
        check_choice("rounding", self.rounding, ROUNDINGS)
        check_choice("overflow", self.overflow, ("saturate", "wrap"))
        if self.symmetric and (not self.signed or self.overflow == "wrap"):
            raise ValueError("a symmetric format must be signed and saturate")

    @property
    def runtime_params(self) -> tuple[int, ...]:
        return self.bits, self.bits - self.signed - self.frac_bits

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
        if (
            not isinstance(self.max_overflow, numbers.Real)
            or not 0 <= float(self.max_overflow) <= 1
        ):
            raise ValueError(f"max_overflow must be between 0 and 1, not {self.max_overflow!r}")

    def check_params(self, bits: int, range: int) -> None:
        check_integer("bits", bits, 2, 32)
        check_integer("the range", range, -RANGE_LIMIT, RANGE_LIMIT)

    @property
    def runtime_params(self) -> tuple[int, ...]:
        return self.bits, self.initial_range

    def __str__(self) -> str:
        return f"DynamicFixed({self.bits}{f', rounding={self.rounding!r}' * (self.rounding != 'away')})"


@dataclass(frozen=True)
class Ternary(FixedPoint):
    """-1, 0 and 1, times 2**-frac_bits."""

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
        return 2, 1 - self.frac_bits

    def __str__(self) -> str:
        return described(self)


@dataclass(frozen=True)
class Binary(Format):
    """-1 and 1, times 2**-frac_bits. Rounding to nearest, or towards zero, takes 0 upwards."""

    frac_bits: int = 0
    rounding: str = "even"

    bits: ClassVar[int] = 1  # type: ignore[misc]

    def __post_init__(self) -> None:
        check_integer("frac_bits", self.frac_bits, -63, 126)
        check_choice("rounding", self.rounding, ROUNDINGS)

    @property
    def largest(self) -> float:  # type: ignore[override]
        return math.ldexp(1, -self.frac_bits)

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        one = const(self.largest, x.dtype)
        if noise is not None:
            positive = (x > (noise * 2 - 1) * one) | (x >= one)
        else:
            positive = {"up": x > -one, "down": x >= one}.get(self.rounding, x >= 0)
        return select(positive, one, select(x.eq(x), -one, x))

    def limit(self, dtype: str, *params: Scalar) -> Scalar:
        """Every value is at the limit, and that is no overflow."""
        return const(math.inf, dtype)

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, Any]:
        return _codes(rounded, self.largest, "int8"), self.largest

    def __str__(self) -> str:
        return described(self)


def _codes(rounded: Array, scale: float, dtype: str) -> Array:
    if np.isnan(rounded).any():
        raise ValueError("NaN has no code")
    return (rounded.astype("float64") / scale).astype(dtype)
