"""Tensors that are put together from others by views, joins and indexing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.util import dtypes
from symfx.util.checks import check_choice

__all__ = [
    "compress", "diag", "diagonal", "eye", "fill", "flip", "horizontal_stack", "identity_like",
    "linspace", "nonzero_values", "pad", "repeat", "roll", "split", "stacklists", "take", "tile",
    "trace", "tri", "tril", "triu", "vertical_stack",
]  # fmt: skip


def _with_axis(a: Any, axis: int | None) -> tuple[Variable, int]:
    """Without an axis, the tensor is flattened."""
    x = as_variable(a)
    return (x.flatten(), 0) if axis is None else (x, ops.normal_axes(axis, x.ndim)[0])


def along(x: Variable, axis: int, key: Any) -> Variable:
    return x[*[slice(None)] * axis, key]


def take(a: Any, indices: Any, axis: int | None = None, mode: str = "raise") -> Variable:
    check_choice("mode", mode, ("raise", "clip", "wrap"))
    x, axis = _with_axis(a, axis)
    if mode != "raise":
        n, index = x.shape[axis], as_variable(indices)
        indices = index % n if mode == "wrap" else ops.clip(index, 0, n - 1)
    return along(x, axis, indices)


def compress(condition: Any, x: Any, axis: int | None = None) -> Variable:
    return take(x, ops.flatnonzero(condition), axis)


def nonzero_values(a: Any) -> Variable:
    return compress(a, a)


def flip(x: Any, axis: Any = None) -> Variable:
    x = as_variable(x)
    axes = ops.normal_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if a in axes else None) for a in range(x.ndim))]


def roll(x: Any, shift: Any, axis: int | None = None) -> Variable:
    flat, axis = _with_axis(x, axis)
    rolled = take(flat, ops.arange(flat.shape[axis]) - shift, axis, "wrap")
    return ops.reshape(rolled, as_variable(x).shape)


def tile(x: Any, reps: Any, ndim: int | None = None) -> Variable:
    """NumPy's `tile`. A symbolic vector of `reps` with an unknown length needs `ndim`."""
    counts = list(ops.as_shape(reps, ndim))
    x = ops.shape_padleft(x, max(0, len(counts) - as_variable(x).ndim))
    pairs = list(zip([1] * (x.ndim - len(counts)) + counts, ops.lengths(x), strict=True))
    spread = ops.broadcast_to(
        ops.restore_axes(x, range(0, 2 * x.ndim, 2)), [*itertools.chain(*pairs)]
    )
    return ops.reshape(spread, [count * n for count, n in pairs])


def repeat(x: Any, repeats: Any, axis: int | None = None) -> Variable:
    """NumPy's `repeat`, with one count for all elements or one for each."""
    (x, axis), counts = _with_axis(x, axis), as_variable(repeats)
    if counts.dtype in dtypes.FLOATS or counts.ndim > 1:
        raise TypeError(f"repeat needs an integer or a vector of them, not {counts.type}")
    shape = ops.lengths(x)
    if counts.ndim:
        counts = ops.broadcast_to(counts, [shape[axis]])
        return along(
            x, axis, ops.searchsorted(ops.cumsum(counts), ops.arange(counts.sum()), "right")
        )
    spread = [*shape[: axis + 1], counts, *shape[axis + 1 :]]
    shape[axis] *= counts
    return ops.reshape(ops.broadcast_to(ops.shape_padaxis(x, axis + 1), spread), shape)


def pad(x: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Variable:
    """NumPy's `pad`, in the modes "constant", "edge", "wrap", "reflect" and "symmetric"."""
    check_choice("mode", mode, ("constant", "edge", "wrap", "reflect", "symmetric"))
    x = as_variable(x)
    widths = np.broadcast_to(np.array(pad_width, object), (x.ndim, 2))
    if any(not isinstance(width, Variable) and width < 0 for width in widths.flat):
        raise ValueError(f"pad needs widths of 0 or more, not {pad_width}")
    spans = [(before, n, after) for (before, after), n in zip(widths, ops.lengths(x), strict=True)]
    if mode == "constant":
        frame = ops.broadcast_to(ops.cast(constant_values, x.dtype), [sum(span) for span in spans])
        return ops.set_subtensor(frame[tuple(slice(b, b + n) for b, n, _ in spans)], x)
    for axis, (before, n, after) in enumerate(spans):
        index = ops.arange(-before, n + after)
        if mode in ("reflect", "symmetric"):
            period = 2 * n if mode == "symmetric" else ops.maximum(2 * n - 2, 1)
            index = ops.minimum(index % period, (-index - int(mode == "symmetric")) % period)
        x = take(x, index, axis, "wrap" if mode == "wrap" else "clip")
    return x


def split(x: Any, splits_size: Any, n_splits: int, axis: int = 0) -> list[Variable]:
    """Parts of the given lengths, which must add up to that of the axis."""
    x, axis = _with_axis(x, axis)
    sizes = list(ops.as_shape(splits_size, n_splits))
    if len(sizes) != n_splits:
        raise ValueError(f"split has {len(sizes)} lengths for {n_splits} parts")
    ends, shape = list(itertools.accumulate(sizes)), ops.lengths(x)
    x = ops.specify_shape(x, [*shape[:axis], ends[-1], *shape[axis + 1 :]])
    return [along(x, axis, slice(*span)) for span in itertools.pairwise([0, *ends])]


def horizontal_stack(*matrices: Any) -> Variable:
    return ops.concatenate(matrices, 1)


def vertical_stack(*matrices: Any) -> Variable:
    return ops.concatenate(matrices, 0)


def stacklists(arg: Any) -> Variable:
    """A tensor from nested lists of tensors."""
    nested = isinstance(arg, Sequence)
    return ops.stack([stacklists(item) for item in arg]) if nested else as_variable(arg)


def fill(model: Any, value: Any) -> Variable:
    """`value`, broadcast against `model`."""
    return ops.broadcast_to(value, ops.add(model, value).shape)


def linspace(start: Any, stop: Any, num: Any = 50, dtype: Any = None) -> Variable:
    share = ops.arange(num).astype("float64") / ops.maximum(num - 1, 1)
    return ops.cast(start * (1 - share) + stop * share, dtype)


def _offsets(rows: Any, columns: Any) -> Variable:
    """Of each element from the main diagonal."""
    return ops.arange(rows if columns is None else columns) - ops.shape_padright(ops.arange(rows))


def eye(n: Any, m: Any = None, k: Any = 0, dtype: Any = None) -> Variable:
    return ops.cast(ops.eq(_offsets(n, m), k), dtype)


def identity_like(x: Any) -> Variable:
    return eye(x.shape[0], x.shape[1], dtype=x.dtype)


def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Variable:
    return ops.cast(_offsets(N, M) <= k, dtype)


def tril(m: Any, k: Any = 0) -> Variable:
    return ops.gate(_offsets(*ops.lengths(as_variable(m))[-2:]) <= k, m)


def triu(m: Any, k: Any = 0) -> Variable:
    return ops.gate(_offsets(*ops.lengths(as_variable(m))[-2:]) >= k, m)


def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Variable:
    x = as_variable(a)
    pair = ops.normal_axes((axis1, axis2), x.ndim)
    x = x.transpose(*(axis for axis in range(x.ndim) if axis not in pair), *pair)
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    index = ops.arange(ops.minimum(*ops.lengths(x)[-2:]))
    return x[..., index, index]


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Variable:
    return diagonal(a, offset, axis1, axis2).sum(-1)


def diag(v: Any, k: int = 0) -> Variable:
    """The diagonal of a matrix, or a matrix with a vector as its diagonal."""
    x = as_variable(v)
    if x.ndim != 1:
        return diagonal(x, k)
    row = pad(x, (max(k, 0), max(-k, 0)))
    return ops.gate(ops.eq(_offsets(row.shape[0], None), k), row)
