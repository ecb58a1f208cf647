"""Reductions, running sums, softmax and sorting."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from symfx import ops
from symfx.graph import Variable
from symfx.nn.attending import softmax_or_zeros
from symfx.tensor import arranging, formulas
from symfx.torch.operators.table import Extent, RuleTable, axes_of, with_axis

table = RuleTable()

Dims = int | Sequence[int] | None


def _reduced(
    reduce: Callable[..., Variable], x: Variable, dims: Dims = None, keepdim: bool = False
) -> Variable:
    return reduce(x, axes_of(x, dims), keepdims=keepdim)


REDUCTIONS: dict[str, Callable[..., Variable]] = {
    "sum sum.dim_IntList": ops.sum,
    "mean mean.dim": ops.mean,
    "prod prod.dim_int": ops.prod,
    "logsumexp": formulas.logsumexp,
    "amax max": functools.partial(ops.max, ties="even"),
    "amin min": functools.partial(ops.min, ties="even"),
}
for _names, _reduce in REDUCTIONS.items():
    table(_names, "result", operands=1)(functools.partial(_reduced, _reduce))
table("argmax")(functools.partial(_reduced, ops.argmax))
table("argmin")(functools.partial(_reduced, ops.argmin))


@table("any any.dim any.dims")
def _any(x: Variable, dims: Dims = None, keepdim: bool = False) -> Variable:
    """Here an empty list stands for no axis."""
    return x.astype("bool") if dims in ([], ()) else _reduced(ops.any, x, dims, keepdim)


@table("max.dim")
def _max(x: Variable, dim: int, keepdim: bool) -> list[Variable]:
    axes = axes_of(x, dim)
    return [ops.max(x, axes, keepdim, ties="first"), ops.argmax(x, axes, keepdim)]


@table("min.dim")
def _min(x: Variable, dim: int, keepdim: bool) -> list[Variable]:
    axes = axes_of(x, dim)
    return [ops.min(x, axes, keepdim, ties="first"), ops.argmin(x, axes, keepdim)]


@table("var_mean.correction")
def _var_mean(x: Variable, dims: Dims, correction: Any, keepdim: bool) -> list[Variable]:
    axes = axes_of(x, dims)
    count = ops.product_of([x.shape[axis] for axis in axes])
    ddof = ops.minimum(ops.cast(1 if correction is None else correction, x.dtype), count)
    return [ops.var(x, axes, ddof, keepdim), ops.mean(x, axes, keepdims=keepdim)]  # type: ignore[arg-type]


@table("var.correction")
def _var(*args: Any) -> Variable:
    return _var_mean(*args)[0]


@table("std.correction")
def _std(*args: Any) -> Variable:
    return _power(_var(*args), 0.5)


def _power(x: Variable, exponent: float) -> Variable:
    """A power of what is not negative, with a gradient of 0 at 0."""
    is_zero = ops.eq(x, 0)
    base = ops.switch(is_zero, 1, x)
    at_zero = 0 if exponent > 0 else math.inf
    return ops.switch(is_zero, at_zero, ops.sqrt(base) if exponent == 0.5 else base**exponent)


@table("linalg_vector_norm", "result", operands=1)
def _norm(x: Variable, order: float, dims: Dims, keepdim: bool) -> Variable:
    if order == 0:
        return _reduced(ops.sum, ops.neq(x, 0), dims, keepdim)
    if math.isinf(order):
        return _reduced(REDUCTIONS["amax max" if order > 0 else "amin min"], abs(x), dims, keepdim)
    if order == 1:
        return _reduced(ops.sum, abs(x), dims, keepdim)
    terms = ops.sqr(x) if order == 2 else _power(abs(x), order)
    return _power(_reduced(ops.sum, terms, dims, keepdim), 1 / order)


@table("_cdist_forward")
def _cdist(a: Variable, b: Variable, order: float, mode: int | None) -> Variable:
    return _norm(a[..., :, None, :] - b[..., None, :, :], order, -1, keepdim=False)


@table("cumsum", "result", operands=1)
def _cumsum(x: Variable, dim: int) -> Variable:
    return ops.cumsum(*with_axis(x, dim))


@table("cumprod", "result", operands=1)
def _cumprod(x: Variable, dim: int) -> Variable:
    return ops.cumprod(*with_axis(x, dim))


@table("_softmax")
def _softmax(x: Variable, dim: int, half_to_float: bool) -> Variable:
    x, axis = with_axis(x, dim)
    return ops.Softmax(axis)(x)


@table("_safe_softmax", "result", operands=1)
def _safe_softmax(x: Variable, dim: int) -> Variable:
    return softmax_or_zeros(*with_axis(x, dim))


@table("_log_softmax")
def _log_softmax(x: Variable, dim: int, half_to_float: bool) -> Variable:
    x, axis = with_axis(x, dim)
    return ops.LogSoftmax(axis)(x)


def _order(x: Variable, axis: int, descending: bool) -> Variable:
    """The indices that sort an axis. Equal elements keep their order in both directions."""
    if not descending:
        return ops.argsort(x, axis)
    return x.shape[axis] - 1 - arranging.flip(ops.argsort(arranging.flip(x, axis), axis), axis)


@table("sort")
def _sort(x: Variable, dim: int, descending: bool) -> list[Variable]:
    x, axis = with_axis(x, dim)
    order = _order(x, axis, descending)
    return [ops.take_along_axis(x, order, axis), order]


@table("sort.stable")
def _stable_sort(x: Variable, stable: bool, dim: int, descending: bool) -> list[Variable]:
    return _sort(x, dim, descending)


@table("topk")
def _topk(x: Variable, k: Extent, dim: int, largest: bool, is_sorted: bool) -> list[Variable]:
    x, axis = with_axis(x, dim)
    order = arranging.along(_order(x, axis, largest), axis, slice(k))
    return [ops.take_along_axis(x, order, axis), order]


@table("bucketize.Tensor")
def _bucketize(x: Variable, boundaries: Variable, out_int32: bool, right: bool) -> Variable:
    if boundaries.type.shape == (0,):
        return ops.zeros_like(x)
    return ops.searchsorted(boundaries, x, "right" if right else "left")


@table("searchsorted.Tensor")
def _searchsorted(
    boundaries: Variable,
    x: Variable,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Variable | None,
) -> Variable:
    boundaries = boundaries if sorter is None else ops.take_along_axis(boundaries, sorter)
    return _bucketize(x, boundaries, out_int32, right or side == "right")
