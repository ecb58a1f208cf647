"""Learning rules, constraints and schedules.

A rule takes a scalar loss or a list of gradients, and the parameters. It returns a dict of updates
for `function`. A learning rate is a number, a symbolic scalar, or a list with one per parameter.
A float16 parameter has its state in float32, and its step is computed in float32.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from symfx import ops
from symfx.formats import Format
from symfx.gradient import grad
from symfx.graph import TensorLike, Variable, as_variable
from symfx.graph.shared import SharedVariable, shared
from symfx.ops import rounds_once
from symfx.tensor.formulas import isfinite
from symfx.tensor.random import RandomStreams
from symfx.util.checks import check_integer

__all__ = [
    "LossScaler", "adam", "adamw", "clip_by_global_norm", "exponential_schedule", "linear_schedule",
    "max_norm", "momentum", "nesterov", "rmsprop", "sarprop", "sgd", "warmup_cosine_schedule",
]  # fmt: skip

Updates = dict[SharedVariable, Variable]
LossOrGradients = Variable | Sequence[Variable]
LearningRate = Variable | float | Sequence[Variable | float]
Terms = list[tuple[SharedVariable, Variable, Variable | float]]

Time = TypeVar("Time", float, Variable)
"""A schedule gives a number for a number, and a variable for a variable."""


def _terms(loss_or_grads: Any, params: Sequence[SharedVariable], rate: Any) -> Terms:
    """Each parameter with its gradient and its learning rate, neither of which is float16."""
    params = list(params)
    for p in params:
        if not isinstance(p, SharedVariable):
            raise TypeError(f"parameters must be shared variables, not {p!r}")
    if len(set(params)) < len(params):
        raise ValueError(f"a parameter is listed twice in {params}")
    has_gradients = isinstance(loss_or_grads, (list, tuple))
    grads = loss_or_grads if has_gradients else grad(loss_or_grads, params)
    rates = rate if isinstance(rate, (list, tuple)) else [rate] * len(params)
    if len(grads) != len(params):
        raise ValueError(f"there are {len(grads)} gradients for {len(params)} parameters")
    if len(rates) != len(params):
        raise ValueError(f"there are {len(rates)} learning rates for {len(params)} parameters")
    return list(zip(params, map(ops.widened, grads), map(ops.widened, rates), strict=True))


def _state(p: SharedVariable, what: str, start: float = 0) -> SharedVariable:
    """Make a shared variable like `p`, in which a rule keeps something for each weight."""
    value = np.full_like(ops.widened(p.get_value()), start)
    return shared(value, f"{p.name or 'param'}.{what}", broadcastable=p.broadcastable)


def _rounded(updates: Updates) -> Updates:
    """Round the new value of each float16 parameter, which has been computed in float32."""
    return {x: new.astype(x.dtype) if x.dtype == "float16" else new for x, new in updates.items()}


def sgd(
    loss_or_grads: LossOrGradients,
    params: Sequence[SharedVariable],
    learning_rate: LearningRate = 0.01,
) -> Updates:
    """Plain gradient descent: `p -= learning_rate * g`."""
    return _rounded(
        {p: p - rate * g for p, g, rate in _terms(loss_or_grads, params, learning_rate)}
    )


def momentum(
    loss_or_grads: LossOrGradients,
    params: Sequence[SharedVariable],
    learning_rate: LearningRate = 0.01,
    momentum: Variable | float = 0.9,
) -> Updates:
    """Gradient descent with classical momentum.

    `v = momentum * v - learning_rate * g`, then `p += v`. Each velocity `v` starts at zero.
    """
    return _with_velocity(_terms(loss_or_grads, params, learning_rate), momentum, look_ahead=False)


def nesterov(
    loss_or_grads: LossOrGradients,
    params: Sequence[SharedVariable],
    learning_rate: LearningRate = 0.01,
    momentum: Variable | float = 0.9,
) -> Updates:
    """Gradient descent with Nesterov's momentum.

    `v = momentum * v - learning_rate * g`, then `p += momentum * v - learning_rate * g`.
    """
    return _with_velocity(_terms(loss_or_grads, params, learning_rate), momentum, look_ahead=True)


def _with_velocity(terms: Terms, momentum: Variable | float, look_ahead: bool) -> Updates:
    """The updates of both rules with momentum. Nesterov's moves by the next velocity."""
    updates: Updates = {}
    for p, g, rate in terms:
        velocity = _state(p, "velocity")
        new_velocity = ops.cast(momentum * velocity - rate * g, velocity.dtype)
        step = momentum * new_velocity - rate * g if look_ahead else new_velocity
        updates[velocity] = new_velocity
        updates[p] = p + step
    return _rounded(updates)


def rmsprop(
    loss_or_grads: LossOrGradients,
    params: Sequence[SharedVariable],
    learning_rate: LearningRate = 0.001,
    rho: Variable | float = 0.9,
    epsilon: float = 1e-8,
) -> Updates:
    """RMSProp, which divides each gradient by the root of a running mean of its square.

    `v = rho * v + (1 - rho) * g**2`, then `p -= learning_rate * g / (sqrt(v) + epsilon)`.
    """
    updates: Updates = {}
    for p, g, rate in _terms(loss_or_grads, params, learning_rate):
        v = _state(p, "square")
        updates[v] = ops.cast(rho * v + (1 - rho) * g * g, v.dtype)
        updates[p] = p - rate * g / (ops.sqrt(updates[v]) + epsilon)
    return _rounded(updates)


def sarprop(
    loss_or_grads: LossOrGradients,
    params: Sequence[SharedVariable],
    rng: RandomStreams | None = None,
    initial_step: float = 1e-4,
    increase: Variable | float = 1.2,
    decrease: Variable | float = 0.5,
    min_step: Variable | float = 1e-7,
    max_step: Variable | float = 0.01,
    max_noise: Variable | float = 1.0,
    l1: Variable | float = 0.0,
    l2: Variable | float = 0.0,
) -> Updates:
    """SARPROP without annealing: a noisy Rprop, in which each weight has a step size of its own.

    Where the gradient keeps its sign, the step grows, and the weight moves by it, times a uniform
    draw below `max_noise` if there is an `rng`. Elsewhere the step shrinks, and the weight rests.
    Then each weight moves `l1` towards 0, and is multiplied by `1 - l2`.
    """
    updates: Updates = {}
    for p, g, _ in _terms(loss_or_grads, params, rate=0):
        step = _state(p, "step", initial_step)
        previous = _state(p, "previous")
        agrees = ops.sgn(g) * ops.sgn(previous) > 0
        grown = ops.minimum(step * increase, max_step)
        shrunk = ops.maximum(step * decrease, min_step)
        updates[step] = ops.switch(agrees, grown, shrunk)
        updates[previous] = as_variable(g)
        noise = 1 if rng is None else rng.uniform(p.shape, 0, max_noise, dtype=step.dtype)
        moved = p - ops.gate(agrees, ops.sgn(g) * grown * noise)
        updates[p] = (moved - ops.clip(moved, -l1, l1)) * (1 - l2)
    return _rounded(updates)


def adam(
    loss_or_grads: LossOrGradients,
    params: Sequence[SharedVariable],
    learning_rate: LearningRate = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
) -> Updates:
    """Adam (Kingma and Ba): `p -= learning_rate * m / (sqrt(v) + epsilon)`.

    `m` and `v` are the running means of the gradient and of its square, corrected for starting at
    zero.
    """
    return adamw(loss_or_grads, params, learning_rate, beta1, beta2, epsilon, weight_decay=0)


def adamw(
    loss_or_grads: LossOrGradients,
    params: Sequence[SharedVariable],
    learning_rate: LearningRate = 0.001,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float | Sequence[float] = 0.01,
    state: Format | tuple[Format | None, Format | None] | None = None,
) -> Updates:
    """Adam with decoupled weight decay (Loshchilov and Hutter), which may be one for each parameter.

    Each step also takes `learning_rate * weight_decay * p` off `p`. `state` is the format in which
    `m` and `v` are stored, or one for each. A step uses them before they are rounded.
    """
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"adam: the betas must be at least 0 and below 1, not {beta1}, {beta2}")
    terms = _terms(loss_or_grads, params, learning_rate)
    decays = weight_decay if isinstance(weight_decay, Sequence) else [weight_decay] * len(terms)
    if len(decays) != len(terms):
        raise ValueError(f"there are {len(decays)} weight decays for {len(terms)} parameters")
    formats = state if isinstance(state, tuple) else (state, state)

    # The bias correction `1 - beta**steps` of each mean is itself the running mean of the number 1.
    corrections = shared(np.zeros(2, "float32"), "adam.weights")
    new_corrections = corrections + (1 - corrections) * np.array([1 - beta1, 1 - beta2], "float32")
    updates: Updates = {corrections: new_corrections}
    for (p, g, rate), decay in zip(terms, decays, strict=True):
        m = _state(p, "mean")
        v = _state(p, "square")
        new_m = ops.cast(beta1 * m + (1 - beta1) * g, m.dtype)
        new_v = ops.cast(beta2 * v + (1 - beta2) * g * g, v.dtype)
        for x, new, format in zip((m, v), (new_m, new_v), formats, strict=True):
            updates[x] = new if format is None else ops.quantize(new, format)
        denominator = ops.sqrt(new_v / new_corrections[1]) + epsilon
        decayed = ops.widened(p) * (1 - rate * decay) if decay else p
        updates[p] = decayed - new_m * (rate / new_corrections[0]) / denominator
    return _rounded(updates)


def clip_by_global_norm(
    grads: Sequence[Variable], limit: Variable | float
) -> tuple[list[Variable], Variable]:
    """Scale all gradients by one factor, so that their joint L2 norm is at most `limit`.

    It returns them, and the norm that they had. That is summed in float64, so as not to overflow.
    """
    if not isinstance(limit, Variable) and not limit > 0:
        raise ValueError(f"clip_by_global_norm: the limit must be positive, not {limit}")
    squares = [ops.sum(ops.sqr(ops.cast(g, "float64"))) for g in grads]
    norm = ops.sqrt(ops.add_all(ops.cast(0, "float64"), *squares))
    factor = ops.switch(norm > limit, limit / norm, 1)
    wide = [ops.widened(as_variable(g)) for g in grads]
    clipped = [x * factor.astype(x.dtype) for x in wide]
    return clipped, norm.astype(wide[0].dtype if wide else "floatX")


class LossScaler:
    """Dynamic loss scaling, which keeps small gradients from underflowing a narrow format.

    `gradients` differentiates the loss times `scale`, and divides again. `guarded` then skips each
    step in which one is not finite, and multiplies `scale` by `backoff`. After `interval` steps
    without that, it multiplies it by `growth`.
    """

    def __init__(
        self,
        scale: float = 2.0**16,
        interval: int = 2000,
        growth: float = 2.0,
        backoff: float = 0.5,
    ) -> None:
        check_integer("interval", interval, 1, 2**62)
        if not (0 < scale < math.inf and 0 < backoff <= 1 <= growth < math.inf):
            raise ValueError(
                "loss scaling needs a positive scale, and 0 < backoff <= 1 <= growth; "
                f"not {scale}, {backoff} and {growth}"
            )
        self.scale = shared(np.float32(scale), "loss_scale")
        self.good_steps = shared(np.int64(0), "loss_scale.good_steps")
        self.interval, self.growth, self.backoff = interval, growth, backoff
        self.is_finite: Variable | None = None
        """Whether the latest `gradients` are all finite, and so whether the step is taken."""

    def gradients(self, loss: Variable, params: Sequence[SharedVariable]) -> list[Variable]:
        """The gradients of the loss, computed at the current scale."""
        grads = [g / self.scale for g in grad(loss * self.scale, list(params))]
        self.is_finite = ops.stack([isfinite(g).all() for g in grads]).all()
        return grads

    def guarded(self, updates: Mapping[SharedVariable, Variable]) -> Updates:
        """Make some updates only if the latest `gradients` are finite, and add those of the scale."""
        if (is_finite := self.is_finite) is None:
            raise ValueError("guarded needs the gradients: call this scaler's gradients first")
        count = ops.switch(is_finite, self.good_steps + 1, 0)
        grown = self.scale * self.growth
        kept = ops.switch((count >= self.interval) & isfinite(grown), grown, self.scale)
        return {
            **{x: ops.switch(is_finite, new, x) for x, new in updates.items()},
            self.scale: ops.switch(is_finite, kept, self.scale * self.backoff),
            self.good_steps: count % self.interval,
        }


@rounds_once
def max_norm(
    w: TensorLike, limit: Variable | float, axis: int | Sequence[int] | None = 0
) -> Variable:
    """Scale down each slice of `w` whose L2 norm over `axis` exceeds `limit`, to that limit.

    The other slices are unchanged, bit for bit. For filters, use `axis=(1, 2, 3)`.
    """
    if not isinstance(limit, Variable) and not limit > 0:
        raise ValueError(f"max_norm: the limit must be positive, not {limit}")
    w = ops.as_float(w)
    norm = ops.sqrt(ops.sum(ops.sqr(w), axis, keepdims=True))
    return ops.cast(w * ops.switch(norm > limit, limit / norm, 1), w.dtype)


def _progress(t: Time, length: float) -> Time:
    """The share of a schedule that has passed, which is at most 1."""
    if not length > 0:
        raise ValueError(f"a schedule's length must be positive, not {length}")
    if isinstance(t, Variable):
        return ops.minimum(t / length, 1)
    return min(t / length, 1)


def linear_schedule(t: Time, start: float, end: float, length: float) -> Time:
    """A value that goes in a straight line from `start` at `t = 0` to `end` at `length`, and stays.

    `t` may be symbolic.

    >>> [linear_schedule(epoch, 1.0, 0.5, 2) for epoch in range(4)]
    [1.0, 0.75, 0.5, 0.5]
    """
    progress = _progress(t, length)
    return start * (1 - progress) + end * progress


def exponential_schedule(t: Time, start: float, end: float, length: float) -> Time:
    """A value like that of `linear_schedule`, but which changes by the same factor in each step."""
    if not (start > 0 and end > 0):
        raise ValueError(f"an exponential schedule needs positive ends, not {start} and {end}")
    factor: Time = (end / start) ** _progress(t, length)
    return start * factor


def warmup_cosine_schedule(
    t: Time, peak: float, warmup: float, length: float, end: float = 0.0
) -> Time:
    """A value that rises from 0 to `peak` at `warmup`, then falls as half a cosine to `end` at `length`.

    >>> [round(warmup_cosine_schedule(t, 1.0, 2, 4), 3) for t in range(6)]
    [0.0, 0.5, 1.0, 0.5, 0.0, 0.0]
    """
    if not 0 <= warmup < length:
        raise ValueError(f"the warm-up must be from 0 to below the length {length}, not {warmup}")
    rise = _progress(t, warmup) if warmup else 1
    angle = math.pi * _progress(t - warmup * rise, length - warmup)
    cosine = ops.cos(angle) if isinstance(angle, Variable) else math.cos(angle)
    return rise * (end + (peak - end) * (1 + cosine) / 2)
