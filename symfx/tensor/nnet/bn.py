"""Batch normalisation.

`axes` are those of the statistics: a tuple, "per-activation" for axis 0, or "spatial" for all but
axis 1. Parameters and statistics have the other axes, or all with length 1 for these.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.ops import rounds_once
from symfx.util.checks import check_choice

__all__ = ["batch_normalization_test", "batch_normalization_train"]


class _Layout:
    """Converts the parameters and statistics of one call to and from the rank of its inputs."""

    def __init__(self, function: str, inputs: TensorLike, axes: str | Sequence[int]) -> None:
        self.function = function
        self.x = as_variable(inputs)
        if isinstance(axes, str):
            check_choice("axes, unless it is a tuple,", axes, ("per-activation", "spatial"))
            axes = [0, *range(2, self.x.ndim)] if axes == "spatial" else [0]
        self.axes = ops.normal_axes(axes, self.x.ndim)
        self.shape = [1 if axis in self.axes else n for axis, n in enumerate(ops.lengths(self.x))]

    def expanded(self, name: str, value: TensorLike) -> Variable:
        """Give a parameter all the axes of the inputs, and check its shape."""
        parameter = as_variable(value)
        if parameter.ndim == self.x.ndim - len(self.axes):
            parameter = ops.restore_axes(parameter, self.axes)
        return ops.SpecifyShape(ValueError, f"{self.function}: {name}")(parameter, self.shape)

    def like(self, model: TensorLike, statistic: Variable) -> Variable:
        """Give a statistic the rank in which the caller passed `model`."""
        return statistic if as_variable(model).ndim == self.x.ndim else statistic.squeeze(self.axes)


@dataclass(frozen=True)
class _Gradients:
    """The gradient rule of batch normalisation.

    It takes two passes over the data, where the chain rule would take four.
    """

    axes: tuple[int, ...]
    epsilon: float

    def terms(self, x: Variable) -> Variable:
        """The number of elements in each statistic."""
        return ops.product_of([x.shape[axis] for axis in self.axes])

    def statistics(self, x: Variable) -> tuple[Variable, Variable, Variable]:
        """The mean, the biased variance, and `1 / sqrt(var + epsilon)`."""
        mean = x.mean(self.axes, keepdims=True)
        var = ops.sqr(x - mean).mean(self.axes, keepdims=True)
        return mean, var, ops.inv(ops.sqrt(var + self.epsilon))

    def __call__(self, x: Variable, gamma: Variable, beta: Variable, g: Variable) -> list[Variable]:
        """The gradients of `x`, `gamma` and `beta`, given the gradient `g` of the output."""
        mean, _, invstd = self.statistics(x)
        count = self.terms(x)
        weighted = g * (x - mean)
        total = g.sum(self.axes, keepdims=True)
        slope = weighted.sum(self.axes, keepdims=True)
        centred = g - total / count - (x - mean) * (slope * invstd * invstd / count)
        return [centred * (gamma * invstd), slope * invstd, total]


@rounds_once
def batch_normalization_train(
    inputs: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    axes: str | Sequence[int] = "per-activation",
    epsilon: float = 1e-4,
    running_average_factor: Variable | float = 0.1,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
) -> tuple[Variable, ...]:
    """Normalise by the batch's own statistics: `out = (inputs - mean) * invstd * gamma + beta`.

    It returns `(out, mean, invstd)`, and then the new running mean and variance if old ones are
    given. `invstd` is of the biased variance; the running variance is unbiased. A single
    element has no variance, so it leaves the running one as it is.
    """
    if (running_mean is None) != (running_var is None):
        raise ValueError("batch_normalization_train needs both running values, or neither")
    layout = _Layout("batch_normalization_train", inputs, axes)
    x = layout.x
    rule = _Gradients(layout.axes, epsilon)
    mean, var, invstd = rule.statistics(x)
    count = rule.terms(x)
    scale = layout.expanded("gamma", gamma)
    shift = layout.expanded("beta", beta)
    out = ops.WithGradient(rule)((x - mean) * (invstd * scale) + shift, x, scale, shift)
    results = [out, layout.like(gamma, mean), layout.like(gamma, invstd)]
    unbiased_var = var * count / ops.maximum(count - 1, 1)

    def running_average(name: str, old: TensorLike, new: Variable) -> Variable:
        kept = (1 - running_average_factor) * layout.expanded(name, old)
        return layout.like(old, kept + running_average_factor * new)

    if running_mean is not None and running_var is not None:
        results.append(running_average("running_mean", running_mean, mean))
        new_var = running_average("running_var", running_var, unbiased_var)
        results.append(ops.switch(count > 1, new_var, running_var))
    return tuple(results)


@rounds_once
def batch_normalization_test(
    inputs: TensorLike,
    gamma: TensorLike,
    beta: TensorLike,
    mean: TensorLike,
    var: TensorLike,
    axes: str | Sequence[int] = "per-activation",
    epsilon: float = 1e-4,
) -> Variable:
    """Normalise by given statistics: `(inputs - mean) / sqrt(var + epsilon) * gamma + beta`."""
    layout = _Layout("batch_normalization_test", inputs, axes)
    gamma = layout.expanded("gamma", gamma)
    beta = layout.expanded("beta", beta)
    mean = layout.expanded("mean", mean)
    var = layout.expanded("var", var)
    return (layout.x - mean) * (gamma / ops.sqrt(var + epsilon)) + beta
