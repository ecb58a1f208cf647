"""The rarer elementwise functions: inverse trigonometric, hyperbolic and special ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from symfx.ir import scalar, special
from symfx.ir.scalar import Scalar, from_scipy

from .elemwise import Elemwise, eq, exp, sqrt, switch

__all__ = [
    "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "cosh", "erf", "erfc",
    "erfcinv", "erfcx", "erfinv", "exp2", "gamma", "gammaln", "j0", "j1", "psi", "sinh",
    "tri_gamma",
]  # fmt: skip

BELL = 2 / math.sqrt(math.pi)  # the slope of erf at 0


def _libm(name: str, in_c: str, derivative: Callable[..., Any], arity: int = 1) -> Elemwise:
    lower = partial(scalar.apply, in_c)
    return Elemwise(name, scalar.NUMPY[in_c], lower, derivative, "float", arity, 30)


def _in_float64(
    name: str,
    numpy: Callable[..., Any],
    lower: Callable[..., Scalar],
    derivative: Callable[..., Any],
) -> Elemwise:
    return Elemwise(
        name,
        lambda x: numpy(x.astype("float64")),
        lambda x: lower(x.to("float64")).to(x.dtype),
        derivative,
        "float",
        operations=100,
    )


def _arctan2_derivative(g: Any, y: Any, a: Any, b: Any) -> Any:
    return g * b / (a * a + b * b), -g * a / (a * a + b * b)


def _no_derivative(*_: Any) -> Any:
    raise NotImplementedError("the gradient of tri_gamma is not implemented")


arcsin = _libm("arcsin", "asin", lambda g, y, x: g / sqrt(1 - x * x))
arccos = _libm("arccos", "acos", lambda g, y, x: -g / sqrt(1 - x * x))
arctan = _libm("arctan", "atan", lambda g, y, x: g / (1 + x * x))
arctan2 = _libm("arctan2", "atan2", _arctan2_derivative, arity=2)
sinh: Elemwise = _libm("sinh", "sinh", lambda g, y, x: g * cosh(x))
cosh: Elemwise = _libm("cosh", "cosh", lambda g, y, x: g * sinh(x))
arcsinh = _libm("arcsinh", "asinh", lambda g, y, x: g / sqrt(x * x + 1))
arccosh = _libm("arccosh", "acosh", lambda g, y, x: g / sqrt(x * x - 1))
arctanh = _libm("arctanh", "atanh", lambda g, y, x: g / (1 - x * x))
exp2 = _libm("exp2", "exp2", lambda g, y, x: g * y * math.log(2))
erf = _libm("erf", "erf", lambda g, y, x: g * BELL * exp(-x * x))
erfc = _libm("erfc", "erfc", lambda g, y, x: g * -BELL * exp(-x * x))
gamma: Elemwise = _libm("gamma", "tgamma", lambda g, y, x: g * y * psi(x))
gammaln: Elemwise = _libm("gammaln", "lgamma", lambda g, y, x: g * psi(x))

erfinv = _in_float64(
    "erfinv", from_scipy("erfinv"), special.erfinv, lambda g, y, x: g * exp(y * y) / BELL
)
erfcinv = _in_float64(
    "erfcinv", from_scipy("erfcinv"), special.erfcinv, lambda g, y, x: g * exp(y * y) / -BELL
)
erfcx = _in_float64(
    "erfcx", from_scipy("erfcx"), special.erfcx, lambda g, y, x: g * (2 * x * y - BELL)
)
psi: Elemwise = _in_float64("psi", from_scipy("psi"), special.psi, lambda g, y, x: g * tri_gamma(x))
tri_gamma: Elemwise = _in_float64(
    "tri_gamma", partial(from_scipy("polygamma"), np.int8(1)), special.tri_gamma, _no_derivative
)
j0: Elemwise = _in_float64(
    "j0", from_scipy("j0"), partial(scalar.apply, "j0"), lambda g, y, x: -g * j1(x)
)
j1: Elemwise = _in_float64(
    "j1",
    from_scipy("j1"),
    partial(scalar.apply, "j1"),
    lambda g, y, x: g * switch(eq(x, 0), 0.5, j0(x) - y / x),
)
