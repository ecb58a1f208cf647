"""The base class of number formats, and the helpers that they share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from symfx.formats.scale_rules import ScaleRule
from symfx.graph import Constant, TensorType, Variable, toposort
from symfx.ir.elementary import round_away
from symfx.ir.scalar import Scalar, apply, const, select
from symfx.util.dtypes import Array

_DETERMINISTIC: dict[str, Callable[[Scalar], Scalar]] = {
    "even": partial(apply, "rint"),
    "away": round_away,
    "zero": partial(apply, "trunc"),
    "up": partial(apply, "ceil"),
    "down": partial(apply, "floor"),
}
ROUNDINGS = (*_DETERMINISTIC, "stochastic")
"""The ways to round. "even" and "away" round to the nearest value, and say where a tie goes."""


def to_integer(x: Scalar, rounding: str, noise: Scalar | None) -> Scalar:
    """Round a float to a whole number. Stochastic rounding needs `noise`, uniform from 0 to 1."""
    if rounding != "stochastic":
        return _DETERMINISTIC[rounding](x)
    assert noise is not None
    whole = apply("floor", abs(x))  # The magnitude is rounded, so that the fraction is exact.
    return apply("copysign", select(noise < abs(x) - whole, whole + 1, whole), x)


def translated(result: Variable, arguments: Mapping[Variable, Scalar], what: str) -> Scalar:
    """An elementwise graph in the scalar IR. `what` names the user's function that has built it."""
    values = dict(arguments)

    def value(v: Variable) -> Scalar:
        if isinstance(v, Constant) and not v.ndim:
            return const(v.data, v.dtype)
        if v not in values:
            raise TypeError(f"{what} may use only its arguments and numbers, not {v}")
        return values[v]

    for node in toposort([result]):
        if not hasattr(node.op, "formula"):
            raise TypeError(f"{what} must be elementwise, and {node.op} is not")
        values[node.outputs[0]] = node.op.formula(*map(value, node.inputs))
    return value(result)


class Format:
    """A set of numbers and a way to round to it.

    A format of your own sets `bits` and `largest`, and defines `round`.
    """

    bits: int
    """The width of one number, with its sign."""

    rounding: str = "even"
    """One of `ROUNDINGS`."""

    largest: float = math.inf
    """The largest finite number. A value that reaches it counts as an overflow."""

    def round(self, x: Variable, *noise: Variable) -> Variable:
        """Round `x` to this format, using only elementwise functions of `symfx.tensor`.

        If `rounding` is "stochastic", a second argument is uniform between 0 and 1.
        """
        raise NotImplementedError(f"{type(self).__name__} must define round(self, x)")

    @property
    def stochastic(self) -> bool:
        """Whether rounding is stochastic, and so needs noise."""
        return self.rounding == "stochastic"

    @property
    def value_bounds(self) -> tuple[float, float]:
        """The least finite number and the greatest."""
        return -self.largest, self.largest

    @property
    def rounding_cost(self) -> int:
        """Roughly how many scalar operations rounding takes."""
        return 10

    @property
    def runtime_params(self) -> tuple[int, ...]:
        """The initial values of the integers that may change while a model trains, such as a range.

        `formula` gets their current values.
        """
        return ()

    @property
    def scales(self) -> tuple[ScaleRule, ...]:
        """The scales that rounding needs. `formula` gets them after the `runtime_params`."""
        return ()

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        """Round one element in the scalar IR, given the run-time parameters and the scales.

        The built-in formats define this method. By default it translates what `round` builds.
        """
        values = {TensorType(v.dtype, [None])(): v for v in (x, noise) if v is not None}
        result = self.round(*values)
        if not isinstance(result, Variable):
            raise TypeError(f"{self}.round must return a symbolic tensor, not {result!r}")
        return translated(result, values, f"{self}.round").to(x.dtype)

    def limit(self, dtype: str, *params: Scalar) -> Scalar:
        """The magnitude from which a value of `dtype` counts as an overflow, in the scalar IR."""
        return const(min(self.largest, float(np.finfo(dtype).max)), dtype)

    def largest_for(self, *params: Array) -> Array:
        """The largest finite number, for these values of the run-time parameters and the scales."""
        return np.array(self.largest)

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, Any]:
        """The integers that hardware would hold for values of this format, and their scale.

        The scale is a float, or an array if the format has `scales`.
        """
        raise TypeError(f"{self} has no integer codes")

    def __str__(self) -> str:
        return type(self).__name__


def integer_dtype(bits: int, signed: bool) -> str:
    """The narrowest integer dtype that holds a code of `bits`."""
    width = max(8, 1 << (bits - 1).bit_length())
    return f"int{width}" if signed else f"uint{width}"


def with_fields(format: Any, **changes: object) -> Format:
    """Copy a format that is a dataclass, with some fields changed."""
    changed: Format = dataclasses.replace(format, **changes)
    return changed


def described(format: Any, *shown: str) -> str:
    """Write a dataclass as a call: the `shown` fields, then the others that are not at default."""
    parts = [str(getattr(format, name)) for name in shown]
    for field in dataclasses.fields(format):
        value = getattr(format, field.name)
        if field.name not in shown and value != field.default:
            parts.append(f"{field.name}={value if isinstance(value, Format) else repr(value)}")
    return f"{type(format).__name__}({', '.join(parts)})"
