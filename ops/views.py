"""Ops that rearrange elements. Kernels read through them, so they copy nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from symfx.graph import Apply, Shape, TensorLike, TensorType, Variable, as_variable, show_shape
from symfx.ir.index import Index, Position, Reader, broadcast, unravel
from symfx.ir.scalar import Scalar
from symfx.util.dtypes import Array
from symfx.util.traced import always_equal, are_same

from .axes import NEW_AXIS, AxisRule, broadcast_axes
from .base import AxisLike, Gradients, Pointwise, Primitive, normal_axes
from .shapes import ShapeLike, as_shape, known_extents, lengths, product_of

__all__ = [
    "Broadcast", "Contiguous", "DimShuffle", "Reshape", "SpecifyShape", "SumTo", "View",
    "broadcast_to", "dimshuffle", "flatten", "reshape", "restore_axes", "shape_padaxis",
    "shape_padleft", "shape_padright", "specify_shape", "squeeze", "sum_to", "swapaxes",
    "transpose",
]  # fmt: skip


class View(Primitive):
    """An op that only picks elements of its first input, so that a kernel can read through it."""

    @property
    def is_view(self) -> bool:
        return True


@dataclass(frozen=True)
class DimShuffle(View):
    """Reorders, inserts and drops axes.

    Output axis `i` is input axis `order[i]`, or a new one of length 1 for "x". An input axis that
    `order` leaves out must have length 1.
    """

    order: tuple[int | str, ...]

    def make_node(self, x: TensorLike) -> Apply:
        x = as_variable(x)
        kept = [axis for axis in self.order if axis != "x"]
        if len(set(kept)) < len(kept) or not set(kept) <= set(range(x.ndim)):
            raise ValueError(f"{self.order} is not a pattern for a tensor of rank {x.ndim}")
        for axis, n in enumerate(x.type.shape):
            if axis not in kept and n not in (1, None):
                raise ValueError(f"cannot drop axis {axis}, whose length is {n}")
        shape = [1 if axis == "x" else x.type.shape[int(axis)] for axis in self.order]
        return self.node([x], x.dtype, shape)

    def compute(self, node: Apply, x: Array) -> Array:
        kept = [int(axis) for axis in self.order if axis != "x"]
        dropped = [axis for axis in range(x.ndim) if axis not in kept]
        shape = [1 if axis == "x" else x.shape[int(axis)] for axis in self.order]
        return x.transpose(kept + dropped).reshape(shape)

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Gradients:
        back = tuple(self.order.index(a) if a in self.order else "x" for a in range(x.ndim))
        return [DimShuffle(back)(g)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        for new, old in enumerate(self.order):
            if isinstance(old, int):
                yield AxisRule({0: old}, new)
        shifted = [axis if axis == "x" else int(axis) + 1 for axis in self.order]
        yield AxisRule({0: NEW_AXIS}, NEW_AXIS, op=DimShuffle((0, *shifted)))

    def element(self, node: Apply, at: Position, x: Reader) -> Scalar:
        source = dict(zip(self.order, at, strict=True))
        return x([source.get(axis, Index()) for axis in range(node.inputs[0].ndim)])

    def __str__(self) -> str:
        return f"DimShuffle{{{','.join(map(str, self.order))}}}"


@dataclass(frozen=True)
class Contiguous(Pointwise):
    """Copies a tensor in C order, for an expansion that needs a certain layout in memory."""

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,)

    def formula(self, *inputs: Scalar) -> Scalar:
        return inputs[0]

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Gradients:
        return [g]


class Shaping(Primitive):
    """An op whose inputs are a tensor and the shape to give it. A subclass defines `fit`."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (1,)

    def make_node(self, x: TensorLike, shape: ShapeLike) -> Apply:
        x, shape = as_variable(x), as_shape(shape)
        return self.node([x, shape], x.dtype, self.fit(x.type.shape, known_extents(shape)))

    def fit(self, source: Shape, target: Shape) -> Sequence[int | None]:
        """Check that the shape `source` can become `target`, and return the output's shape."""
        raise NotImplementedError

    def simplify(self, node: Apply) -> Variable | None:
        x = node.inputs[0]
        return x if are_same(x.static_shape, node.outputs[0].static_shape) else None


def _is_known(shape: Shape) -> TypeGuard[tuple[int, ...]]:
    return None not in shape


@dataclass(frozen=True)
class Reshape(Shaping, View):
    """Gives the elements, in C order, another shape. One extent may be -1, and is then inferred."""

    def fit(self, source: Shape, target: Shape) -> Sequence[int | None]:
        if target.count(-1) > 1:
            raise ValueError(f"only one extent of {show_shape(target)} may be -1")
        if not _is_known(source) or not _is_known(target):
            return [None if n == -1 else n for n in target]
        size = math.prod(source)
        given = math.prod(n for n in target if n != -1)
        shape = [size // given if n == -1 and given else n for n in target]
        if math.prod(shape) != size or -1 in shape:
            raise ValueError(f"cannot reshape {show_shape(source)} to {show_shape(target)}")
        return shape

    def compute(self, node: Apply, x: Array, shape: Array) -> Array:
        return x.reshape(shape)

    def pullback(self, g: Variable, y: Variable, x: Variable, shape: Variable) -> Gradients:
        return [self(g, x.shape)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        """Only a new axis has a rule. An old one may be split or merged.

        `passes/sharding.py` follows an old axis by its stride instead.
        """
        return [AxisRule({0: NEW_AXIS}, NEW_AXIS, shape=1, op=self)]

    def element(self, node: Apply, at: Position, x: Reader, shape: Reader) -> Scalar:
        return x(_regrouped(at, node.outputs[0].static_shape, node.inputs[0].static_shape))


@dataclass(frozen=True)
class SpecifyShape(Shaping, View):
    """Returns a tensor as it is, and raises `error` if it does not have the given shape."""

    error: type[Exception] = ValueError
    what: str = ""
    """The name by which the error calls the tensor."""

    def fit(self, source: Shape, target: Shape) -> Sequence[int | None]:
        if not TensorType("bool", source).admits(target):
            message = f"expected the shape {show_shape(target)}, not {show_shape(source)}"
            raise self.error(f"{self.what}: {message}" if self.what else message)
        return [b if a is None else a for a, b in zip(source, target, strict=True)]

    def pullback(self, g: Variable, y: Variable, x: Variable, shape: Variable) -> Gradients:
        return [g]


def _check_stretch(small: Shape, large: Shape) -> None:
    """Raise an error if the shape `small` cannot be broadcast to `large`."""
    pairs = zip(reversed(small), reversed(large), strict=False)
    differ = any(a not in (1, None, b) and b is not None for a, b in pairs)
    if len(small) > len(large) or differ:
        raise ValueError(f"cannot broadcast {show_shape(small)} to {show_shape(large)}")


@dataclass(frozen=True)
class Broadcast(Shaping, View):
    """Repeats a tensor along new leading axes, and along those of length 1, to fill a shape."""

    def fit(self, source: Shape, target: Shape) -> Sequence[int | None]:
        _check_stretch(source, target)
        return target

    def compute(self, node: Apply, x: Array, shape: Array) -> Array:
        return np.broadcast_to(x, tuple(shape))

    def pullback(self, g: Variable, y: Variable, x: Variable, shape: Variable) -> Gradients:
        return [sum_to(g, x.shape)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        ndim = node.outputs[0].ndim
        for axis in range(ndim):
            yield AxisRule(broadcast_axes({0: node.inputs[0]}, ndim, axis), axis, shape=1)

    def element(self, node: Apply, at: Position, x: Reader, shape: Reader) -> Scalar:
        return x(broadcast(at, node.inputs[0].static_shape))


@dataclass(frozen=True)
class SumTo(Shaping):
    """Sums over the axes that turn out to have been stretched. It is the adjoint of `Broadcast`."""

    def fit(self, source: Shape, target: Shape) -> Sequence[int | None]:
        _check_stretch(target, source)
        return target

    @staticmethod
    def _axes(source: Sequence[int], target: Sequence[int]) -> tuple[int, ...]:
        """The axes of `source` to sum over."""
        padded = [1] * (len(source) - len(target)) + list(target)
        return tuple(axis for axis, n in enumerate(source) if n != padded[axis])

    def compute(self, node: Apply, x: Array, shape: Array) -> Array:
        accumulator = "float64" if x.dtype.kind == "f" else None
        return np.reshape(x.sum(self._axes(x.shape, shape.tolist()), accumulator), shape)

    def pullback(self, g: Variable, y: Variable, x: Variable, shape: Variable) -> Gradients:
        return [broadcast_to(g, x.shape)]

    def expand(self, node: Apply) -> Variable:
        x, shape = node.inputs
        axes = self._axes(x.static_shape, node.outputs[0].static_shape)
        return reshape(x.sum(axes, x.dtype), shape)


def dimshuffle(x: TensorLike, pattern: Sequence[int | str]) -> Variable:
    """Reorder the axes of `x`. An "x" inserts an axis of length 1, and such axes may be omitted."""
    x = as_variable(x)
    order = tuple(axis if isinstance(axis, str) else int(axis) for axis in pattern)
    if any(n is None for axis, n in enumerate(x.type.shape) if axis not in order):
        raise ValueError(
            f"dimshuffle: {order} drops an axis of {x.type} not known to have length 1"
        )
    return x if order == tuple(range(x.ndim)) else DimShuffle(order)(x)


def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Variable:
    """Put the axes of `x` in the order `axes`, or by default in reverse order."""
    x = as_variable(x)
    order = range(x.ndim)[::-1] if axes is None else normal_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"transpose: {axes} is not an order of the axes of {x.type}")
    return dimshuffle(x, order)


def swapaxes(x: TensorLike, axis1: int, axis2: int) -> Variable:
    """Exchange two axes of `x`."""
    order = list(range(as_variable(x).ndim))
    (first,) = normal_axes(axis1, len(order))
    (second,) = normal_axes(axis2, len(order))
    order[first], order[second] = second, first
    return dimshuffle(x, order)


def squeeze(x: TensorLike, axis: AxisLike = None) -> Variable:
    """Drop the given axes, which must have length 1, or by default all known to have it."""
    x = as_variable(x)
    if axis is not None:
        return DimShuffle(tuple(a for a in range(x.ndim) if a not in normal_axes(axis, x.ndim)))(x)
    return dimshuffle(x, [a for a, n in enumerate(x.type.shape) if n != 1])


def restore_axes(x: Variable, axes: Sequence[int]) -> Variable:
    """Insert axes of length 1, which have the given numbers in the result."""
    old = iter(range(x.ndim))
    return dimshuffle(x, ["x" if a in axes else next(old) for a in range(x.ndim + len(axes))])


def shape_padaxis(t: TensorLike, axis: int) -> Variable:
    """Insert an axis of length 1, which has the number `axis` in the result."""
    x = as_variable(t)
    return restore_axes(x, normal_axes(axis, x.ndim + 1))


def shape_padleft(t: TensorLike, n_ones: int = 1) -> Variable:
    """Insert `n_ones` axes of length 1 before the first axis."""
    return restore_axes(as_variable(t), range(n_ones))


def shape_padright(t: TensorLike, n_ones: int = 1) -> Variable:
    """Append `n_ones` axes of length 1 after the last axis."""
    x = as_variable(t)
    return restore_axes(x, range(x.ndim, x.ndim + n_ones))


def reshape(x: TensorLike, newshape: ShapeLike, ndim: int | None = None) -> Variable:
    """Give the elements of `x`, in C order, another shape. An extent of -1 is inferred.

    `ndim` is needed only if `newshape` is a symbolic vector of unknown length.
    """
    return Reshape()(x, as_shape(newshape, ndim))


def flatten(x: TensorLike, ndim: int = 1) -> Variable:
    """Keep the first `ndim - 1` axes of `x`, and join the others into one, in C order."""
    x = as_variable(x)
    if not 1 <= ndim <= max(x.ndim, 1):
        raise ValueError(f"flatten: cannot make rank {ndim} from {x.type}")
    if ndim == x.ndim:
        return x
    extents = lengths(x)
    return reshape(x, [*extents[: ndim - 1], product_of(extents[ndim - 1 :])])


def specify_shape(x: TensorLike, shape: ShapeLike) -> Variable:
    """Return `x` with its shape declared. It is a ValueError if it turns out to have another."""
    return SpecifyShape()(x, as_shape(shape, as_variable(x).ndim))


def broadcast_to(x: TensorLike, shape: ShapeLike) -> Variable:
    """Repeat `x` to fill `shape`, by NumPy's rules of broadcasting."""
    return Broadcast()(x, shape)


def sum_to(x: Variable, shape: ShapeLike) -> Variable:
    """Sum `x` down to `shape`, over the axes along which that shape would be broadcast."""
    return SumTo()(x, shape)


def _regrouped(position: Position, shape: Sequence[int], other: Sequence[int]) -> list[Index]:
    """Find the same element in another shape. Axes that the two shapes do not mix are kept apart."""
    result: list[Index] = []
    flat = Index()  # The position among the axes that have no counterpart in `other` yet,
    size = 1  # and the number of their elements.
    for index, n in zip(position, shape, strict=True):
        flat = flat * n + index
        size = size * n
        start = len(result)
        for stop in range(start + 1, len(other) + 1):
            if always_equal(math.prod(other[start:stop]), size):
                result += unravel(flat, other[start:stop])
                flat = Index()
                size = 1
                break
    return result + unravel(flat, other[len(result) :])
