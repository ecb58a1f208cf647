"""Attention, with masks and rotary positions."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.graph.origin import scope
from symfx.nn.modules import Linear, Module, Seed
from symfx.ops import rounds_once
from symfx.util.checks import check_integer


@rounds_once
def attention(
    queries: TensorLike,
    keys: TensorLike,
    values: TensorLike,
    mask: TensorLike | None = None,
    causal: bool = False,
    scale: TensorLike | None = None,
    drop: Callable[[Variable], Variable] | None = None,
) -> Variable:
    """`softmax(queries @ keys.T / sqrt(D)) @ values`, of `(..., L, D)`, `(..., S, D)` and `(..., S, E)`.

    `mask` broadcasts to `(..., L, S)`. A boolean one is true where a query may look, and any other
    is added to the scores. With `causal`, query `i` sees the keys up to `i`. A query that may see
    no key gives zeros. `scale` takes the place of `1 / sqrt(D)`, and `drop` is applied to the
    result of the softmax, as dropout is.
    """
    q, k, v = map(ops.as_float, (queries, keys, values))
    if not q.ndim == k.ndim == v.ndim >= 2:
        raise TypeError(
            f"attention needs matrices or stacks of one rank, not {q.type}, {k.type} and {v.type}"
        )
    *_, length, depth = ops.lengths(q)
    scores = ops.matmul(q, k.swapaxes(-1, -2))
    scores = scores / ops.sqrt(depth.astype(q.dtype)) if scale is None else scores * scale
    if causal:
        is_past = ops.shape_padright(ops.arange(length)) >= ops.arange(k.shape[-2])
        scores = ops.switch(is_past, scores, -math.inf)
    shares = ops.softmax(scores) if mask is None else _masked_softmax(scores, as_variable(mask))
    return ops.matmul(shares if drop is None else drop(shares), v)


def _masked_softmax(scores: Variable, mask: Variable) -> Variable:
    """The softmax of what the mask leaves of each row, or zeros if that is nothing."""
    if mask.dtype == "bool":
        scores = ops.switch(mask, scores, -math.inf)
    elif mask.dtype.startswith("float"):
        scores += mask
    else:
        raise TypeError(f"attention's mask must be boolean, or floats to add; not {mask.type}")
    return softmax_or_zeros(scores, scores.ndim - 1)


def softmax_or_zeros(scores: Variable, axis: int) -> Variable:
    """The softmax along an axis, or zeros where all its scores are minus infinity."""
    sees = ops.neq(scores, -math.inf).any(axis, keepdims=True)
    return ops.gate(sees, ops.Softmax(axis)(ops.gate(sees, scores)))


@rounds_once
def rotary(x: TensorLike, positions: TensorLike | None = None, base: float = 10_000.0) -> Variable:
    """Rotary positions (Su et al.) for `(..., L, D)`, where `D` is even.

    Elements `i` and `i + D / 2` turn as a pair, by the angle `position * base**(-2 * i / D)`.
    `positions` broadcasts to `(..., L)`, and by default counts from 0.
    """
    x = ops.as_float(x)
    if x.ndim < 2 or (x.type.shape[-1] or 0) % 2:
        raise TypeError(f"rotary needs (..., L, D) with an even D, not {x.type}")
    *leading, length, depth = ops.lengths(x)
    pairs = ops.reshape(x, [*leading, length, 2, depth // 2])
    places = ops.arange(length) if positions is None else as_variable(positions)
    exponents = ops.arange(depth // 2).astype(x.dtype) * 2 / depth.astype(x.dtype)
    angles = ops.shape_padright(places.astype(x.dtype)) * ops.exp(exponents * -math.log(base))
    cos, sin = (ops.shape_padaxis(f(angles), -2) for f in (ops.cos, ops.sin))
    signs = np.array([[-1], [1]], x.dtype)
    return ops.reshape(pairs * cos + pairs[..., ::-1, :] * (sin * signs), x.shape)


class SelfAttention(Module):
    """Attention of `(B, L, width)` to itself in several `heads`, with the layers `q`, `k`, `v` and `out`.

    Its products without a weight lie in the scope `name`. `mask` broadcasts to `(B, heads, L, L)`.
    """

    def __init__(
        self,
        name: str,
        width: int,
        heads: int,
        rng: Seed = None,
        causal: bool = False,
        rotary: bool = False,
        bias: bool = True,
    ) -> None:
        check_integer("heads", heads, 1, 2**31)
        if width % (2 * heads if rotary else heads):
            kind = "of an even width" if rotary else "of equal width"
            raise ValueError(
                f"{name}: a width of {width} does not divide into {heads} heads {kind}"
            )
        rng = np.random.default_rng(rng)
        self.q, self.k, self.v, self.out = (
            Linear(f"{name}.{part}", width, width, rng, bias) for part in ("q", "k", "v", "out")
        )
        self.name, self.heads, self.depth = name, heads, width // heads
        self.causal, self.rotary = causal, rotary

    def __call__(self, x: TensorLike, mask: TensorLike | None = None) -> Variable:
        x = as_variable(x)
        *leading, _ = ops.lengths(x)
        q, k, v = (
            ops.reshape(layer(x), [*leading, self.heads, self.depth]).swapaxes(-2, -3)
            for layer in (self.q, self.k, self.v)
        )
        if self.rotary:
            q, k = rotary(q), rotary(k)
        with scope(self.name):
            attended = attention(q, k, v, mask, self.causal)
        return self.out(ops.reshape(attended.swapaxes(-2, -3), x.shape))
