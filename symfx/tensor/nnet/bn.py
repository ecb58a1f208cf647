"""Batch normalisation.

`axes` are those of the statistics: a tuple, "per-activation" for axis 0, or "spatial" for all but
axis 1. Parameters and statistics have the other axes, or all with length 1 for these.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.util.checks import check_choice

__all__ = ["batch_normalization_test", "batch_normalization_train"]


class _Layout:
    def __init__(self, function: str, inputs: Any, axes: Any) -> None:
        self.function, self.x = function, as_variable(inputs)
        if isinstance(axes, str):
            check_choice("axes, unless it is a tuple,", axes, ("per-activation", "spatial"))
            axes = [0, *range(2, self.x.ndim)] if axes == "spatial" else 0
        self.axes = ops.normal_axes(axes, self.x.ndim)
        self.shape = [1 if a in self.axes else n for a, n in enumerate(ops.lengths(self.x))]

    def spread(self, name: str, value: Any) -> Variable:
        """A parameter, with all the axes of the inputs."""
        p = as_variable(value)
        p = ops.restore_axes(p, self.axes) if p.ndim == self.x.ndim - len(self.axes) else p
        return ops.SpecifyShape(ValueError, f"{self.function}: {name}")(p, self.shape)

    def like(self, model: Any, statistic: Variable) -> Variable:
        return statistic if as_variable(model).ndim == self.x.ndim else statistic.squeeze(self.axes)


@dataclass(frozen=True)
class _Gradients:
    """Those of `out`, in two passes over the data, where the chain rule would take four."""

    axes: tuple[int, ...]
    epsilon: float

    def terms(self, x: Variable) -> Variable:
        return ops.product_of([x.shape[axis] for axis in self.axes])

    def statistics(self, x: Variable) -> tuple[Variable, Variable, Variable]:
        mean = x.mean(self.axes, keepdims=True)
        var = ops.sqr(x - mean).mean(self.axes, keepdims=True)
        return mean, var, ops.inv(ops.sqrt(var + self.epsilon))

    def __call__(self, x: Variable, gamma: Variable, beta: Variable, g: Variable) -> list[Variable]:
        (mean, _, invstd), m = self.statistics(x), self.terms(x)
        total, slope = (t.sum(self.axes, keepdims=True) for t in (g, g * (x - mean)))
        centred = g - total / m - (x - mean) * (slope * invstd * invstd / m)
        return [centred * (gamma * invstd), slope * invstd, total]


def batch_normalization_train(
    inputs: Any,
    gamma: Any,
    beta: Any,
    axes: Any = "per-activation",
    epsilon: float = 1e-4,
    running_average_factor: Any = 0.1,
    running_mean: Any = None,
    running_var: Any = None,
) -> tuple[Variable, ...]:
    """`(out, mean, invstd)` by the batch's own statistics, then the new running values, if old
    ones are given. `invstd` is of the biased variance; the running variance is unbiased."""
    if (running_mean is None) != (running_var is None):
        raise ValueError("batch_normalization_train needs both running values, or neither")
    layout = _Layout("batch_normalization_train", inputs, axes)
    x, f, rule = layout.x, running_average_factor, _Gradients(layout.axes, epsilon)
    (mean, var, invstd), m = rule.statistics(x), rule.terms(x)
    scale, shift = layout.spread("gamma", gamma), layout.spread("beta", beta)
    out = ops.WithGradient(rule)((x - mean) * (invstd * scale) + shift, x, scale, shift)
    results = [out, layout.like(gamma, mean), layout.like(gamma, invstd)]
    running = ("running_mean", running_mean, mean), ("running_var", running_var, var * m / (m - 1))
    for name, old, new in running if running_mean is not None else ():
        results.append(layout.like(old, (1 - f) * layout.spread(name, old) + f * new))
    return tuple(results)


def batch_normalization_test(
    inputs: Any,
    gamma: Any,
    beta: Any,
    mean: Any,
    var: Any,
    axes: Any = "per-activation",
    epsilon: float = 1e-4,
) -> Variable:
    """`(inputs - mean) / sqrt(var + epsilon) * gamma + beta`."""
    layout = _Layout("batch_normalization_test", inputs, axes)
    given = dict(gamma=gamma, beta=beta, mean=mean, var=var)
    gamma, beta, mean, var = (layout.spread(name, value) for name, value in given.items())
    return (layout.x - mean) * (gamma / ops.sqrt(var + epsilon)) + beta
