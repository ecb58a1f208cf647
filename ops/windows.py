"""Windows that slide over a tensor: their geometry, and the pieces that convolution expands to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from symfx.graph import Apply, TensorLike, Variable, as_variable
from symfx.ir.index import Position, Reader, confine
from symfx.ir.scalar import Scalar, const, select
from symfx.util.checks import check_integer
from symfx.util.dtypes import Array
from symfx.util.traced import are_same

from .base import ArrayOrVariable, Primitive
from .views import View, reshape

__all__ = ["Flip", "Pad", "Patches", "Slide", "per_axis", "resized"]

PerAxis: TypeAlias = int | Sequence[int] | Array
"""An option that is given once for all axes of a window, or for each of them."""

NumpyKey: TypeAlias = tuple[EllipsisType | slice | int, ...]


class Slide(NamedTuple):
    """How a window slides along one axis.

    Cell `k` of window number `i` lies at `i * stride + k * dilation - pad`.
    """

    size: int
    stride: int = 1
    pad: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """How many elements a window spans, from its first cell to its last."""
        return (self.size - 1) * self.dilation + 1

    def whole(self, n: int) -> int:
        """How many windows fit in an axis of length `n` and its padding."""
        return max(0, (n + 2 * self.pad - self.reach) // self.stride + 1)

    def overlap(self, k: int, n: int, count: int) -> tuple[slice, slice]:
        """Of `count` windows, slice those whose cell `k` lies in `range(n)`, and those cells."""
        offset = k * self.dilation - self.pad
        first = max(0, -(offset // self.stride))
        length = max(0, min(count, (n - 1 - offset) // self.stride + 1) - first)
        start = first * self.stride + offset
        return slice(first, first + length), slice(start, start + length * self.stride, self.stride)


def taps(
    slides: Sequence[Slide], lengths: Sequence[int], counts: Sequence[int]
) -> Iterator[tuple[NumpyKey, NumpyKey, NumpyKey]]:
    """Yield three NumPy keys on the last axes, for each cell of a window.

    They select that cell in a filter, the windows in which it lies within the image, and its places
    in the image. `lengths` is the image's size, and `counts` the number of windows along each axis.
    """
    for cell in itertools.product(*(range(slide.size) for slide in slides)):
        windows, places = zip(*map(Slide.overlap, slides, cell, lengths, counts), strict=True)
        yield (..., *cell), (..., *windows), (..., *places)


def per_axis(name: str, value: Any, ndim: int, least: int) -> tuple[int, ...]:
    """Check an option that is given once or for each of `ndim` axes, and return it for each."""
    values = list(value) if isinstance(value, (tuple, list, np.ndarray)) else [value] * ndim
    if len(values) != ndim:
        raise ValueError(f"{name} must be an integer or {ndim} of them, not {value!r}")
    for item in values:
        check_integer(name, item, least, 2**31)
    return tuple(map(int, values))


@dataclass(frozen=True)
class Pad(Primitive):
    """Puts zeros around and between a tensor's elements.

    For each axis, `places` has `(before, step, length)`. Element `i` goes to `before + i * step` in
    an axis of that length, and is dropped if it falls outside.
    """

    places: tuple[tuple[int, int, int], ...]

    def make_node(self, x: TensorLike) -> Apply:
        x = as_variable(x)
        return self.node([x], x.dtype, [length for _, _, length in self.places])

    def compute(self, node: Apply, x: Array) -> Array:
        result = np.zeros(node.outputs[0].static_shape, x.dtype)
        slides = [Slide(1, step, -before) for before, step, _ in self.places]
        for _, kept, places in taps(slides, result.shape, x.shape):
            result[places] = x[kept]
        return result

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,)

    def element(self, node: Apply, at: Position, x: Reader) -> Scalar:
        (source,) = node.inputs
        if 0 in source.static_shape:
            return const(0, source.dtype)
        inside = const(True, "bool")
        position = []
        for index, n, (before, step, _) in zip(at, source.static_shape, self.places, strict=True):
            offset, exists = confine(index - before, (n - 1) * step + 1)
            position.append(offset // step)
            inside &= exists & (offset % step).scalar().eq(0)
        return select(inside, x(position), 0)


def resized(x: Variable, lengths: Mapping[int, int]) -> Variable:
    """Give some axes of `x` other lengths, by dropping their last elements or by adding zeros."""
    shape = [lengths.get(axis, n) for axis, n in enumerate(x.static_shape)]
    return x if are_same(shape, x.static_shape) else Pad(tuple((0, 1, n) for n in shape))(x)


class Phases(NamedTuple):
    """Adjacent remainders of an image's index by the stride, whose pixels meet equally many cells.

    Pixel `i * stride + phase` gets a term from window `i + shift - tap`, for each of `taps`. The
    first of the `number` phases meets the cell `cell + tap * stride`, and the others those after it.
    """

    number: int
    cell: int
    taps: int
    shift: int

    @staticmethod
    def of(slide: Slide) -> list[Phases]:
        """All the phases along one axis, in order."""
        found: list[Phases] = []
        for phase in range(slide.stride):
            shift, cell = divmod(phase + slide.pad, slide.stride)
            taps = len(range(cell, slide.size, slide.stride))
            if found and (found[-1].taps, found[-1].shift) == (taps, shift):
                found[-1] = found[-1]._replace(number=found[-1].number + 1)
            else:
                found.append(Phases(1, cell, taps, shift))
        return found

    def cells(self, filters: Variable, axis: int, stride: int) -> Variable:
        """Replace an axis of cells by two: the taps, and these phases."""
        shape = filters.static_shape
        places = [(0, 1, n) for n in shape]
        places[axis] = (-self.cell, 1, self.taps * stride)
        split = [*shape[:axis], self.taps, stride, *shape[axis + 1 :]]
        return resized(reshape(Pad(tuple(places))(filters), split), {axis + 1: self.number})


@dataclass(frozen=True)
class Patches(View):
    """Gives the cells of each window of some images, without padding.

    It turns `(batch, *image, channels)` into `(batch, *windows, *cells, channels)`.
    """

    slides: tuple[Slide, ...]

    def make_node(self, x: TensorLike) -> Apply:
        x = as_variable(x)
        batch, *image, channels = x.static_shape
        counts = map(Slide.whole, self.slides, image)
        sizes = [slide.size for slide in self.slides]
        return self.node([x], x.dtype, [batch, *counts, *sizes, channels])

    def compute(self, node: Apply, x: Array) -> Array:
        batch_stride, *image_strides, channel_stride = x.strides
        pairs = list(zip(image_strides, self.slides, strict=True))
        window_strides = [n * slide.stride for n, slide in pairs]
        cell_strides = [n * slide.dilation for n, slide in pairs]
        strides = [batch_stride, *window_strides, *cell_strides, channel_stride]
        return np.lib.stride_tricks.as_strided(x, node.outputs[0].static_shape, strides)

    def element(self, node: Apply, at: Position, x: Reader) -> Scalar:
        batch, *middle, channel = at
        rank = len(self.slides)
        parts = zip(middle[:rank], middle[rank:], self.slides, strict=True)
        pixel = [window * slide.stride + cell * slide.dilation for window, cell, slide in parts]
        return x([batch, *pixel, channel])


@dataclass(frozen=True)
class Flip(View):
    """Reverses the windows of some filters, which are the axes after the first two."""

    def make_node(self, x: TensorLike) -> Apply:
        x = as_variable(x)
        return self.node([x], x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array) -> Array:
        return flipped(x)

    def element(self, node: Apply, at: Position, x: Reader) -> Scalar:
        window = zip(at[2:], node.inputs[0].static_shape[2:], strict=True)
        return x([*at[:2], *(index * -1 + (n - 1) for index, n in window)])


def flipped(filters: ArrayOrVariable) -> ArrayOrVariable:
    """Apply `Flip` to a variable, or do the same to an array."""
    if isinstance(filters, np.ndarray):
        return np.flip(filters, tuple(range(2, filters.ndim)))
    return Flip()(filters)
