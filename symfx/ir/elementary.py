"""Elementary functions in the scalar IR.

The float32 `exp`, `log`, `log1p` and `tanh` use only IEEE arithmetic, so they vectorise and give the same
bits on every target. Their float64 forms call the target's math library.
"""

import math
from collections.abc import Sequence

import numpy as np

from symfx.ir.scalar import Const, Opcode, Operation, Scalar, apply, clamp, const, interned, select

LN2_HIGH = 355 / 512  # few bits, so that multiples of it are exact
LN2_LOW = math.log(2) - LN2_HIGH
_LAYOUT = {"float32": ("int32", 23, 127), "float64": ("int64", 52, 1023)}


def power_of_two(exponent: Scalar, dtype: str) -> Scalar:
    """2 ** exponent, for an integer exponent that gives a normal number."""
    if not isinstance(exponent, Const):  # one call, since compile time grows with the source
        return interned(Operation, Opcode.POWER_OF_TWO, (exponent,), dtype)
    word, fraction_bits, bias = _LAYOUT[dtype]
    return ((exponent.to(word) + bias) << fraction_bits).view(dtype)


def times_power_of_two(x: Scalar, exponent: Scalar) -> Scalar:
    """`x * 2 ** exponent`, in two steps unless the exponent is known to give a normal number."""
    if isinstance(exponent, Const) and np.all(abs(exponent.value) < 127):
        return x * power_of_two(exponent, x.dtype) if exponent.value.any() else x
    limit = 2 * (_LAYOUT[x.dtype][2] - 1)
    exponent = clamp(exponent, -limit, limit)
    half = exponent >> 1
    return x * power_of_two(half, x.dtype) * power_of_two(exponent - half, x.dtype)


def exponent_of(x: Scalar) -> Scalar:
    """floor(log2 |x|) for a normal number; one below the least exponent for a smaller one."""
    word, fraction_bits, bias = _LAYOUT[x.dtype]
    return (abs(x).view(word) >> fraction_bits) - bias


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Coefficients start at the constant term."""
    total = const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _reduced_exp(x: Scalar) -> tuple[Scalar, Scalar]:
    """(n, p) such that exp(x) = 2**n * (1 + p)."""
    whole = apply("rint", select(x.eq(x), x, 0) * (1 / math.log(2)))
    r = (x - whole * LN2_HIGH) - whole * LN2_LOW
    tail = polynomial(r, [1 / math.factorial(k) for k in range(2, 8)])
    return whole.to("int32"), r + r * r * tail


def exp(x: Scalar) -> Scalar:
    if x.dtype != "float32":
        return apply("exp", x)
    n, p = _reduced_exp(clamp(x, -105, 89))
    half = n >> 1  # in two steps, to reach the subnormals and infinity
    return (p + 1) * power_of_two(half, x.dtype) * power_of_two(n - half, x.dtype)


def precise_exp(x: Scalar) -> Scalar:
    """exp(x) of a float32 up to 0, from 32 bits, so 99% of results are correctly rounded. NaN gives 0."""
    x = select(x > -105, x, -105)
    n = apply("rint", x * (1 / math.log(2))).to("int32")
    r = ((x * 2.0**40).to("int64") - n.to("int64") * round(math.log(2) * 2**40) + 2**7) >> 8
    total = const(0, "int64")
    for k in range(9, -1, -1):
        total = ((total * r + 2**31) >> 32) + round(2**32 / math.factorial(k))
    return times_power_of_two(total.to(x.dtype), n - 32)


def precise_quotient(x: Scalar, high: Scalar, low: Scalar) -> Scalar:
    """`x / (high + low)` in float32, nearly always correctly rounded, by Dekker's exact product."""

    def halves(value: Scalar) -> tuple[Scalar, Scalar]:
        first = (value.view("int32") & -(2**12)).view(x.dtype)
        return first, value - first

    quotient = x / high
    (q1, q0), (h1, h0) = halves(quotient), halves(high)
    rest = x - q1 * h1 - q1 * h0 - q0 * h1 - q0 * h0
    return quotient + (rest - quotient * low) / high


def add_as_bits(total: Scalar, term: Scalar) -> Scalar:
    """A float64 plus a float32, neither negative nor subnormal, as IEEE adds them.

    It uses only integers, so that counters bring no float64 instruction into a GPU's kernels.
    """
    a, b = total.view("int64"), term.view("int32").to("int64")
    b = select(b > 0, (b << 29) + (1023 - 127 << 52), 0)
    large, small = select(a > b, a, b), select(a > b, b, a)
    big, little = ((x & 2**52 - 1 | 2**52) << 9 for x in (large, small))
    gap = clamp((large >> 52) - (small >> 52), 0, 62)
    exact = big + (little >> gap | (little >> gap << gap).ne(little).to("int64"))
    carry = exact >> 62
    exact = exact >> carry | exact & carry
    fraction = (exact + 255 + (exact >> 9 & 1)) >> 9
    return select(small > 0, ((large >> 52) + carry - 1 << 52) + fraction, large).view("float64")


def tanh(x: Scalar) -> Scalar:
    if x.dtype != "float32":
        return apply("tanh", x)
    size = abs(x)
    n, p = _reduced_exp(select(size > 10, 10, size) * 2)
    scale = power_of_two(n, x.dtype)
    grown = scale * p + (scale - 1)  # exp(2|x|) - 1, without cancellation
    return apply("copysign", grown / (grown + 2), x)


def log(x: Scalar) -> Scalar:
    if x.dtype != "float32":
        return apply("log", x)
    tiny = x < 2.0**-126
    root_half = 0x3F3504F3
    bits = select(tiny, x * 2.0**23, x).view("int32") - root_half
    n = ((bits >> 23) - select(tiny, const(23, "int32"), 0)).to(x.dtype)
    f = ((bits & 0x7FFFFF) + root_half).view(x.dtype) - 1  # x = 2**n * (1 + f)
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s) = f - s * (f - series)
    series = s * s * polynomial(s * s, [2 / 3, 2 / 5, 2 / 7, 2 / 9])
    result = n * LN2_HIGH + (f - (s * (f - series) - n * LN2_LOW))
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x))
    return select((x > 0) & (x < math.inf), result, special)


def log1p(x: Scalar) -> Scalar:
    if x.dtype != "float32":
        return apply("log1p", x)
    near = x + 1  # the quotient makes up for its rounding
    return select(near.eq(1) | x.eq(math.inf), x, log(near) * (x / (near - 1)))


def sigmoid(x: Scalar) -> Scalar:
    e = exp(-abs(x))
    return select(x < 0, e, 1) / (e + 1)


def softplus(x: Scalar) -> Scalar:
    return select(x > 0, x, 0) + log1p(exp(-abs(x)))


def round_away(x: Scalar) -> Scalar:
    """To the nearest integer, ties away from zero."""
    return apply("trunc", x + apply("copysign", just_under_half(x.dtype), x))


def just_under_half(dtype: str) -> Scalar:
    """Adding one half itself would carry its predecessor, and large odd numbers, too far."""
    return const(0.5 - 2.0 ** -(_LAYOUT[dtype][1] + 2), dtype)


def divide_floor(a: Scalar, b: Scalar) -> tuple[Scalar, Scalar]:
    """NumPy's `divmod`: the remainder has the divisor's sign, and integers divided by 0 give 0."""
    if not a.is_float:
        negate = b.eq(-1) if a.dtype.startswith("int") else const(False, "bool")
        safe = select(b.eq(0) | negate, 1, b)  # both would trap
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
    """`a ** b`. Integers wrap, and a negative integer exponent truncates towards zero."""
    if isinstance(b, Const) and not b.value.ndim and b.value in (1, 2):
        return a if b.value == 1 else a * a
    if a.is_float:
        return apply("pow", a, b)
    result, square = const(1, a.dtype), a
    for bit in range(int("".join(filter(str.isdigit, a.dtype))) - a.dtype.startswith("int")):
        result = select(((b >> bit) & 1).ne(0), result * square, result)
        square = square * square
    return select((b < 0) & abs(a).ne(1), 0, result)
