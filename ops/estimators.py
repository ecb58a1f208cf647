"""Rounding by hand, and the estimators of its gradient."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from symfx.formats import Format
from symfx.graph import TensorLike, Variable, as_variable
from symfx.util.checks import check_integer

from .base import normal_axes
from .casts import operands_of
from .elemwise import clip, gate
from .markers import WithGradient
from .rounding import quantizer
from .views import sum_to

__all__ = ["custom_gradient", "quantize"]


def quantize(
    x: TensorLike, fmt: Format, seed: int | None = None, *, scale: TensorLike | None = None
) -> Variable:
    """Round `x` to a format, with a straight-through gradient.

    A DynamicFixed keeps its initial range here; `mark` makes a site whose range moves.
    Stochastic rounding follows `seed`; by default, that of the function's precision, or 0.

    With a `scale`, which broadcasts, the result is `scale * round(x / scale)`, and saturates. Both
    then get the gradients of LSQ (Esser et al.); `grad_scale` gives the scale's its usual factor.
    """
    if not isinstance(fmt, Format):
        raise TypeError(f"quantize needs a format such as sx.Fixed(8, 4), not {fmt!r}")
    if seed is not None:
        check_integer("the seed", seed, 0, 2**64 - 1)
    x = as_variable(x)
    for rule in fmt.scales:
        normal_axes(rule.axis, max(x.ndim, 1))
    if scale is None:
        return quantizer(x, fmt, seed)
    if fmt.scales:
        raise ValueError(f"{fmt} finds its own scales, so it cannot take a learned one")
    x, scale = operands_of(x, scale)
    ratio = x / scale
    element = quantizer(clip(ratio, *fmt.value_bounds), fmt, seed)
    rule_of_lsq = _LearnedStep(*fmt.value_bounds)
    return WithGradient(rule_of_lsq)(scale * element, x, scale, ratio, element)


@dataclass(frozen=True)
class _LearnedStep:
    """LSQ's gradients, for elements from `low` to `high`. Those at either end count as saturated."""

    low: float
    high: float

    def __call__(
        self, x: Variable, scale: Variable, ratio: Variable, element: Variable, g: Variable
    ) -> list[Variable | None]:
        is_inside = (ratio > self.low) & (ratio < self.high)
        slope = element - gate(is_inside, ratio)
        return [sum_to(gate(is_inside, g), x.shape), sum_to(g * slope, scale.shape), None, None]


def custom_gradient(
    forward: Callable[..., TensorLike], backward: Callable[..., Any]
) -> Callable[..., Variable]:
    """Make a function of tensors with the value of `forward(*inputs)`, and gradients of your own.

    `backward(*inputs, g)` returns the gradient of each input, or None for zero, given the result's.
    """
    if not (callable(forward) and callable(backward)):
        raise TypeError(f"custom_gradient needs two functions, not {forward!r} and {backward!r}")

    def call(*inputs: TensorLike) -> Variable:
        variables = [as_variable(x) for x in inputs]
        return WithGradient(backward)(forward(*variables), *variables)

    return call
