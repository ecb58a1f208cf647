"""Matrix products, convolutions and attention. Each product stays one node, for a precision to find."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from symfx import ops
from symfx.graph import Variable
from symfx.nn.attending import attention
from symfx.tensor import arranging
from symfx.tensor.contractions import einsum
from symfx.tensor.random import RandomStreams
from symfx.torch.operators.random import dropout
from symfx.torch.operators.table import RuleTable, is_number, scaled
from symfx.torch.sizes import fixed

table = RuleTable()


def _stacked_alike(*tensors: Variable) -> list[Variable]:
    """Broadcast the axes before the last two against each other."""
    ndim = max(x.ndim for x in tensors)
    padded = [ops.shape_padleft(x, ndim - x.ndim) for x in tensors]
    stack = [
        next((x.shape[axis] for x in padded if x.type.shape[axis] != 1), 1)
        for axis in range(ndim - 2)
    ]
    are_alike = len({x.broadcastable[:-2] for x in padded}) == 1
    return [x if are_alike else ops.broadcast_to(x, [*stack, *x.shape[-2:]]) for x in padded]


@table("matmul mm bmm mv dot vdot")
def _matmul(a: Variable, b: Variable) -> Variable:
    if b.ndim <= 2:
        return ops.dot(a, b)
    if a.ndim == 1:
        return ops.dot(b.swapaxes(-1, -2), a)
    if a.ndim == 2:  # A weight's gradient is then one product, as it is on the right.
        return ops.dot(b.swapaxes(-1, -2), a.T).swapaxes(-1, -2)
    return ops.matmul(*_stacked_alike(a, b))


@table("linear")
def linear(x: Variable, weight: Variable, bias: Variable | None) -> Variable:
    """A dense layer, whose weight has a row for each output."""
    y = ops.dot(x, weight.T)
    return y if bias is None else y + bias


@table("addmm baddbmm")
def _addmm(bias: Variable, a: Variable, b: Variable, beta: Any, alpha: Any) -> Any:
    return _with_bias(ops.matmul(a, b), bias, beta, alpha)


@table("addbmm")
def _addbmm(bias: Variable, a: Variable, b: Variable, beta: Any, alpha: Any) -> Any:
    return _with_bias(einsum("sij,sjk->ik", a, b), bias, beta, alpha)


def _with_bias(y: Variable, bias: Variable, beta: Any, alpha: Any) -> Any:
    return scaled(y, alpha) if is_number(beta, 0) else scaled(y, alpha) + scaled(bias, beta)


@table("bilinear")
def _bilinear(a: Variable, b: Variable, weight: Variable, bias: Variable | None) -> Variable:
    y = einsum("...i,oij,...j->...o", a, weight, b)
    return y if bias is None else y + bias


@table("convolution")
def _convolution(
    x: Variable,
    weight: Variable,
    bias: Variable | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Variable:
    rank = x.ndim - 2
    stride, padding, dilation = (per_axis(own, rank) for own in (stride, padding, dilation))
    geometry = ops.geometry_of(padding, stride, False, dilation, fixed(groups), rank)
    if is_transposed:
        slides = geometry.slides([fixed(n) for n in weight.shape])
        extras = per_axis(output_padding, rank)
        if any(extra >= slide.stride for extra, slide in zip(extras, slides, strict=True)):
            raise NotImplementedError("the output's padding must be smaller than the stride")
        space = [
            (n - 1) * slide.stride - 2 * slide.pad + slide.reach + extra
            for n, slide, extra in zip(x.shape[2:], slides, extras, strict=True)
        ]
        y = ops.ConvInputGrad(geometry)(x, weight, [x.shape[0], weight.shape[1] * groups, *space])
    else:
        y = ops.Conv(geometry)(x, weight)
    return y if bias is None else y + ops.shape_padright(bias, rank)


def per_axis(option: Sequence[Any], rank: int) -> list[int]:
    """An option for each axis of space. A list of one stands for all."""
    return [fixed(n) for n in option] * (rank if len(option) == 1 else 1)


@table("scaled_dot_product_attention")
def _attention(
    queries: Variable,
    keys: Variable,
    values: Variable,
    mask: Variable | None,
    p: float,
    is_causal: bool,
    scale: float | None,
    has_groups: bool,
    *,
    rng: RandomStreams,
) -> Variable:
    if has_groups:
        heads = fixed(queries.shape[-3])
        keys, values = (
            arranging.repeat(x, heads // fixed(x.shape[-3]), -3) for x in (keys, values)
        )
    drop = functools.partial(dropout, p=p, is_training=True, rng=rng)
    queries, keys, values = _stacked_alike(queries, keys, values)
    return attention(queries, keys, values, mask, is_causal, scale, drop)
