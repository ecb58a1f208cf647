"""Learning rules, constraints and schedules.

A rule takes a scalar loss or a list of gradients, and the parameters. It returns a dict of updates
for `function`. A learning rate is a number, a symbolic scalar, or a list with one per parameter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from symfx import ops
from symfx.gradient import grad
from symfx.graph import Variable, as_variable
from symfx.graph.shared import SharedVariable, shared
from symfx.tensor.random import RandomStreams

__all__ = [
    "adam", "exponential_schedule", "linear_schedule", "max_norm", "momentum", "nesterov",
    "rmsprop", "sarprop", "sgd",
]  # fmt: skip

Updates = dict[SharedVariable, Variable]
Terms = list[tuple[SharedVariable, Variable, Any]]


def _terms(loss_or_grads: Any, params: Sequence[SharedVariable], rate: Any) -> Terms:
    """Each parameter with its gradient and its learning rate."""
    params = list(params)
    for p in params:
        if not isinstance(p, SharedVariable):
            raise TypeError(f"parameters must be shared variables, not {p!r}")
    if len(set(params)) < len(params):
        raise ValueError(f"a parameter is listed twice in {params}")
    many = (list, tuple)
    grads = loss_or_grads if isinstance(loss_or_grads, many) else grad(loss_or_grads, params)
    rates = rate if isinstance(rate, many) else [rate] * len(params)
    for what, items in (("gradients", grads), ("learning rates", rates)):
        if len(items) != len(params):
            raise ValueError(f"there are {len(items)} {what} for {len(params)} parameters")
    return list(zip(params, grads, rates, strict=True))


def _state(p: SharedVariable, what: str, start: float = 0) -> SharedVariable:
    value = np.full_like(p.get_value(), start)
    return shared(value, f"{p.name or 'param'}.{what}", broadcastable=p.broadcastable)


def sgd(loss_or_grads: Any, params: Sequence[SharedVariable], learning_rate: Any = 0.01) -> Updates:
    """`p -= learning_rate * g`"""
    return {p: p - rate * g for p, g, rate in _terms(loss_or_grads, params, learning_rate)}


def momentum(
    loss_or_grads: Any,
    params: Sequence[SharedVariable],
    learning_rate: Any = 0.01,
    momentum: Any = 0.9,
) -> Updates:
    """`v = momentum * v - learning_rate * g`, then `p += v`. Each `v` starts at zero."""
    return _with_velocity(_terms(loss_or_grads, params, learning_rate), momentum, ahead=False)


def nesterov(
    loss_or_grads: Any,
    params: Sequence[SharedVariable],
    learning_rate: Any = 0.01,
    momentum: Any = 0.9,
) -> Updates:
    """`v = momentum * v - learning_rate * g`, then `p += momentum * v - learning_rate * g`."""
    return _with_velocity(_terms(loss_or_grads, params, learning_rate), momentum, ahead=True)


def _with_velocity(terms: Terms, momentum: Any, ahead: bool) -> Updates:
    updates: Updates = {}
    for p, g, rate in terms:
        velocity = _state(p, "velocity")
        new = updates[velocity] = ops.cast(momentum * velocity - rate * g, p.dtype)
        updates[p] = p + (momentum * new - rate * g if ahead else new)
    return updates


def rmsprop(
    loss_or_grads: Any,
    params: Sequence[SharedVariable],
    learning_rate: Any = 0.001,
    rho: Any = 0.9,
    epsilon: float = 1e-8,
) -> Updates:
    """`v = rho * v + (1 - rho) * g**2`, then `p -= learning_rate * g / (sqrt(v) + epsilon)`."""
    updates: Updates = {}
    for p, g, rate in _terms(loss_or_grads, params, learning_rate):
        v = _state(p, "square")
        updates[v] = ops.cast(rho * v + (1 - rho) * g * g, p.dtype)
        updates[p] = p - rate * g / (ops.sqrt(updates[v]) + epsilon)
    return updates


def sarprop(
    loss_or_grads: Any,
    params: Sequence[SharedVariable],
    rng: RandomStreams | None = None,
    initial_step: float = 1e-4,
    increase: Any = 1.2,
    decrease: Any = 0.5,
    min_step: Any = 1e-7,
    max_step: Any = 0.01,
    max_noise: Any = 1.0,
    l1: Any = 0.0,
    l2: Any = 0.0,
) -> Updates:
    """Noisy Rprop, without annealing. Each weight has a step.

    Where the gradient keeps its sign, the step grows, and the weight moves by it, times a uniform
    draw below `max_noise` if there is an `rng`. Elsewhere the step shrinks, and the weight rests.
    Then each weight moves `l1` towards 0, and is multiplied by `1 - l2`.
    """
    updates: Updates = {}
    for p, g, _ in _terms(loss_or_grads, params, None):
        step, previous = _state(p, "step", initial_step), _state(p, "previous")
        agrees = ops.sgn(g) * ops.sgn(previous) > 0
        grown, shrunk = (
            ops.minimum(step * increase, max_step),
            ops.maximum(step * decrease, min_step),
        )
        updates[step], updates[previous] = ops.switch(agrees, grown, shrunk), as_variable(g)
        noise = 1 if rng is None else rng.uniform(p.shape, 0, max_noise, dtype=p.dtype)
        moved = p - ops.gate(agrees, ops.sgn(g) * grown * noise)
        updates[p] = (moved - ops.clip(moved, -l1, l1)) * (1 - l2)
    return updates


def adam(
    loss_or_grads: Any,
    params: Sequence[SharedVariable],
    learning_rate: Any = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
) -> Updates:
    """Kingma and Ba's rule: `p -= learning_rate * m / (sqrt(v) + epsilon)`, with `m` and `v` the
    running means of the gradient and of its square, corrected for starting at zero."""
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"adam: the betas must be at least 0 and below 1, not {beta1}, {beta2}")
    terms, updates = _terms(loss_or_grads, params, learning_rate), Updates()
    weights = shared(np.zeros(2, "float32"), "adam.weights")  # 1 - beta**steps, for each mean
    updates[weights] = weights + (1 - weights) * np.array([1 - beta1, 1 - beta2], "float32")
    for p, g, rate in terms:
        m, v = _state(p, "mean"), _state(p, "square")
        updates[m] = ops.cast(beta1 * m + (1 - beta1) * g, p.dtype)
        updates[v] = ops.cast(beta2 * v + (1 - beta2) * g * g, p.dtype)
        spread = ops.sqrt(updates[v] / updates[weights][1]) + epsilon
        updates[p] = p - updates[m] * (rate / updates[weights][0]) / spread
    return updates


def max_norm(w: Any, limit: Any, axis: Any = 0) -> Variable:
    """`w`, with each slice whose L2 norm over `axis` exceeds `limit` scaled down to it.

    The other slices are unchanged, bit for bit. For filters, use `axis=(1, 2, 3)`.
    """
    if not isinstance(limit, Variable) and not limit > 0:
        raise ValueError(f"max_norm: the limit must be positive, not {limit}")
    w = as_variable(w)
    norm = ops.sqrt(ops.sum(ops.sqr(w), axis, keepdims=True))
    return ops.cast(w * ops.switch(norm > limit, limit / norm, 1), w.dtype)


def _share(t: Any, length: float) -> Any:
    if not length > 0:
        raise ValueError(f"a schedule's length must be positive, not {length}")
    return ops.minimum(t / length, 1) if isinstance(t, Variable) else min(t / length, 1)


def linear_schedule(t: Any, start: float, end: float, length: float) -> Any:
    """From `start` at `t = 0` to `end` at `length`, and constant after. `t` may be symbolic.

    >>> [linear_schedule(epoch, 1.0, 0.5, 2) for epoch in range(4)]
    [1.0, 0.75, 0.5, 0.5]
    """
    share = _share(t, length)
    return start * (1 - share) + end * share


def exponential_schedule(t: Any, start: float, end: float, length: float) -> Any:
    """As `linear_schedule`, but by the same factor in each step."""
    if not (start > 0 and end > 0):
        raise ValueError(f"an exponential schedule needs positive ends, not {start} and {end}")
    return start * (end / start) ** _share(t, length)
