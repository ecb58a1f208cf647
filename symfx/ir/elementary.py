"""Elementary functions in the scalar IR.

The float32 `exp`, `log`, `log1p`, `tanh` and `erfc` use only IEEE arithmetic, so they vectorise and
give the same bits on every target. Their float64 forms call the target's math library.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symfx.ir.scalar import Const, Opcode, Operation, Scalar, apply, clamp, const, interned, select

LN2_HIGH = 355 / 512  # It has few bits, so that multiples of it are exact.
LN2_LOW = math.log(2) - LN2_HIGH

EXP_UNDERFLOW = -105
EXP_OVERFLOW = 89
"""Beyond these two arguments, the exponential of a float32 is 0 and infinity."""


class _Encoding(NamedTuple):
    """How a float lies in its bits. `word` is the integer dtype of the same size."""

    word: str
    fraction_bits: int
    bias: int


_ENCODINGS = {"float32": _Encoding("int32", 23, 127), "float64": _Encoding("int64", 52, 1023)}


def power_of_two(exponent: Scalar, dtype: str) -> Scalar:
    """Compute `2 ** exponent`, for an integer exponent that gives a normal number."""
    if not isinstance(exponent, Const):  # It is one call, since compile time grows with the source.
        return interned(Operation, Opcode.POWER_OF_TWO, (exponent,), dtype)
    word, fraction_bits, bias = _ENCODINGS[dtype]
    return ((exponent.to(word) + bias) << fraction_bits).view(dtype)


def times_power_of_two(x: Scalar, exponent: Scalar) -> Scalar:
    """Compute `x * 2 ** exponent`, in two steps unless the power is known to be a normal number."""
    if isinstance(exponent, Const) and np.all(abs(exponent.value) < _ENCODINGS["float32"].bias):
        return x * power_of_two(exponent, x.dtype) if exponent.value.any() else x
    limit = 2 * (_ENCODINGS[x.dtype].bias - 1)
    exponent = clamp(exponent, -limit, limit)
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def exponent_of(x: Scalar) -> Scalar:
    """Compute `floor(log2(abs(x)))` of a normal number. A smaller one gives the least exponent less 1."""
    word, fraction_bits, bias = _ENCODINGS[x.dtype]
    return (abs(x).view(word) >> fraction_bits) - bias


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Evaluate a polynomial by Horner's rule. The coefficients start at the constant term."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _reduced_exp(x: Scalar) -> tuple[Scalar, Scalar]:
    """Find (n, p) such that exp(x) = 2**n * (1 + p)."""
    whole = apply("rint", select(x.eq(x), x, 0) * (1 / math.log(2)))
    r = (x - whole * LN2_HIGH) - whole * LN2_LOW
    tail = polynomial(r, [1 / math.factorial(k) for k in range(2, 8)])
    return whole.to("int32"), r + r * r * tail


def exp(x: Scalar) -> Scalar:
    """The exponential function."""
    if x.dtype != "float32":
        return apply("exp", x)
    n, p = _reduced_exp(clamp(x, EXP_UNDERFLOW, EXP_OVERFLOW))
    half = n >> 1  # Two steps reach the subnormals and infinity.
    return (p + 1) * power_of_two(half, x.dtype) * power_of_two(n - half, x.dtype)


ERFC_UNDERFLOW = 10.25
ERFC_FIT = (
    1.27697839,
    -0.092763915,
    -0.166031338,
    0.164053566,
    -0.0542052658,
    -0.00804707512,
    0.00863802809,
    0.00127903756,
    -0.00125076057,
    -0.000368914216,
    2.36521281e-05,
)
"""Interpolates `(1 + 2 * x) * exp(x * x) * erfc(x)` at Chebyshev's points, in `(x - 2) / (x + 2)`."""


def erfc(x: Scalar) -> Scalar:
    """The complementary error function."""
    if x.dtype != "float32":
        return apply("erfc", x)
    size = select(abs(x) > ERFC_UNDERFLOW, ERFC_UNDERFLOW, abs(x))
    scaled = polynomial((size - 2) / (size + 2), ERFC_FIT) / (1 + 2 * size)
    # The square of the leading 12 bits is exact, and what the others add to it is small.
    high = (size.view("int32") & -(2**12)).view(x.dtype)
    rest = polynomial((high - size) * (high + size), [1 / math.factorial(k) for k in range(6)])
    tail = scaled * rest * exp(-high * high)
    return select(x < 0, 2 - tail, select(x.eq(0), 1, tail))


def precise_exp(x: Scalar) -> Scalar:
    """The exponential of a float32 up to 0, of which 99% of results are correctly rounded.

    It works in fixed point, with 32 fraction bits. NaN gives 0. Each conversion and each factor
    has 32 bits, since AVX2 has no instructions for wider ones.
    """
    is_zero = ~(x > EXP_UNDERFLOW)
    x = select(is_zero, 0, x)
    whole = apply("rint", x * (1 / math.log(2)))
    n = whole.to("int32")

    # x = n * log(2) + r. The rest r is found with 40 fraction bits, and then rounded to 32.
    nearly = (x - whole * LN2_HIGH) * 2.0**32
    upper = nearly.to("int32")
    lower = ((nearly - upper.to(x.dtype)) * 2**8).to("int32")
    excess_upper, excess_lower = divmod(round(-LN2_LOW * 2**40), 2**8)
    r = upper + n * excess_upper + ((lower + n * excess_lower + 2**7) >> 8)
    r = r.to("int64")

    # Horner's rule sums the Taylor series, and rounds each product. The coefficients 1/2, 1 and 1
    # are too large for a factor, so they stay out of `total`, and their products with r are shifts.
    total = const(round(2**32 / math.factorial(9)), "int64")
    for k in range(8, 2, -1):
        total = (total * r + (2**31 + (round(2**32 / math.factorial(k)) << 32))) >> 32
    total = (total * r + 2**31) >> 32
    total = (total * r + ((r << 31) + 2**31)) >> 32
    total = ((total * r + ((r << 32) + 2**31)) >> 32).to("int32")

    # Both halves convert exactly, so the result is rounded once.
    e = ((total & -(2**16)).to(x.dtype) + 2.0**32) + (total & (2**16 - 1)).to(x.dtype)
    return times_power_of_two(select(is_zero, 0, e), n - 32)


def nearest_int64(x: Scalar) -> Scalar:
    """Round a float32 from 0 to 2**50 to an int64, by way of two int32, which AVX2 can convert."""
    upper = (x * 2.0**-20).to("int32")
    lower = apply("rint", x - upper.to(x.dtype) * 2.0**20).to("int32")
    return (upper.to("int64") << 20) + lower.to("int64")


def precise_quotient(x: Scalar, high: Scalar, low: Scalar) -> Scalar:
    """Compute `x / (high + low)` in float32, nearly always correctly rounded, by Dekker's exact product."""

    def halves(value: Scalar) -> tuple[Scalar, Scalar]:
        first = (value.view("int32") & -(2**12)).view(x.dtype)
        return first, value - first

    quotient = x / high
    q1, q0 = halves(quotient)
    h1, h0 = halves(high)
    rest = x - q1 * h1 - q1 * h0 - q0 * h1 - q0 * h0
    return quotient + (rest - quotient * low) / high


def add_as_bits(total: Scalar, term: Scalar) -> Scalar:
    """Add a float32 to a float64 as IEEE does. Neither may be negative or subnormal.

    It uses only integers, so that counters bring no float64 instruction into a GPU's kernels.
    """
    a = total.view("int64")
    b = term.view("int32").to("int64")
    b = select(b > 0, (b << (52 - 23)) + ((1023 - 127) << 52), 0)  # The term as a float64.
    large = select(a > b, a, b)
    small = select(a > b, b, a)

    def significand(bits: Scalar) -> Scalar:
        """The fraction with its leading 1, and with 9 more bits below it for rounding."""
        return ((bits & (2**52 - 1)) | 2**52) << 9

    # Align the smaller one. Whatever is shifted out leaves a sticky bit.
    gap = clamp((large >> 52) - (small >> 52), 0, 62)
    aligned = significand(small) >> gap
    sticky = (aligned << gap).ne(significand(small)).to("int64")
    exact = significand(large) + (aligned | sticky)
    carry = exact >> 62
    exact = (exact >> carry) | (exact & carry)
    # Round to nearest, ties to even. The leading 1 then adds to the exponent what is taken off.
    rounded = (exact + 255 + ((exact >> 9) & 1)) >> 9
    exponent = (large >> 52) + carry - 1
    return select(small > 0, (exponent << 52) + rounded, large).view("float64")


def tanh(x: Scalar) -> Scalar:
    """The hyperbolic tangent."""
    if x.dtype != "float32":
        return apply("tanh", x)
    size = abs(x)
    n, p = _reduced_exp(select(size > 10, 10, size) * 2)
    scale = power_of_two(n, x.dtype)
    grown = scale * p + (scale - 1)  # This is exp(2|x|) - 1, without cancellation.
    return apply("copysign", grown / (grown + 2), x)


def log(x: Scalar) -> Scalar:
    """The natural logarithm."""
    if x.dtype != "float32":
        return apply("log", x)
    tiny = x < 2.0**-126
    root_half = 0x3F3504F3  # These are the bits of sqrt(1/2), the least value of 1 + f below.
    bits = select(tiny, x * 2.0**23, x).view("int32") - root_half
    n = ((bits >> 23) - select(tiny, const(23, "int32"), 0)).to(x.dtype)
    f = ((bits & 0x7FFFFF) + root_half).view(x.dtype) - 1  # x = 2**n * (1 + f)
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s) = f - s * (f - series)
    series = s * s * polynomial(s * s, [2 / 3, 2 / 5, 2 / 7, 2 / 9])
    result = n * LN2_HIGH + (f - (s * (f - series) - n * LN2_LOW))
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def log1p(x: Scalar) -> Scalar:
    """The logarithm of `1 + x`, which is accurate for small x too."""
    if x.dtype != "float32":
        return apply("log1p", x)
    near = x + 1  # The quotient below makes up for its rounding.
    return select(near.eq(1) | x.eq(math.inf), x, log(near) * (x / (near - 1)))


def sigmoid(x: Scalar) -> Scalar:
    """The logistic function, `1 / (1 + exp(-x))`, without overflow."""
    e = exp(-abs(x))
    return select(x < 0, e, 1) / (e + 1)


def softplus(x: Scalar) -> Scalar:
    """The function `log(1 + exp(x))`, without overflow."""
    return select(x > 0, x, 0) + log1p(exp(-abs(x)))


def round_away(x: Scalar) -> Scalar:
    """Round to the nearest integer, with ties away from zero."""
    return apply("trunc", x + apply("copysign", just_under_half(x.dtype), x))


def just_under_half(dtype: str) -> Scalar:
    """The float just below one half, which is added before truncating.

    Adding one half itself would carry its predecessor, and large odd numbers, too far.
    """
    return const(0.5 - 2.0 ** -(_ENCODINGS[dtype].fraction_bits + 2), dtype)


def divide_floor(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """Divide as NumPy's `divmod` does. The remainder has the divisor's sign; integers by 0 give 0."""
    if not a.is_float:
        negate = b.eq(-1) if a.dtype.startswith("int") else const(False, "bool")
        safe = select(b.eq(0) | negate, 1, b)  # Either divisor could trap.
        quotient = a // safe
        return select(b.eq(0), 0, select(negate, -a, quotient)), a - quotient * safe
    rest = apply("fmod", a, b)
    wrong_side = rest.ne(0) & (rest < 0).ne(b < 0)
    exact = (a - rest) / b
    exact = select(wrong_side, exact - 1, exact)
    whole = apply("floor", exact)
    whole = select(exact - whole > 0.5, whole + 1, whole)
    whole = select(exact.eq(0), apply("copysign", 0, a / b), whole)
    rest = select(rest.eq(0), apply("copysign", 0, b), select(wrong_side, rest + b, rest))
    return select(b.eq(0), a / b, whole), rest


def power(a: Scalar, b: Scalar) -> Scalar:
    """Compute `a ** b`. Integers wrap, and a negative integer exponent truncates towards zero."""
    if isinstance(b, Const) and not b.value.ndim and b.value in (1, 2):
        return a if b.value == 1 else a * a
    if a.is_float:
        return apply("pow", a, b)
    result = const(1, a.dtype)
    square = a
    for bit in range(np.iinfo(a.dtype).max.bit_length()):
        result = select(((b >> bit) & 1).ne(0), result * square, result)
        square = square * square
    return select((b < 0) & abs(a).ne(1), 0, result)
