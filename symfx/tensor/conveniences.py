"""Short forms that NumPy and PyTensor have, for what the other functions do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable

__all__ = [
    "atleast_1d", "atleast_2d", "broadcast_arrays", "choose", "expand_dims", "full", "full_like",
    "matrix_transpose", "mgrid", "moveaxis", "ogrid", "ravel_multi_index", "unravel_index",
]  # fmt: skip


def expand_dims(a: TensorLike, axis: int | Sequence[int]) -> Variable:
    """Insert axes of length 1, which have the numbers `axis` in the result."""
    x = as_variable(a)
    count = len(axis) if isinstance(axis, Sequence) else 1
    return ops.restore_axes(x, ops.normal_axes(axis, x.ndim + count))


def atleast_1d(a: TensorLike) -> Variable:
    """Make a vector of a scalar, and leave any other tensor as it is."""
    return ops.shape_padleft(a, max(0, 1 - as_variable(a).ndim))


def atleast_2d(a: TensorLike) -> Variable:
    """Make a matrix of one row of a scalar or a vector, and leave any other tensor as it is."""
    return ops.shape_padleft(a, max(0, 2 - as_variable(a).ndim))


def moveaxis(
    a: TensorLike, source: int | Sequence[int], destination: int | Sequence[int]
) -> Variable:
    """Move some axes to new places. The others keep their order."""
    x = as_variable(a)
    places = (ops.normal_axes(axes, x.ndim) for axes in (destination, source))
    moved = dict(zip(*places, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in moved.values())
    return x.transpose(
        [moved[place] if place in moved else next(others) for place in range(x.ndim)]
    )


def matrix_transpose(x: TensorLike) -> Variable:
    """Exchange the last two axes."""
    return ops.swapaxes(x, -1, -2)


def full(shape: ops.ShapeLike, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Variable:
    """A tensor of one value, which by default keeps its dtype."""
    return ops.broadcast_to(fill_value if dtype is None else ops.cast(fill_value, dtype), shape)


def full_like(a: TensorLike, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Variable:
    """A tensor of one value, with the shape of `a` and by default with its dtype."""
    x = as_variable(a)
    return full(x.shape, fill_value, dtype or x.dtype)


def broadcast_arrays(*tensors: TensorLike) -> list[Variable]:
    """Give some tensors the shape to which they all broadcast."""
    shape = ops.add_all(*tensors).shape
    return [ops.broadcast_to(x, shape) for x in tensors]


def choose(a: TensorLike, choices: TensorLike, out: None = None, mode: str = "raise") -> Variable:
    """For each element of `a`, that of the choice which it numbers. All broadcast together.

    A number out of range is an IndexError, unless `mode` is "wrap" or "clip".
    """
    if out is not None:
        raise ValueError("choose cannot write to `out`")
    options = (
        ops.stack(broadcast_arrays(*choices))
        if isinstance(choices, (list, tuple))
        else as_variable(choices)
    )
    count = options.shape[0]
    numbers, first = broadcast_arrays(a, options[0])
    if mode == "raise":
        numbers = ops.switch(numbers < 0, count, numbers)
    last = ops.broadcast_to(moveaxis(options, 0, -1), [*first.shape, count])
    chosen = ops.arange(count).take(numbers, mode=mode)
    return ops.squeeze(ops.take_along_axis(last, ops.shape_padright(chosen)), -1)


def unravel_index(indices: TensorLike, dims: Sequence[Any] | Variable) -> tuple[Variable, ...]:
    """Turn positions in C order into an index for each axis of the shape `dims`."""
    extents = list(ops.as_shape(dims))
    rest = ops.cast(indices, "int64")
    rest = ops.Require("unravel_index: an index is out of bounds")(
        rest, (rest >= 0) & (rest < ops.product_of(extents))
    )
    found = []
    for n in reversed(extents):
        rest, index = divmod(rest, n)
        found.append(index)
    return tuple(reversed(found))


def ravel_multi_index(
    multi_index: Sequence[TensorLike], dims: Sequence[Any] | Variable
) -> Variable:
    """Turn an index for each axis of the shape `dims` into positions in C order."""
    position = ops.cast(0, "int64")
    for index, n in zip(map(as_variable, multi_index), ops.as_shape(dims), strict=True):
        require = ops.Require("ravel_multi_index: an index is out of bounds")
        position = position * n + require(index, (index >= 0) & (index < n))
    return position


class Grid:
    """Makes the coordinates of a grid from slices, as in `mgrid[0:3, 0:n:2]`."""

    def __init__(self, is_dense: bool, doc: str) -> None:
        self.is_dense = is_dense
        self.__doc__ = doc

    def __getitem__(self, key: slice | tuple[slice, ...]) -> Any:
        slices = key if isinstance(key, tuple) else (key,)
        if any(isinstance(own.step, complex) for own in slices):
            raise NotImplementedError("a grid takes no complex step; use linspace")
        ranges = [ops.arange(own.start or 0, own.stop, own.step or 1) for own in slices]
        axes = range(len(ranges))
        sparse = [expand_dims(x, [a for a in axes if a != axis]) for axis, x in enumerate(ranges)]
        if not isinstance(key, tuple):
            return ranges[0]
        return broadcast_arrays(*sparse) if self.is_dense else sparse


mgrid = Grid(
    True, "`mgrid[0:3, 0:n]` is a list of the coordinates along each axis, for a whole grid."
)
ogrid = Grid(False, "Like `mgrid`, but each tensor has length 1 along the other axes.")
