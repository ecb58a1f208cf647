"""Operators that make tensors, or only move their elements."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from symfx import ops
from symfx.graph import Variable
from symfx.tensor import arranging
from symfx.torch.operators.table import Extent, Rule, RuleTable, is_number

table = RuleTable()

Size = Sequence[Extent]

END = 2**62
"""Export writes a number above this for a slice that runs to the end."""

table.rules[operator.getitem] = Rule(lambda items, position: items[position], None, 0)
table("alias clone lift_fresh_copy _to_copy")(lambda x: x)
table("item _local_scalar_dense")(lambda x: ops.reshape(x, []))
table("sym_size.int")(lambda x, dim: x.shape[dim])
table("sym_numel")(ops.size)
table("view _unsafe_view")(lambda x, size: ops.reshape(x, size))
table("permute")(lambda x, dims: ops.transpose(x, dims))
table("unsqueeze")(ops.shape_padaxis)
table("flip")(lambda x, dims: arranging.flip(x, dims) if x.ndim else x)
table("repeat")(lambda x, counts: arranging.tile(x, counts))
table("diagonal")(arranging.diagonal)
table("tril")(arranging.tril)
table("triu")(arranging.triu)


@table("copy")
def _copy(target: Variable, source: Variable) -> Variable:
    return broadcast(source, target)


def broadcast(value: Variable, like: Variable) -> Variable:
    """Give a value the shape of a tensor. It may have further leading axes of length 1."""
    extra = range(max(0, value.ndim - like.ndim))
    return ops.broadcast_to(ops.squeeze(value, extra) if extra else value, like.shape)


@table("full")
def _full(size: Size, value: Any, *, dtype: str) -> Variable:
    return ops.broadcast_to(ops.cast(value, dtype), size)


@table("full_like fill.Scalar fill.Tensor")
def _full_like(x: Variable, value: Any, *, dtype: str) -> Variable:
    return ops.broadcast_to(ops.cast(value, dtype), x.shape)


@table("scalar_tensor")
def _scalar(value: Any, *, dtype: str) -> Variable:
    return ops.cast(value, dtype)


@table("empty.memory_format empty_strided empty_permuted")
def _empty(size: Size, *layout: Any, dtype: str) -> Variable:
    return ops.zeros(size, dtype)


@table("arange.start_step")
def _arange(start: Any, stop: Any, step: Any, *, dtype: str) -> Variable:
    return ops.arange(start, stop, step, dtype)


@table("expand")
def _expand(x: Variable, size: Size, implicit: bool) -> Variable:
    extents = [x.shape[axis - len(size)] if is_number(n, -1) else n for axis, n in enumerate(size)]
    return ops.broadcast_to(x, extents)


@table("squeeze.dims")
def _squeeze(x: Variable, dims: Sequence[int]) -> Variable:
    """An extent that export has left open is not 1."""
    return ops.squeeze(x, [dim for dim in dims if x.ndim and x.type.shape[dim] == 1])


@table("cat", "result", operands=1)
def _cat(parts: Sequence[Variable], dim: int) -> Variable:
    """An empty vector may be joined to anything."""
    kept = [x for x in parts if x.type.shape != (0,)] or [parts[0]]
    return ops.concatenate(kept, dim) if len(kept) > 1 else kept[0]


def slice_of(x: Variable, dim: int, start: Any, stop: Any, step: Extent) -> Variable:
    """A slice along one axis, as a node that `set_subtensor` takes."""
    is_open = isinstance(stop, int) and stop > END
    key = slice(
        None if is_number(start, 0) else start,
        None if is_open else stop,
        None if is_number(step, 1) else step,
    )
    return arranging.along(x, dim % x.ndim, key)


table("slice.Tensor")(slice_of)


@table("split_with_sizes")
def _split(x: Variable, sizes: Size, dim: int) -> list[Variable]:
    parts = []
    start: Extent = 0
    for size in sizes:
        parts.append(slice_of(x, dim, start, start + size, 1))
        start = start + size
    return parts


@table("unfold")
def _unfold(x: Variable, dim: int, size: Extent, step: Extent) -> Variable:
    if not x.ndim:
        return ops.broadcast_to(x, [size])
    axis = dim % x.ndim
    starts = ops.arange(0, x.shape[axis] - size + 1, step)
    windows = arranging.along(x, axis, ops.shape_padright(starts) + ops.arange(size))
    return windows.transpose(*range(axis + 1), *range(axis + 2, windows.ndim), axis + 1)


def _padded(x: Variable, widths: Size, mode: str, value: Any = 0) -> Variable:
    """The widths come in pairs, from the last axis on. A negative one cuts elements off."""
    pairs: list[Any] = [(0, 0)] * x.ndim
    key = [slice(None)] * x.ndim
    for i, pair in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis = x.ndim - 1 - i
        pairs[axis] = [_at_least_zero(n) for n in pair]
        before, after = (_at_least_zero(-n) for n in pair)
        if not (is_number(before, 0) and is_number(after, 0)):
            key[axis] = slice(before, x.shape[axis] + sum(pairs[axis]) - after)
    if any(not is_number(n, 0) for pair in pairs for n in pair):
        x = arranging.pad(x, pairs, mode, value)
    return x if key == [slice(None)] * x.ndim else x[tuple(key)]


def _at_least_zero(n: Extent) -> Extent:
    return ops.maximum(n, 0) if isinstance(n, Variable) else max(n, 0)


table("constant_pad_nd")(lambda x, widths, value: _padded(x, widths, "constant", value))
table("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda x, n: _padded(x, n, "reflect"))
table("replication_pad1d replication_pad2d replication_pad3d")(lambda x, n: _padded(x, n, "edge"))


@table("repeat_interleave.Tensor")
def _repeat_interleave(counts: Variable, output_size: Extent | None) -> Variable:
    """It gives each position as often as its count says."""
    total = counts.sum() if output_size is None else output_size
    return ops.searchsorted(ops.cumsum(counts), ops.arange(total), "right")
