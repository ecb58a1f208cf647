"""Ops that rearrange elements. Kernels read through them, so they copy nothing."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, TensorType, Variable, as_variable, show_shape
from symfx.ir.index import Index, Position, Reader, broadcast, regroup
from symfx.ir.scalar import Scalar
from symfx.util.dtypes import Array

from .axes import NEW_AXIS, AxisRule, broadcast_axes
from .base import Pointwise, Primitive, normal_axes
from .shapes import as_shape, known_extents, lengths, product_of

__all__ = [
    "Broadcast", "Contiguous", "DimShuffle", "Reshape", "SpecifyShape", "SumTo", "View",
    "broadcast_to", "dimshuffle", "flatten", "reshape", "restore_axes", "shape_padaxis",
    "shape_padleft", "shape_padright", "specify_shape", "squeeze", "swapaxes", "transpose",
]  # fmt: skip


class View(Primitive):
    @property
    def is_view(self) -> bool:
        return True


@dataclass(frozen=True)
class DimShuffle(View):
    """Output axis `i` is input axis `order[i]`, or a new one for "x". Omitted axes have length 1."""

    order: tuple[int | str, ...]

    def make_node(self, x: Any) -> Apply:
        x = as_variable(x)
        kept = [axis for axis in self.order if axis != "x"]
        if len(set(kept)) < len(kept) or not set(kept) <= set(range(x.ndim)):
            raise ValueError(f"{self.order} is not a pattern for a tensor of rank {x.ndim}")
        for axis, n in enumerate(x.type.shape):
            if axis not in kept and n not in (1, None):
                raise ValueError(f"cannot drop axis {axis}, whose length is {n}")
        shape = [1 if axis == "x" else x.type.shape[int(axis)] for axis in self.order]
        return self.node([x], x.dtype, shape)

    def compute(self, node: Apply, x: Array) -> Any:
        kept = [int(axis) for axis in self.order if axis != "x"]
        moved = x.transpose(kept + [axis for axis in range(x.ndim) if axis not in kept])
        return moved.reshape([1 if axis == "x" else x.shape[int(axis)] for axis in self.order])

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Sequence[Any]:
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
    """A copy in C order, for an expansion that needs a certain layout in memory."""

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,)

    def formula(self, *inputs: Scalar) -> Scalar:
        return inputs[0]

    def pullback(self, g: Variable, y: Variable, x: Variable) -> Sequence[Any]:
        return [g]


class Shaping(Primitive):
    """An op of a tensor and the shape to give it."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (1,)

    def make_node(self, x: Any, shape: Any) -> Apply:
        x, shape = as_variable(x), as_shape(shape)
        return self.node([x, shape], x.dtype, self.fit(x.type.shape, known_extents(shape)))

    def fit(self, source: tuple[Any, ...], target: tuple[Any, ...]) -> Sequence[int | None]:
        """Check that the shapes suit each other, and return the output's."""
        raise NotImplementedError

    def simplify(self, node: Apply) -> Variable | None:
        x = node.inputs[0]
        return x if x.static_shape == node.outputs[0].static_shape else None


@dataclass(frozen=True)
class Reshape(Shaping, View):
    """The elements in C order, in another shape. One extent may be -1."""

    def fit(self, source: tuple[Any, ...], target: tuple[Any, ...]) -> Sequence[int | None]:
        if target.count(-1) > 1:
            raise ValueError(f"only one extent of {show_shape(target)} may be -1")
        if None in source or None in target:
            return [None if n == -1 else n for n in target]
        size, known = math.prod(source), math.prod(n for n in target if n != -1)
        shape = [size // known if n == -1 and known else n for n in target]
        if math.prod(shape) != size or -1 in shape:
            raise ValueError(f"cannot reshape {show_shape(source)} to {show_shape(target)}")
        return shape

    def compute(self, node: Apply, x: Array, shape: Array) -> Any:
        return x.reshape(shape)

    def pullback(self, g: Variable, y: Variable, x: Variable, shape: Variable) -> Sequence[Any]:
        return [self(g, x.shape)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        """An old axis may be split or merged, which `passes/sharding.py` follows by its stride."""
        return [AxisRule({0: NEW_AXIS}, NEW_AXIS, shape=1, op=self)]

    def element(self, node: Apply, at: Position, x: Reader, shape: Reader) -> Scalar:
        return x(regroup(at, node.outputs[0].static_shape, node.inputs[0].static_shape))


@dataclass(frozen=True)
class SpecifyShape(Shaping, View):
    """The tensor, which must have the shape."""

    error: type[Exception] = ValueError
    what: str = ""  # whose shape it is

    def fit(self, source: tuple[Any, ...], target: tuple[Any, ...]) -> Sequence[int | None]:
        if not TensorType("bool", source).admits(target):
            message = f"expected the shape {show_shape(target)}, not {show_shape(source)}"
            raise self.error(f"{self.what}: {message}" if self.what else message)
        return [b if a is None else a for a, b in zip(source, target, strict=True)]

    def pullback(self, g: Variable, y: Variable, x: Variable, shape: Variable) -> Sequence[Any]:
        return [g]


def _check_stretch(small: tuple[Any, ...], large: tuple[Any, ...]) -> None:
    pairs = zip(small[::-1], large[::-1], strict=False)
    if len(small) > len(large) or any(a not in (1, None, b) and b is not None for a, b in pairs):
        raise ValueError(f"cannot broadcast {show_shape(small)} to {show_shape(large)}")


@dataclass(frozen=True)
class Broadcast(Shaping, View):
    def fit(self, source: tuple[Any, ...], target: tuple[Any, ...]) -> Sequence[int | None]:
        _check_stretch(source, target)
        return target

    def compute(self, node: Apply, x: Array, shape: Array) -> Any:
        return np.broadcast_to(x, tuple(shape))

    def pullback(self, g: Variable, y: Variable, x: Variable, shape: Variable) -> Sequence[Any]:
        return [sum_to(g, x.shape)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        ndim = node.outputs[0].ndim
        for axis in range(ndim):
            yield AxisRule(broadcast_axes({0: node.inputs[0]}, ndim, axis), axis, shape=1)

    def element(self, node: Apply, at: Position, x: Reader, shape: Reader) -> Scalar:
        return x(broadcast(at, node.inputs[0].static_shape))


@dataclass(frozen=True)
class SumTo(Shaping):
    """The adjoint of broadcasting: sums over the axes that turn out to have been stretched."""

    def fit(self, source: tuple[Any, ...], target: tuple[Any, ...]) -> Sequence[int | None]:
        _check_stretch(target, source)
        return target

    @staticmethod
    def _axes(source: Sequence[int], target: Sequence[int]) -> tuple[int, ...]:
        padded = [1] * (len(source) - len(target)) + list(target)
        return tuple(axis for axis, n in enumerate(source) if n != padded[axis])

    def compute(self, node: Apply, x: Array, shape: Array) -> Any:
        wide = "float64" if x.dtype.kind == "f" else None
        return x.sum(self._axes(x.shape, shape.tolist()), wide).reshape(shape)

    def pullback(self, g: Variable, y: Variable, x: Variable, shape: Variable) -> Sequence[Any]:
        return [broadcast_to(g, x.shape)]

    def expand(self, node: Apply) -> Variable:
        x, shape = node.inputs
        return reshape(
            x.sum(self._axes(x.static_shape, node.outputs[0].static_shape), x.dtype), shape
        )


def dimshuffle(x: Any, pattern: Sequence[Any]) -> Variable:
    x = as_variable(x)
    order = tuple(axis if isinstance(axis, str) else int(axis) for axis in pattern)
    if any(n is None for axis, n in enumerate(x.type.shape) if axis not in order):
        raise ValueError(
            f"dimshuffle: {order} drops an axis of {x.type} not known to have length 1"
        )
    return x if order == tuple(range(x.ndim)) else DimShuffle(order)(x)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Variable:
    x = as_variable(x)
    order = range(x.ndim)[::-1] if axes is None else normal_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"transpose: {axes} is not an order of the axes of {x.type}")
    return dimshuffle(x, order)


def swapaxes(x: Any, axis1: int, axis2: int) -> Variable:
    order = list(range(as_variable(x).ndim))
    (a,), (b,) = normal_axes(axis1, len(order)), normal_axes(axis2, len(order))
    order[a], order[b] = b, a
    return dimshuffle(x, order)


def squeeze(x: Any, axis: Any = None) -> Variable:
    """Drop axes of length 1: by default, those that are known to have it."""
    x = as_variable(x)
    if axis is not None:
        return DimShuffle(tuple(a for a in range(x.ndim) if a not in normal_axes(axis, x.ndim)))(x)
    return dimshuffle(x, [a for a, n in enumerate(x.type.shape) if n != 1])


def restore_axes(x: Variable, axes: Sequence[int]) -> Variable:
    """Insert axes of length 1, which have the given numbers in the result."""
    old = iter(range(x.ndim))
    return dimshuffle(x, ["x" if a in axes else next(old) for a in range(x.ndim + len(axes))])


def shape_padaxis(t: Any, axis: int) -> Variable:
    x = as_variable(t)
    return restore_axes(x, normal_axes(axis, x.ndim + 1))


def shape_padleft(t: Any, n_ones: int = 1) -> Variable:
    return restore_axes(as_variable(t), range(n_ones))


def shape_padright(t: Any, n_ones: int = 1) -> Variable:
    x = as_variable(t)
    return restore_axes(x, range(x.ndim, x.ndim + n_ones))


def reshape(x: Any, newshape: Any, ndim: int | None = None) -> Variable:
    result: Variable = Reshape()(x, as_shape(newshape, ndim))
    return result


def flatten(x: Any, ndim: int = 1) -> Variable:
    """Keep the first `ndim - 1` axes, and join the others."""
    x = as_variable(x)
    if not 1 <= ndim <= max(x.ndim, 1):
        raise ValueError(f"flatten: cannot make rank {ndim} from {x.type}")
    extents = lengths(x)
    return (
        x if ndim == x.ndim else reshape(x, [*extents[: ndim - 1], product_of(extents[ndim - 1 :])])
    )


def specify_shape(x: Any, shape: Any) -> Variable:
    """`x`. It is an error if its shape turns out to be another."""
    return SpecifyShape()(x, as_shape(shape, as_variable(x).ndim))


def broadcast_to(x: Any, shape: Any) -> Variable:
    result: Variable = Broadcast()(x, shape)
    return result


def sum_to(x: Variable, shape: Any) -> Variable:
    result: Variable = SumTo()(x, shape)
    return result
