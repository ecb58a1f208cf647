"""Tensors that are put together from others by views, joins and indexing."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.util import dtypes
from symfx.util.checks import check_choice
from symfx.util.dtypes import Array

__all__ = [
    "compress", "diag", "diagonal", "eye", "fill", "flip", "horizontal_stack", "identity_like",
    "linspace", "nonzero_values", "pad", "repeat", "roll", "split", "stacklists", "take", "tile",
    "trace", "tri", "tril", "triu", "vertical_stack",
]  # fmt: skip


def _with_axis(a: TensorLike, axis: int | None) -> tuple[Variable, int]:
    """A tensor and its axis as a non-negative number. Without an axis, the tensor is flattened."""
    x = as_variable(a)
    if axis is None:
        return x.flatten(), 0
    return x, ops.normal_axes(axis, x.ndim)[0]


def along(x: Variable, axis: int, key: TensorLike | slice) -> Variable:
    """Index one axis of `x` with `key`, and keep the others whole."""
    leading = [slice(None)] * axis
    return x[*leading, key]


def take(
    a: TensorLike, indices: TensorLike, axis: int | None = None, mode: str = "raise"
) -> Variable:
    """The slices of `a` at `indices` along `axis`, or by default elements of the flattened tensor.

    An index out of range is an IndexError, unless `mode` is "wrap" or "clip". With "clip", a
    negative index stands for 0.
    """
    check_choice("mode", mode, ("raise", "clip", "wrap"))
    x, axis = _with_axis(a, axis)
    if mode != "raise":
        length = x.shape[axis]
        index = as_variable(indices)
        indices = index % length if mode == "wrap" else ops.clip(index, 0, length - 1)
    return along(x, axis, indices)


def compress(condition: TensorLike, x: TensorLike, axis: int | None = None) -> Variable:
    """The slices of `x` along `axis` where `condition` is true. By default, `x` is flattened."""
    return take(x, ops.flatnonzero(condition), axis)


def nonzero_values(a: TensorLike) -> Variable:
    """A vector of the elements that are not zero, in C order. NaN is among them."""
    return compress(a, a)


def flip(x: TensorLike, axis: int | Sequence[int] | None = None) -> Variable:
    """Reverse the order of the elements along one axis, several, or by default all."""
    x = as_variable(x)
    flipped = ops.normal_axes(axis, x.ndim)
    key = [slice(None, None, -1) if a in flipped else slice(None) for a in range(x.ndim)]
    return x[tuple(key)]


def roll(x: TensorLike, shift: Variable | int, axis: int | None = None) -> Variable:
    """Move each element `shift` places on along `axis`, in a circle.

    Without an axis, the elements move in C order, and the tensor keeps its shape.
    """
    source, axis = _with_axis(x, axis)
    rolled = take(source, ops.arange(source.shape[axis]) - shift, axis, "wrap")
    return ops.reshape(rolled, as_variable(x).shape)


def tile(x: TensorLike, reps: ops.ShapeLike, ndim: int | None = None) -> Variable:
    """Repeat the whole tensor `reps[i]` times along axis `i`, as NumPy's `tile` does.

    A symbolic vector of `reps` with an unknown length needs `ndim`.
    """
    counts = list(ops.as_shape(reps, ndim))
    x = ops.shape_padleft(x, max(0, len(counts) - as_variable(x).ndim))
    leading_counts: list[Variable | int] = [1] * (x.ndim - len(counts))
    pairs = list(zip(leading_counts + counts, ops.lengths(x), strict=True))

    # The copies lie along a new axis in front of each old one, and then each pair is joined.
    with_new_axes = ops.restore_axes(x, range(0, 2 * x.ndim, 2))
    copies = ops.broadcast_to(with_new_axes, list(itertools.chain(*pairs)))
    return ops.reshape(copies, [count * length for count, length in pairs])


def repeat(x: TensorLike, repeats: TensorLike, axis: int | None = None) -> Variable:
    """Repeat each slice along `axis`, or by default each element of the flattened tensor.

    `repeats` is one count for all of them, or a vector with one for each.
    """
    x, axis = _with_axis(x, axis)
    counts = as_variable(repeats)
    if counts.dtype in dtypes.FLOATS or counts.ndim > 1:
        raise TypeError(f"repeat needs an integer or a vector of them, not {counts.type}")
    shape = ops.lengths(x)
    if counts.ndim:
        counts = ops.broadcast_to(counts, [shape[axis]])
        sources = ops.searchsorted(ops.cumsum(counts), ops.arange(counts.sum()), "right")
        return along(x, axis, sources)
    shape_of_copies = [*shape[: axis + 1], counts, *shape[axis + 1 :]]
    shape[axis] *= counts
    copies = ops.broadcast_to(ops.shape_padaxis(x, axis + 1), shape_of_copies)
    return ops.reshape(copies, shape)


def pad(
    x: TensorLike, pad_width: TensorLike, mode: str = "constant", constant_values: TensorLike = 0
) -> Variable:
    """Add elements before and after each axis, as NumPy's `pad` does.

    `pad_width` is one width, a pair `(before, after)`, or a pair for each axis. The modes are
    "constant", "edge", "wrap", "reflect" and "symmetric".
    """
    check_choice("mode", mode, ("constant", "edge", "wrap", "reflect", "symmetric"))
    x = as_variable(x)
    widths = np.broadcast_to(np.array(pad_width, object), (x.ndim, 2))
    if any(not isinstance(width, Variable) and width < 0 for width in widths.flat):
        raise ValueError(f"pad needs widths of 0 or more, not {pad_width}")
    spans = [(before, n, after) for (before, after), n in zip(widths, ops.lengths(x), strict=True)]
    if mode == "constant":
        value = ops.cast(constant_values, x.dtype)
        frame = ops.broadcast_to(value, [sum(span) for span in spans])
        interior = tuple(slice(before, before + n) for before, n, _ in spans)
        return ops.set_subtensor(frame[interior], x)
    for axis, (before, n, after) in enumerate(spans):
        index = ops.arange(-before, n + after)
        if mode == "reflect":
            index = _mirrored(index, period=ops.maximum(2 * n - 2, 1), offset=0)
        elif mode == "symmetric":
            index = _mirrored(index, period=2 * n, offset=1)
        x = take(x, index, axis, "wrap" if mode == "wrap" else "clip")
    return x


def _mirrored(index: Variable, period: Variable, offset: int) -> Variable:
    """Fold indices back into their axis. With an `offset` of 1, each edge appears twice."""
    return ops.minimum(index % period, (-index - offset) % period)


def split(
    x: TensorLike, splits_size: ops.ShapeLike, n_splits: int, axis: int = 0
) -> list[Variable]:
    """Cut a tensor into `n_splits` parts. Their given lengths must add up to that of the axis."""
    x, axis = _with_axis(x, axis)
    sizes = list(ops.as_shape(splits_size, n_splits))
    if len(sizes) != n_splits:
        raise ValueError(f"split has {len(sizes)} lengths for {n_splits} parts")
    ends = list(itertools.accumulate(sizes))
    shape = ops.lengths(x)
    shape[axis] = ends[-1]
    x = ops.specify_shape(x, shape)
    return [along(x, axis, slice(start, end)) for start, end in itertools.pairwise([0, *ends])]


def horizontal_stack(*matrices: TensorLike) -> Variable:
    """Join matrices side by side, along axis 1."""
    return ops.concatenate(matrices, 1)


def vertical_stack(*matrices: TensorLike) -> Variable:
    """Join matrices one below the other, along axis 0."""
    return ops.concatenate(matrices, 0)


def stacklists(arg: TensorLike) -> Variable:
    """Stack nested lists of tensors into one tensor, with a leading axis for each level."""
    if isinstance(arg, Sequence):
        return ops.stack([stacklists(item) for item in arg])
    return as_variable(arg)


def fill(model: TensorLike, value: TensorLike) -> Variable:
    """Broadcast `value` to the shape that `model + value` would have."""
    return ops.broadcast_to(value, ops.add(model, value).shape)


def linspace(
    start: TensorLike, stop: TensorLike, num: Variable | int = 50, dtype: DTypeLike | None = None
) -> Variable:
    """A vector of `num` evenly spaced values from `start` to `stop`, both included.

    They are computed in float64, and cast to `dtype`, which is floatX by default.
    """
    share = ops.arange(num).astype("float64") / ops.maximum(num - 1, 1)
    return ops.cast(start * (1 - share) + stop * share, dtype)


def _diagonal_numbers(rows: Variable | int, columns: Variable | int | None) -> Variable:
    """The matrix whose element `(i, j)` is `j - i`. Without `columns`, it is square."""
    if columns is None:
        columns = rows
    return ops.arange(columns) - ops.shape_padright(ops.arange(rows))


def eye(
    n: Variable | int,
    m: Variable | int | None = None,
    k: Variable | int = 0,
    dtype: DTypeLike | None = None,
) -> Variable:
    """A matrix `(n, m)` with ones on diagonal `k` and zeros elsewhere. By default it is square.

    Diagonal 0 is the main one, and positive ones lie above it.
    """
    return ops.cast(ops.eq(_diagonal_numbers(n, m), k), dtype)


def identity_like(x: Variable | Array) -> Variable:
    """A matrix with the shape and dtype of `x`, with ones on the diagonal and zeros elsewhere."""
    return eye(x.shape[0], x.shape[1], dtype=x.dtype)


def tri(
    N: Variable | int,
    M: Variable | int | None = None,
    k: Variable | int = 0,
    dtype: DTypeLike | None = None,
) -> Variable:
    """A matrix `(N, M)`, square by default, with ones on and below diagonal `k` and zeros above."""
    return ops.cast(_diagonal_numbers(N, M) <= k, dtype)


def tril(m: TensorLike, k: Variable | int = 0) -> Variable:
    """The lower triangle of the last two axes: all above diagonal `k` becomes 0, even NaN."""
    matrix_shape = ops.lengths(as_variable(m))[-2:]
    return ops.gate(_diagonal_numbers(*matrix_shape) <= k, m)


def triu(m: TensorLike, k: Variable | int = 0) -> Variable:
    """The upper triangle of the last two axes: all below diagonal `k` becomes 0, even NaN."""
    matrix_shape = ops.lengths(as_variable(m))[-2:]
    return ops.gate(_diagonal_numbers(*matrix_shape) >= k, m)


def diagonal(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Variable:
    """The elements at `(i, i + offset)` of two axes. A new last axis takes the place of those."""
    x = as_variable(a)
    pair = ops.normal_axes((axis1, axis2), x.ndim)
    others = [axis for axis in range(x.ndim) if axis not in pair]
    x = x.transpose(*others, *pair)
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    index = ops.arange(ops.minimum(*ops.lengths(x)[-2:]))
    return x[..., index, index]


def trace(a: TensorLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Variable:
    """The sum of the elements at `(i, i + offset)` of two axes."""
    return diagonal(a, offset, axis1, axis2).sum(-1)


def diag(v: TensorLike, k: int = 0) -> Variable:
    """Diagonal `k` of a matrix; or, given a vector, the square matrix with it as that diagonal."""
    x = as_variable(v)
    if x.ndim != 1:
        return diagonal(x, k)
    row = pad(x, (max(k, 0), max(-k, 0)))
    return ops.gate(ops.eq(_diagonal_numbers(row.shape[0], None), k), row)
