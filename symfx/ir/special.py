"""Special functions that C's library lacks, in the scalar IR. They take float64."""

import math

from symfx.ir.elementary import polynomial
from symfx.ir.scalar import Scalar, apply, select

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
SHIFT = 10
"""The asymptotic series are accurate from here on, so arguments are first raised by this much."""
WINITZKI = 0.147
"""The constant of Winitzki's approximation to erf."""


def _solve_erf(p: Scalar, q: Scalar) -> Scalar:
    """Find the y with erf(y) = p >= 0, where q is 1 - p: Winitzki's estimate, then Halley's method."""
    central = p < 0.5
    logarithm = select(central, apply("log1p", -p * p), apply("log", q * (2 - q)))
    b = 2 / (math.pi * WINITZKI) + logarithm / 2
    y = apply("sqrt", abs(apply("sqrt", b * b - logarithm / WINITZKI) - b))
    y = select(p < 0.01, p * (math.sqrt(math.pi) / 2), y)
    for _ in range(4):
        error = select(central, apply("erf", y) - p, q - apply("erfc", y))
        u = error / apply("exp", -y * y) * (math.sqrt(math.pi) / 2)
        y = y - u / (1 + y * u)
    return select(q.eq(0), math.inf, y)


def erfinv(x: Scalar) -> Scalar:
    """The inverse of the error function."""
    return apply("copysign", _solve_erf(abs(x), 1 - abs(x)), x)


def erfcinv(x: Scalar) -> Scalar:
    """The inverse of the complementary error function."""
    return apply("copysign", _solve_erf(abs(1 - x), select(x > 1, 2 - x, x)), 1 - x)


def erfcx(x: Scalar) -> Scalar:
    """The scaled complementary error function, `exp(x * x) * erfc(x)`, without overflow for large x."""
    terms = [math.prod(range(1, 2 * k, 2)) * (-0.5) ** k for k in range(8)]
    far = polynomial(1 / (x * x), terms) / (x * math.sqrt(math.pi))
    return select(x > 25, far, apply("exp", x * x) * apply("erfc", x))


def _angle(x: Scalar) -> Scalar:
    """The angle pi * x, less a whole number of half turns."""
    return (x - apply("rint", x)) * math.pi


def psi(x: Scalar) -> Scalar:
    """The digamma function: the derivative of the logarithm of gamma."""
    z = select(x < 0, 1 - x, x)
    r = 1 / (z + SHIFT)
    series = polynomial(r * r, [0, *(b / (2 * k) for k, b in enumerate(BERNOULLI, 1))])
    y = apply("log", z + SHIFT) - r / 2 - series
    for k in reversed(range(SHIFT)):
        y = y - 1 / (z + k)
    reflected = select(_angle(x).eq(0), math.nan, y - math.pi / apply("tan", _angle(x)))
    return select(x < 0, reflected, y)


def tri_gamma(x: Scalar) -> Scalar:
    """The trigamma function: the derivative of `psi`."""
    z = select(x < 0, 1 - x, x)
    r = 1 / (z + SHIFT)
    y = r * polynomial(r * r, [1, *BERNOULLI]) + r * r / 2
    for k in reversed(range(SHIFT)):
        y = y + 1 / ((z + k) * (z + k))
    ratio = math.pi / apply("sin", _angle(x))
    return select(x < 0, ratio * ratio - y, y)
