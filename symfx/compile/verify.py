"""Checking a gradient against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symfx.compile.functions import function
from symfx.gradient import grad
from symfx.graph import TensorType, Variable
from symfx.util.dtypes import Array


class GradientError(AssertionError):
    """A symbolic gradient disagrees with finite differences."""


def verify_grad(
    fun: Callable[..., Variable],
    pt: Sequence[Any],
    n_tests: int = 2,
    rng: Any = None,
    eps: float | None = None,
    abs_tol: float | None = None,
    rel_tol: float | None = None,
    device: str = "numpy",
) -> None:
    """Raise GradientError unless the gradient of `fun` at `pt` matches central differences.

    `fun` takes one variable for each array of `pt`, and its result is projected on `n_tests`
    random directions. Integer arrays are held fixed. An element fails if it is beyond both
    tolerances, which default to 1e-5 if every array is float64 and otherwise to 1e-2.
    """
    point = [np.array(value, order="C") for value in pt]
    inputs = [TensorType(a.dtype, [None] * a.ndim)(f"input {i}") for i, a in enumerate(point)]
    floats = [i for i, a in enumerate(point) if a.dtype.kind == "f"]
    if not floats:
        raise TypeError("verify_grad needs at least one array of floats")
    output = fun(*inputs)
    if not isinstance(output, Variable):
        raise TypeError(f"verify_grad needs a function that returns one variable, not {output!r}")
    is_double = output.dtype == "float64" and all(point[i].dtype == "float64" for i in floats)
    step = eps or (1e-6 if is_double else 2.0**-9)
    tolerance = 1e-5 if is_double else 1e-2
    abs_tol = tolerance if abs_tol is None else abs_tol
    rel_tol = tolerance if rel_tol is None else rel_tol
    rng = np.random.default_rng(0) if rng is None else rng

    direction = output.type("direction")
    wrt = [inputs[i] for i in floats]
    grads = grad(None, wrt, disconnected_inputs="ignore", known_grads={output: direction})
    options: dict[str, Any] = dict(device=device, on_unused_input="ignore", no_default_updates=True)
    forward = function(inputs, output, **options)
    backward = function([*inputs, direction], grads, **options)
    for _ in range(n_tests):
        weights = np.asarray(rng.uniform(0.5, 1.5, forward(*point).shape), output.dtype)
        for i, symbolic in zip(floats, backward(*point, weights), strict=True):
            if symbolic.shape != point[i].shape:
                raise GradientError(
                    f"the gradient of input {i} has shape {symbolic.shape}, not {point[i].shape}"
                )
            for at in np.ndindex(symbolic.shape):
                numeric = _slope(forward, point, weights, point[i], at, step)
                error = abs(symbolic[at] - numeric)
                if not (error <= abs_tol or error <= rel_tol * (abs(symbolic[at]) + abs(numeric))):
                    raise GradientError(
                        f"the gradient of input {i} at {at} is {symbolic[at]}, "
                        f"but finite differences give {numeric}"
                    )


def _slope(
    forward: Callable[..., Array],
    point: list[Array],
    weights: Array,
    array: Array,
    at: tuple[int, ...],
    step: float,
) -> float:
    """The central difference of the weighted output, in one element of one of the `point`'s arrays."""
    middle = array[at]

    def moved(sign: int) -> tuple[float, float]:
        array[at] = middle + sign * step * max(1, abs(middle))
        return float(array[at]), float((forward(*point).astype(float) * weights).sum())

    right, at_right = moved(1)
    left, at_left = moved(-1)
    array[at] = middle
    return float(np.float64(at_right - at_left) / (right - left))
