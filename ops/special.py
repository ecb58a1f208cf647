"""The rarer elementwise functions: inverse trigonometric, hyperbolic and special ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from symfx.graph import Variable
from symfx.ir import elementary, scalar, special
from symfx.ir.scalar import Scalar, from_scipy
from symfx.util.dtypes import Array

from .base import Gradients
from .elemwise import Derivative, Elemwise, eq, exp, sqrt, switch

__all__ = [
    "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "cosh", "erf", "erfc",
    "erfcinv", "erfcx", "erfinv", "exp2", "gamma", "gammaln", "j0", "j1", "psi", "sinh",
    "tri_gamma",
]  # fmt: skip

ERF_SLOPE = 2 / math.sqrt(math.pi)
"""The derivative of erf at 0."""


def _libm(name: str, in_c: str, derivative: Derivative, *, arity: int = 1, doc: str) -> Elemwise:
    """A function whose name in the math library is `in_c`. Kernels prefer `ir.elementary`'s formula."""
    numpy = scalar.NUMPY[in_c]
    lower = getattr(elementary, in_c, partial(scalar.apply, in_c))
    return Elemwise(
        name, numpy, lower, derivative, kind="float", arity=arity, operations=30, doc=doc
    )


def _in_float64(
    name: str,
    numpy: Callable[..., Array],
    lower: Callable[..., Scalar],
    derivative: Derivative,
    *,
    doc: str,
) -> Elemwise:
    """A function that is computed in float64, and then rounded to its argument's dtype."""
    return Elemwise(
        name,
        lambda x: numpy(x.astype("float64")),
        lambda x: lower(x.to("float64")).to(x.dtype),
        derivative,
        kind="float",
        operations=100,
        doc=doc,
    )


def _arctan2_derivative(g: Variable, y: Variable, a: Variable, b: Variable) -> Gradients:
    return g * b / (a * a + b * b), -g * a / (a * a + b * b)


def _no_derivative(*_: Variable) -> Variable:
    raise NotImplementedError("the gradient of tri_gamma is not implemented")


arcsin: Elemwise = _libm(
    "arcsin", "asin", lambda g, y, x: g / sqrt(1 - x * x), doc="The inverse sine."
)
arccos: Elemwise = _libm(
    "arccos", "acos", lambda g, y, x: -g / sqrt(1 - x * x), doc="The inverse cosine."
)
arctan: Elemwise = _libm(
    "arctan", "atan", lambda g, y, x: g / (1 + x * x), doc="The inverse tangent."
)
arctan2: Elemwise = _libm(
    "arctan2",
    "atan2",
    _arctan2_derivative,
    arity=2,
    doc="`arctan2(y, x)` is the angle of the point `(x, y)`, from -pi to pi.",
)
sinh: Elemwise = _libm("sinh", "sinh", lambda g, y, x: g * cosh(x), doc="The hyperbolic sine.")
cosh: Elemwise = _libm("cosh", "cosh", lambda g, y, x: g * sinh(x), doc="The hyperbolic cosine.")
arcsinh: Elemwise = _libm(
    "arcsinh", "asinh", lambda g, y, x: g / sqrt(x * x + 1), doc="The inverse hyperbolic sine."
)
arccosh: Elemwise = _libm(
    "arccosh", "acosh", lambda g, y, x: g / sqrt(x * x - 1), doc="The inverse hyperbolic cosine."
)
arctanh: Elemwise = _libm(
    "arctanh", "atanh", lambda g, y, x: g / (1 - x * x), doc="The inverse hyperbolic tangent."
)
exp2: Elemwise = _libm(
    "exp2", "exp2", lambda g, y, x: g * y * math.log(2), doc="The power `2 ** x`."
)
erf: Elemwise = _libm(
    "erf", "erf", lambda g, y, x: g * ERF_SLOPE * exp(-x * x), doc="The error function."
)
erfc: Elemwise = _libm(
    "erfc",
    "erfc",
    lambda g, y, x: g * -ERF_SLOPE * exp(-x * x),
    doc="The complementary error function `1 - erf(x)`, accurate also for large `x`.",
)
gamma: Elemwise = _libm(
    "gamma", "tgamma", lambda g, y, x: g * y * psi(x), doc="The gamma function."
)
gammaln: Elemwise = _libm(
    "gammaln", "lgamma", lambda g, y, x: g * psi(x), doc="The logarithm of `abs(gamma(x))`."
)

erfinv: Elemwise = _in_float64(
    "erfinv",
    from_scipy("erfinv"),
    special.erfinv,
    lambda g, y, x: g * exp(y * y) / ERF_SLOPE,
    doc="The inverse of `erf`, for `x` from -1 to 1.",
)
erfcinv: Elemwise = _in_float64(
    "erfcinv",
    from_scipy("erfcinv"),
    special.erfcinv,
    lambda g, y, x: g * exp(y * y) / -ERF_SLOPE,
    doc="The inverse of `erfc`, for `x` from 0 to 2.",
)
erfcx: Elemwise = _in_float64(
    "erfcx",
    from_scipy("erfcx"),
    special.erfcx,
    lambda g, y, x: g * (2 * x * y - ERF_SLOPE),
    doc="The scaled complementary error function `exp(x * x) * erfc(x)`.",
)
psi: Elemwise = _in_float64(
    "psi",
    from_scipy("psi"),
    special.psi,
    lambda g, y, x: g * tri_gamma(x),
    doc="The digamma function, which is the derivative of `gammaln`.",
)
tri_gamma: Elemwise = _in_float64(
    "tri_gamma",
    partial(from_scipy("polygamma"), np.int8(1)),
    special.tri_gamma,
    _no_derivative,
    doc="The derivative of `psi`, which cannot itself be differentiated here.",
)
j0: Elemwise = _in_float64(
    "j0",
    from_scipy("j0"),
    partial(scalar.apply, "j0"),
    lambda g, y, x: -g * j1(x),
    doc="The Bessel function of the first kind, of order 0.",
)
j1: Elemwise = _in_float64(
    "j1",
    from_scipy("j1"),
    partial(scalar.apply, "j1"),
    lambda g, y, x: g * switch(eq(x, 0), 0.5, j0(x) - y / x),
    doc="The Bessel function of the first kind, of order 1.",
)
