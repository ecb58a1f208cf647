"""Number formats. Each rounds in the scalar IR, so one description serves every device.

Formats are immutable values, and `bits` always counts the sign. Rounding keeps the dtype, rounds
once, and lets NaN through.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from symfx.elementary import exponent_of, just_under_half, power_of_two, round_away
from symfx.scalar import Scalar, apply, clamp, const, select

ROUNDINGS: dict[str, Callable[[Scalar], Scalar]] = {
    "even": partial(apply, "rint"),
    "away": round_away,
    "zero": partial(apply, "trunc"),
    "up": partial(apply, "ceil"),
    "down": partial(apply, "floor"),
}
RANGE_LIMIT = 90
"""Moving ranges stay within ±90 bits, so that every scale is a normal float32."""


def check_integer(name: str, value: Any, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be between {low} and {high}, not {value}")


def check_choice(name: str, value: Any, choices: Any) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


class Format:
    """A set of numbers and a way to round to it.

    `grid` holds the integers that may change while a model trains. `round` and `limit` receive
    their current values.
    """

    bits: int

    @property
    def grid(self) -> tuple[int, ...]:
        return ()

    def round(self, x: Scalar, *grid: Scalar) -> Scalar:
        raise NotImplementedError

    def limit(self, dtype: str, *grid: Scalar) -> Scalar:
        """The largest finite number. A value that reaches it counts as an overflow."""
        raise NotImplementedError


class FixedPoint(Format):
    """Integer codes times a power of two. The grid is (bits, range): values lie below 2**range."""

    signed: bool
    rounding: str
    overflow: str
    symmetric: bool

    def frac_bits_at(self, bits: Any, range: Any) -> Any:
        return bits - int(self.signed) - range

    def check_grid(self, bits: int, range: int) -> None:
        check_integer("bits", bits, 1 + self.signed, 64)
        check_integer("the range", range, -126, 127)
        check_integer("the number of fraction bits", self.frac_bits_at(bits, range), -126, 126)

    def code(self, x: Scalar, bits: Scalar, range: Scalar) -> Scalar:
        """The integer that stands for `x`, as a float."""
        scaled = x * power_of_two(self.frac_bits_at(bits, range), x.dtype)
        count = power_of_two(bits - int(self.signed), x.dtype)
        top = count - 1
        if self.rounding == "away" and self.symmetric:  # the same result in fewer operations
            size = abs(scaled) + just_under_half(x.dtype)
            return apply("copysign", apply("trunc", select(size > top, top, size)), x)
        if self.rounding in ("up", "down"):  # underflow must not hide which side of 0 it is on
            scaled = select(scaled.eq(0), x, scaled)
        code = ROUNDINGS[self.rounding](scaled)
        low = -top if self.symmetric else -count if self.signed else const(0, x.dtype)
        saturated = clamp(code, low, top)
        if self.overflow == "saturate":
            return saturated
        period = power_of_two(bits, x.dtype)
        rest = code - apply("trunc", code / period) * period
        rest = select(rest < low, rest + period, select(rest >= count, rest - period, rest))
        return select(abs(x).eq(math.inf), saturated, select(abs(code).eq(math.inf), 0, rest))

    def round(self, x: Scalar, *grid: Scalar) -> Scalar:
        return self.code(x, *grid) * power_of_two(-self.frac_bits_at(*grid), x.dtype)

    def limit(self, dtype: str, *grid: Scalar) -> Scalar:
        top = power_of_two(grid[0] - int(self.signed), dtype) - 1
        return top * power_of_two(-self.frac_bits_at(*grid), dtype)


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
    def grid(self) -> tuple[int, ...]:
        return self.bits, self.bits - self.signed - self.frac_bits

    def __str__(self) -> str:
        return f"Fixed({self.bits}, {self.frac_bits})"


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
        self.check_grid(self.bits, self.initial_range)
        check_choice("rounding", self.rounding, ROUNDINGS)
        if self.interval is not None:
            check_integer("interval", self.interval, 1, 2**62)
        if (
            not isinstance(self.max_overflow, numbers.Real)
            or not 0 <= float(self.max_overflow) <= 1
        ):
            raise ValueError(f"max_overflow must be between 0 and 1, not {self.max_overflow!r}")

    def check_grid(self, bits: int, range: int) -> None:
        check_integer("bits", bits, 2, 32)
        check_integer("the range", range, -RANGE_LIMIT, RANGE_LIMIT)

    @property
    def grid(self) -> tuple[int, ...]:
        return self.bits, self.initial_range

    def __str__(self) -> str:
        return f"DynamicFixed({self.bits})"


@dataclass(frozen=True)
class Float(Format):
    """Binary floating point with subnormals.

    `specials` says what the last codes mean: "ieee" has infinities and NaNs; "fn" has one NaN for
    each sign, which overflow gives; "fnuz" has NaN in place of -0; "none" has only numbers, and
    saturates. `bias` defaults to IEEE's, or one more for "fnuz".
    """

    exp_bits: int
    frac_bits: int
    bias: int | None = None
    specials: str = "ieee"
    rounding: str = "even"
    saturate: bool = False

    def __post_init__(self) -> None:
        check_choice("specials", self.specials, ("ieee", "fn", "fnuz", "none"))
        check_integer("exp_bits", self.exp_bits, 1 + (self.specials == "ieee"), 10)
        check_integer("frac_bits", self.frac_bits, self.specials == "fn", 52)
        check_choice("rounding", self.rounding, ROUNDINGS)
        if self.bias is None:
            usual = 2 ** (self.exp_bits - 1) - (self.specials != "fnuz")
            object.__setattr__(self, "bias", usual)
        check_integer("bias", self.bias, 2**self.exp_bits - 900, 900)

    @property
    def bits(self) -> int:  # type: ignore[override]
        return 1 + self.exp_bits + self.frac_bits

    @property
    def exponents(self) -> tuple[int, int]:
        """The least and the greatest exponent of a normal number."""
        assert self.bias is not None
        return 1 - self.bias, 2**self.exp_bits - 1 - (self.specials == "ieee") - self.bias

    @property
    def largest(self) -> float:
        spare = 2 if self.specials == "fn" else 1
        return math.ldexp(2 - spare * 2.0**-self.frac_bits, self.exponents[1])

    def round(self, x: Scalar, *grid: Scalar) -> Scalar:
        low, high = self.exponents
        if (x.dtype, self) == ("float32", _NAMED["float32"]):
            return x
        fits = self.frac_bits <= 23 and self.frac_bits - 126 <= low and low <= 0 <= high < 127
        value = x if fits else x.to("float64")
        step = clamp(exponent_of(value), low, high + 1) - self.frac_bits
        code = ROUNDINGS[self.rounding](value * power_of_two(-step, value.dtype))
        result = code * power_of_two(step, value.dtype)
        if self.specials == "fnuz":
            result = result + 0  # -0 becomes 0
        return select(abs(result) > self.largest, self._overflowed(value), result).to(x.dtype)

    def _overflowed(self, x: Scalar) -> Scalar:
        size = const(self.largest, x.dtype)
        if not self.saturate and self.specials != "none":
            never = const(False, "bool")
            inward = {"zero": ~never, "up": x < 0, "down": x > 0}.get(self.rounding, never)
            beyond = math.inf if self.specials == "ieee" else math.nan
            size = select(inward & abs(x).ne(math.inf), size, beyond)
        return apply("copysign", size, x)

    def limit(self, dtype: str, *grid: Scalar) -> Scalar:
        return const(min(self.largest, float(np.finfo(dtype).max)), dtype)

    def __str__(self) -> str:
        names = [name for name, named in _NAMED.items() if named == self]
        return names[0] if names else f"Float({self.exp_bits}, {self.frac_bits})"


@dataclass(frozen=True)
class Accumulator:
    """How a product adds up integer codes. With `bits=None` the sum is exact, in any order."""

    bits: int | None

    def __post_init__(self) -> None:
        check_choice("an accumulator's bits", self.bits, (None,))


_NAMED = {"float32": Float(8, 23), "float16": Float(5, 10), "bfloat16": Float(8, 7)}


def float_format(name: str, **changes: Any) -> Float:
    """A floating-point format by name, with any of its fields changed.

    >>> float_format("float16").largest
    65504.0
    """
    check_choice("the format's name", name, _NAMED)
    return dataclasses.replace(_NAMED[name], **changes)
