"""Checking a gradient against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symfx.compile.functions import function
from symfx.gradient import grad
from symfx.graph import TensorType, Variable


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
    double = output.dtype == "float64" and all(point[i].dtype == "float64" for i in floats)
    step, tolerance = (1e-6, 1e-5) if double else (2.0**-9, 1e-2)
    abs_tol, rel_tol = (tolerance if t is None else t for t in (abs_tol, rel_tol))
    rng = np.random.default_rng(0) if rng is None else rng

    direction = output.type("direction")
    grads = grad(None, [inputs[i] for i in floats], None, "ignore", {output: direction})
    options: dict[str, Any] = dict(device=device, on_unused_input="ignore", no_default_updates=True)
    forward, backward = (
        function(inputs, output, **options),
        function([*inputs, direction], grads, **options),
    )
    for _ in range(n_tests):
        weights = np.asarray(rng.uniform(0.5, 1.5, forward(*point).shape), output.dtype)
        for i, symbolic in zip(floats, backward(*point, weights), strict=True):
            if symbolic.shape != point[i].shape:
                raise GradientError(
                    f"the gradient of input {i} has shape {symbolic.shape}, not {point[i].shape}"
                )
            for at in np.ndindex(symbolic.shape):
                numeric = _slope(forward, point, weights, point[i], at, eps or step)
                error = abs(symbolic[at] - numeric)
                if not (error <= abs_tol or error <= rel_tol * (abs(symbolic[at]) + abs(numeric))):
                    raise GradientError(
                        f"the gradient of input {i} at {at} is {symbolic[at]}, "
                        f"but finite differences give {numeric}"
                    )


def _slope(
    forward: Callable[..., Any], point: list[Any], weights: Any, array: Any, at: Any, step: float
) -> float:
    middle, ends = array[at], []
    for sign in (1, -1):
        array[at] = middle + sign * step * max(1, abs(middle))
        ends.append(((forward(*point).astype(float) * weights).sum(), float(array[at])))
    array[at] = middle
    return (ends[0][0] - ends[1][0]) / (ends[0][1] - ends[1][1])
