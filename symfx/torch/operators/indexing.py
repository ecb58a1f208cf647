"""Reading and writing parts of a tensor by indices and masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from symfx import ops
from symfx.graph import Variable
from symfx.tensor import arranging
from symfx.tensor.arranging import along
from symfx.torch.operators.shapes import broadcast, slice_of
from symfx.torch.operators.table import Extent, RuleTable, from_zero, with_axis
from symfx.util.dtypes import FLOATS

table = RuleTable()

Indices = Sequence[Variable | None]


@table("select.int")
def _select(x: Variable, dim: int, index: Extent) -> Variable:
    return along(x, dim % x.ndim, index)


@table("select_scatter")
def _select_scatter(x: Variable, source: Variable, dim: int, index: Extent) -> Variable:
    return ops.set_subtensor(_select(x, dim, index), source.astype(x.dtype))


@table("slice_scatter")
def _slice_scatter(x: Variable, source: Variable, *place: Any) -> Variable:
    return ops.set_subtensor(slice_of(x, *place), source.astype(x.dtype))


@table("index_select")
def _index_select(x: Variable, dim: int, index: Variable) -> Variable:
    x, axis = with_axis(x, dim)
    return along(x, axis, from_zero(index.flatten(), x.shape[axis]))


@table("embedding")
def _embedding(
    weight: Variable, indices: Variable, padding: int, by_frequency: bool, is_sparse: bool
) -> Variable:
    if by_frequency or is_sparse:
        raise NotImplementedError("its gradient is dense, and is not scaled by frequency")
    rows = weight[from_zero(indices, weight.shape[0])]
    if padding < 0:
        return rows
    return ops.WithGradient(_where_kept)(rows, rows, ops.shape_padright(ops.neq(indices, padding)))


@table("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    weight: Variable,
    indices: Variable,
    offsets: Variable,
    by_frequency: bool,
    mode: int,
    is_sparse: bool,
    factors: Variable | None,
    has_last_offset: bool,
    padding: int,
) -> list[Variable]:
    """The modes 0, 1 and 2 take the sum, the mean and the maximum of each bag."""
    if mode == 2:
        raise NotImplementedError("it can take a sum or a mean, but no maximum")
    rows = _embedding(weight, indices, -1, by_frequency, is_sparse)
    rows = rows if factors is None else rows * ops.shape_padright(factors)
    counts = ops.shape_padright(ops.neq(indices, padding))
    bags = ops.searchsorted(offsets, ops.arange(indices.shape[0]), "right") - 1

    def per_bag(terms: Variable) -> Variable:
        start = ops.zeros([offsets.shape[0], terms.shape[1]], weight.dtype)
        totals = ops.inc_subtensor(start[bags], terms)
        return totals[:-1] if has_last_offset else totals

    sums = per_bag(ops.gate(counts, rows))
    return [sums / ops.maximum(per_bag(counts), 1) if mode == 1 else sums]


def _where_kept(rows: Variable, is_kept: Variable, g: Variable) -> list[Variable | None]:
    return [ops.gate(is_kept, g), None]


@table("index.Tensor _unsafe_index.Tensor")
def _index(x: Variable, indices: Indices) -> Variable:
    """As in NumPy, except that uint8 is a mask too."""
    masks = [i.astype("bool") if i is not None and i.dtype == "uint8" else i for i in indices]
    return x[tuple(slice(None) if index is None else index for index in masks)]


@table("index_put _unsafe_index_put")
def _index_put(x: Variable, indices: Indices, values: Variable, accumulate: bool) -> Variable:
    values = values.astype(x.dtype)
    *whole, mask = indices
    is_masking = mask is not None and mask.dtype == "bool" and not any(i is not None for i in whole)
    if mask is not None and is_masking and not values.ndim:  # No shape need depend on the mask.
        mask = ops.shape_padright(mask, x.ndim - len(whole) - mask.ndim)
        return ops.switch(mask, x + values if accumulate else values, x)
    selected = _index(x, indices)
    change = ops.inc_subtensor if accumulate else _put
    return change(selected, broadcast(values, selected))


def _put(selected: Variable, values: Variable) -> Variable:
    """Like `set_subtensor`, but a value gets its place's gradient even if another overwrites it."""
    y = ops.set_subtensor(selected, values)
    if y.dtype not in FLOATS:
        return y
    assert selected.owner is not None
    _, *key = selected.owner.inputs
    emptied = selected.owner.op(ops.set_subtensor(selected, 0), *key)
    return ops.straight_through(y, ops.inc_subtensor(emptied, values))


@table("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(x: Variable, dim: int, index: Variable, value: Any) -> Variable:
    """Here a place that is named twice gives its gradient once."""
    x, axis = with_axis(x, dim)
    return ops.set_subtensor(along(x, axis, index.flatten()), ops.cast(value, x.dtype))


@table("take")
def _take(x: Variable, index: Variable) -> Variable:
    return x.flatten()[index]


@table("diagonal_scatter")
def _diagonal_scatter(x: Variable, source: Variable, *diagonal: int) -> Variable:
    places = arranging.diagonal(ops.reshape(ops.arange(x.size), x.shape), *diagonal)
    return ops.reshape(ops.set_subtensor(x.flatten()[places], source), x.shape)


@table("gather")
def _gather(x: Variable, dim: int, index: Variable, sparse_grad: bool = False) -> Variable:
    """The index may be shorter than the tensor along any axis."""
    x, axis = with_axis(x, dim)
    index, _ = with_axis(index, 0)
    if index.ndim != x.ndim:  # PyTorch allows that of an empty one.
        raise NotImplementedError("the index must have the rank of the tensor")
    key = [ops.shape_padright(ops.arange(n), x.ndim - 1 - i) for i, n in enumerate(index.shape)]
    key[axis] = from_zero(index, x.shape[axis])
    return x[tuple(key)]


def _covered(source: Variable, index: Variable) -> Variable:
    """The part of a scatter's source that its index has a place for."""
    return source[tuple(map(slice, index.shape))] if source.ndim and index.ndim else source


@table("scatter.src")
def _scatter(x: Variable, dim: int, index: Variable, source: Variable) -> Variable:
    return _put(_gather(x, dim, index), _covered(source, index))


@table("scatter.value")
def _scatter_value(x: Variable, dim: int, index: Variable, value: Any) -> Variable:
    return ops.set_subtensor(_gather(x, dim, index), ops.cast(value, x.dtype))


@table("scatter_add")
def _scatter_add(x: Variable, dim: int, index: Variable, source: Variable) -> Variable:
    return ops.inc_subtensor(_gather(x, dim, index), _covered(source, index))


@table("scatter_reduce.two")
def _scatter_reduce(
    x: Variable, dim: int, index: Variable, source: Variable, kind: str, include_self: bool
) -> Variable:
    if kind not in ("sum", "mean"):
        raise NotImplementedError(f"it can take a sum or a mean, but no {kind}")
    start = x if include_self else _scatter_value(x, dim, index, 0)
    total = _scatter_add(start, dim, index, source)
    if kind == "sum":
        return total
    counts = _scatter_add(ops.zeros_like(x) + include_self, dim, index, ops.cast(1, x.dtype))
    counts = ops.maximum(counts, 1)
    return total / counts if x.dtype in FLOATS else total // counts


@table("nonzero")
def _nonzero(x: Variable) -> Variable:
    return ops.nonzero(with_axis(x, 0)[0], return_matrix=True)[: x.ndim].T


@table("masked_select")
def _masked_select(x: Variable, mask: Variable) -> Variable:
    if (x + mask).broadcastable != x.broadcastable:  # Export takes too low a bound for the count.
        raise NotImplementedError("the mask may not be larger than the tensor")
    return x.flatten()[ops.broadcast_to(mask, x.shape).flatten()]


@table("masked_scatter")
def _masked_scatter(x: Variable, mask: Variable, source: Variable) -> Variable:
    """Each chosen element takes the next of the source."""
    chosen = ops.broadcast_to(mask, (x + mask).shape)
    places = ops.reshape(ops.maximum(ops.cumsum(chosen) - 1, 0), chosen.shape)
    return x if 0 in source.type.shape else ops.switch(chosen, source.flatten()[places], x)
