"""What all formats share."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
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


def to_integer(x: Scalar, rounding: str, noise: Scalar | None) -> Scalar:
    if rounding != "stochastic":
        return _DETERMINISTIC[rounding](x)
    assert noise is not None
    whole = apply("floor", abs(x))  # of the magnitude, so that the fraction is exact
    return apply("copysign", select(noise < abs(x) - whole, whole + 1, whole), x)


class Format:
    """A set of numbers and a way to round to it.

    A format of your own sets `bits` and `largest`, and defines `round`.
    """

    bits: int
    rounding: str = "even"
    largest: float = math.inf
    """The largest finite number. A value that reaches it counts as an overflow."""

    def round(self, x: Variable, *noise: Variable) -> Variable:
        """`x` rounded, by elementwise functions of `symfx.tensor`. If `rounding` is "stochastic",
        a second argument is uniform between 0 and 1."""
        raise NotImplementedError(f"{type(self).__name__} must define round(self, x)")

    @property
    def stochastic(self) -> bool:
        return self.rounding == "stochastic"

    @property
    def runtime_params(self) -> tuple[int, ...]:
        """Integers that may change while a model trains. `formula` gets their current values."""
        return ()

    @property
    def scales(self) -> tuple[ScaleRule, ...]:
        """The scales that rounding needs. `formula` gets them after the `runtime_params`."""
        return ()

    def formula(self, x: Scalar, *params: Scalar, noise: Scalar | None = None) -> Scalar:
        """`round` in the scalar IR, where the built-in formats are written."""
        values = {TensorType(v.dtype, [None])(): v for v in (x, noise) if v is not None}
        result = self.round(*values)
        if not isinstance(result, Variable):
            raise TypeError(f"{self}.round must return a symbolic tensor, not {result!r}")

        def value(v: Variable) -> Scalar:
            if isinstance(v, Constant) and not v.ndim:
                return const(v.data, v.dtype)
            if v not in values:
                raise TypeError(f"{self}.round may use only its arguments and numbers, not {v}")
            return values[v]

        for node in toposort([result]):
            if not hasattr(node.op, "formula"):
                raise TypeError(f"{self}.round must be elementwise, and {node.op} is not")
            values[node.outputs[0]] = node.op.formula(*map(value, node.inputs))
        return value(result).to(x.dtype)

    def limit(self, dtype: str, *params: Scalar) -> Scalar:
        """`largest`, at run time."""
        return const(min(self.largest, float(np.finfo(dtype).max)), dtype)

    def largest_for(self, *params: Array) -> Array:
        """`largest`, for these values of the run-time parameters and the scales."""
        return np.array(self.largest)

    def encode(self, rounded: Array, *params: Array) -> tuple[Array, Any]:
        """The integers that hardware would hold for values of this format, and their scale."""
        raise TypeError(f"{self} has no integer codes")

    def __str__(self) -> str:
        return type(self).__name__


def container(bits: int, signed: bool) -> str:
    return f"{'int' if signed else 'uint'}{max(8, 1 << (bits - 1).bit_length())}"


def described(format: Any, *shown: str) -> str:
    """As it would be written: the `shown` fields, then the others that are not at their defaults."""
    parts = [str(getattr(format, name)) for name in shown]
    for field in dataclasses.fields(format):
        if field.name not in shown and (value := getattr(format, field.name)) != field.default:
            parts.append(f"{field.name}={value!r}")
    return f"{type(format).__name__}({', '.join(parts)})"
