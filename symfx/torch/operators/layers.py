"""Normalisation, pooling and losses."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from symfx import ops
from symfx.graph import Variable
from symfx.tensor import arranging, formulas
from symfx.tensor.nnet import bn
from symfx.torch.operators.products import per_axis
from symfx.torch.operators.table import Extent, RuleTable, from_zero
from symfx.torch.sizes import fixed

table = RuleTable()

Optional = Variable | None
Sizes = Sequence[int]

NO_REDUCTION, MEAN = 0, 1
"""PyTorch's numbers for what becomes of the losses of a batch. The third stands for their sum."""


def _affine(x: Variable, gain: Optional, shift: Optional, trailing: int = 0) -> Variable:
    """Apply a norm's gain and shift, which lack so many `trailing` axes."""
    x = x if gain is None else x * ops.shape_padright(gain, trailing)
    return x if shift is None else x + ops.shape_padright(shift, trailing)


def _standardised(x: Variable, count: int, epsilon: float) -> list[Variable]:
    """Normalise over the last `count` axes. The mean and the reciprocal deviation come second."""
    axes = range(x.ndim - count, x.ndim)
    mean = ops.mean(x, axes, keepdims=True)
    centred = x - mean
    factor = formulas.rsqrt(ops.mean(ops.sqr(centred), axes, keepdims=True) + epsilon)
    return [centred * factor, mean, factor]


@table("native_layer_norm")
def _layer_norm(
    x: Variable, shape: Sizes, gain: Optional, shift: Optional, epsilon: float
) -> list[Variable]:
    y, *statistics = _standardised(x, len(shape), epsilon)
    return [_affine(y, gain, shift), *statistics]


@table("native_group_norm")
def _group_norm(
    x: Variable,
    gain: Optional,
    shift: Optional,
    batch: Extent,
    channels: Extent,
    area: Extent,
    groups: int,
    epsilon: float,
) -> list[Variable]:
    grouped = ops.reshape(x, [batch, groups, channels // groups * area])
    y, *statistics = _standardised(grouped, 1, epsilon)
    y = _affine(ops.reshape(y, x.shape), gain, shift, x.ndim - 2)
    return [y, *(own[..., 0] for own in statistics)]


@table("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Variable,
    gain: Optional,
    shift: Optional,
    mean: Optional,
    variance: Optional,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> Sequence[Optional]:
    """It gives the result, the batch's mean and reciprocal deviation, and the running statistics."""
    gain = ops.ones([x.shape[1]], x.dtype) if gain is None else gain
    shift = ops.zeros([x.shape[1]], x.dtype) if shift is None else shift
    if is_training:
        y, *statistics = bn.batch_normalization_train(
            x, gain, shift, "spatial", epsilon, momentum, mean, variance
        )
        return [y, *map(ops.disconnected_grad, statistics)]
    assert mean is not None and variance is not None
    y = bn.batch_normalization_test(x, gain, shift, mean, variance, "spatial", epsilon)
    return [y, ops.zeros([0]), ops.zeros([0]), mean, variance]


@table("_native_batch_norm_legit.no_stats")
def _batch_norm_alone(
    x: Variable, gain: Optional, shift: Optional, *options: Any
) -> Sequence[Optional]:
    return _batch_norm(x, gain, shift, None, None, *options)


@table("_native_batch_norm_legit_no_training")
def _batch_norm_in_inference(*args: Any) -> Sequence[Optional]:
    *tensors, momentum, epsilon = args
    return _batch_norm(*tensors, False, momentum, epsilon)  # type: ignore[call-arg]


def _slides(
    rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
) -> tuple[ops.Slide, ...]:
    options = (per_axis(own, rank) for own in (size, stride or size, padding, dilation))
    return tuple(map(ops.Slide, *options))


def _max_pool(
    rank: int,
    x: Variable,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> list[Variable]:
    pool = ops.Pool(_slides(rank, size, stride, padding, dilation), ceil_mode, "max", "first")
    y = pool(x)
    return [y, pool.first_extremes(x, y)]


def _average_pool(
    rank: int,
    x: Variable,
    size: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Variable:
    sizes, steps, pads, _ = zip(*_slides(rank, size, stride, padding), strict=True)
    mode = "sum" if divisor else "average_inc_pad" if counts_padding else "average_exc_pad"
    pool = ops.pool_2d if rank == 2 else ops.pool_3d
    y = pool(x, sizes, not ceil_mode, steps, pads, mode)
    return y / divisor if divisor else y


for _rank in (2, 3):
    table(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    table(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))


def _windows(x: Variable, axis: int, count: int) -> tuple[Variable, Variable]:
    """Replace an axis by two: adaptive windows, and their cells. A mask says which of those exist.

    Of `n` cells, window `i` covers those from `i * n / count` to `(i + 1) * n / count`.
    """
    n = x.shape[axis]
    windows = ops.shape_padright(ops.arange(count))
    starts = windows * n // count
    stops = -(-(windows + 1) * n // count)
    cells = starts + ops.arange(n // count + 2)
    exists = ops.shape_padright(cells < stops, x.ndim - 1 - axis)
    return arranging.along(x, axis, ops.minimum(cells, stops - 1)), exists


@table("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")
def _adaptive_average_pool(x: Variable, counts: Sizes) -> Variable:
    if all(fixed(count) == 1 for count in counts):
        return x.mean(range(x.ndim - len(counts), x.ndim), keepdims=True)
    for axis, count in enumerate(map(fixed, counts), x.ndim - len(counts)):
        values, exists = _windows(x, axis, count)
        x = ops.gate(exists, values).sum(axis + 1) / exists.sum(1)
    return x


@table("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max_pool(x: Variable, counts: Sizes) -> list[Variable]:
    """The last axis goes first, so that of equal cells the first in C order wins."""
    plane = ops.lengths(x)[-len(counts) :]
    numbers = ops.broadcast_to(ops.reshape(ops.arange(ops.product_of(plane)), plane), x.shape)
    for axis, count in reversed(list(enumerate(map(fixed, counts), x.ndim - len(counts)))):
        values, _ = _windows(x, axis, count)
        winners = ops.argmax(values, axis + 1, keepdims=True)
        numbers = ops.take_along_axis(_windows(numbers, axis, count)[0], winners, axis + 1)
        x, numbers = ops.max(values, axis + 1, ties="first"), ops.squeeze(numbers, axis + 1)
    return [x, numbers]


@table("nll_loss_nd nll_loss nll_loss2d")
def _nll_loss(
    logs: Variable, targets: Variable, weights: Optional, reduction: int, ignored: int
) -> Variable:
    """The classes lie along axis 1, or along the only one."""
    logs = logs.transpose(0, *range(2, logs.ndim), 1) if logs.ndim > 1 else logs
    counts = ops.neq(targets, ignored).flatten()
    classes = from_zero(ops.gate(counts, targets.flatten().astype("int64")), logs.shape[-1])
    rows = ops.reshape(logs, [classes.shape[0], logs.shape[-1]])
    losses = -rows[ops.arange(classes.shape[0]), classes]
    shares = counts if weights is None else ops.gate(counts, weights[classes])
    losses = ops.gate(counts, losses if weights is None else losses * shares)
    if reduction == NO_REDUCTION:
        return ops.reshape(losses, targets.shape)
    return losses.sum() / shares.sum() if reduction == MEAN else losses.sum()


def _reduced(losses: Variable, reduction: int) -> Variable:
    if reduction == NO_REDUCTION:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()


@table("binary_cross_entropy")
def _binary_cross_entropy(
    p: Variable, targets: Variable, weights: Optional, reduction: int
) -> Variable:
    """PyTorch bounds the logarithms by -100, and the gradient's divisor by 1e-12."""
    logs = (ops.maximum(own, -100) for own in (ops.log(p), ops.log1p(-p)))
    yes, no = map(ops.disconnected_grad, logs)
    losses = (targets - 1) * no - targets * yes
    losses = ops.WithGradient(_bounded_slopes)(losses, losses, p, targets)
    return _reduced(_affine(losses, weights, None), reduction)


def _bounded_slopes(
    losses: Variable, p: Variable, targets: Variable, g: Variable
) -> list[Optional]:
    return [g, g * (p - targets) / ops.maximum((1 - p) * p, 1e-12), None]
