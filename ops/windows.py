"""Windows that slide over a tensor: their geometry, and the pieces that convolution expands to."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symfx.graph import Apply, as_variable
from symfx.ir.index import Position, Reader, confine
from symfx.ir.scalar import Scalar, const, select
from symfx.util.checks import check_integer
from symfx.util.dtypes import Array

from .base import Primitive
from .views import View

__all__ = ["Flip", "Pad", "Patches", "Slide", "per_axis"]


class Slide(NamedTuple):
    """Along one axis, cell `k` of window `o` lies at `o * stride + k * dilation - pad`."""

    size: int
    stride: int = 1
    pad: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def whole(self, n: int) -> int:
        """How many windows fit in an axis of length `n` and its padding."""
        return max(0, (n + 2 * self.pad - self.reach) // self.stride + 1)

    def overlap(self, k: int, n: int, count: int) -> tuple[slice, slice]:
        """Those of `count` windows whose cell `k` lies within the axis, and those cells."""
        offset = k * self.dilation - self.pad
        first = max(0, -(offset // self.stride))
        length = max(0, min(count, (n - 1 - offset) // self.stride + 1) - first)
        start = first * self.stride + offset
        return slice(first, first + length), slice(start, start + length * self.stride, self.stride)


def taps(
    slides: Sequence[Slide], lengths: Sequence[int], counts: Sequence[int]
) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]]:
    """For each cell of a window, NumPy keys on the last axes: of that cell in a filter, of the
    windows in which it exists, and of its places in the image."""
    for cell in itertools.product(*(range(slide.size) for slide in slides)):
        windows, places = zip(*map(Slide.overlap, slides, cell, lengths, counts), strict=True)
        yield (..., *cell), (..., *windows), (..., *places)


def per_axis(name: str, value: Any, ndim: int, least: int) -> tuple[int, ...]:
    """An option given once, or for each of `ndim` axes."""
    values = list(value) if isinstance(value, (tuple, list, np.ndarray)) else [value] * ndim
    if len(values) != ndim:
        raise ValueError(f"{name} must be an integer or {ndim} of them, not {value!r}")
    for item in values:
        check_integer(name, item, least, 2**31)
    return tuple(map(int, values))


@dataclass(frozen=True)
class Pad(Primitive):
    """Zeros around and between elements. For each axis, `(before, step, length)` puts element `i`
    at `before + i * step` in an axis of that length, if it falls within it."""

    places: tuple[tuple[int, int, int], ...]

    def make_node(self, x: Any) -> Apply:
        x = as_variable(x)
        return self.node([x], x.dtype, [length for _, _, length in self.places])

    def compute(self, node: Apply, x: Array) -> Any:
        result = np.zeros(node.outputs[0].static_shape, x.dtype)
        slides = [Slide(1, step, -before) for before, step, _ in self.places]
        for _, kept, places in taps(slides, result.shape, x.shape):
            result[places] = x[kept]
        return result

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,)

    def element(self, node: Apply, at: Position, x: Reader) -> Scalar:
        (source,), inside, position = node.inputs, const(True, "bool"), []
        if 0 in source.static_shape:
            return const(0, source.dtype)
        for index, n, (before, step, _) in zip(at, source.static_shape, self.places, strict=True):
            offset, exists = confine(index - before, (n - 1) * step + 1)
            position.append(offset // step)
            inside &= exists & (offset % step).scalar().eq(0)
        return select(inside, x(position), 0)


@dataclass(frozen=True)
class Patches(View):
    """From `(batch, *image, channels)` to `(batch, *windows, *cells, channels)`, without padding."""

    slides: tuple[Slide, ...]

    def make_node(self, x: Any) -> Apply:
        x = as_variable(x)
        batch, *image, channels = x.static_shape
        counts, sizes = map(Slide.whole, self.slides, image), (s.size for s in self.slides)
        return self.node([x], x.dtype, [batch, *counts, *sizes, channels])

    def compute(self, node: Apply, x: Array) -> Any:
        first, *image, last = x.strides
        pairs = list(zip(image, self.slides, strict=True))
        steps = [n * s.stride for n, s in pairs] + [n * s.dilation for n, s in pairs]
        return np.lib.stride_tricks.as_strided(
            x, node.outputs[0].static_shape, [first, *steps, last]
        )

    def element(self, node: Apply, at: Position, x: Reader) -> Scalar:
        windows, cells = at[1 : len(at) // 2], at[len(at) // 2 : -1]
        parts = zip(windows, cells, self.slides, strict=True)
        return x([at[0], *(o * s.stride + k * s.dilation for o, k, s in parts), at[-1]])


@dataclass(frozen=True)
class Flip(View):
    """Filters with their windows, the axes after the first two, reversed."""

    def make_node(self, x: Any) -> Apply:
        x = as_variable(x)
        return self.node([x], x.dtype, x.type.shape)

    def compute(self, node: Apply, x: Array) -> Any:
        return flipped(x)

    def element(self, node: Apply, at: Position, x: Reader) -> Scalar:
        window = zip(at[2:], node.inputs[0].static_shape[2:], strict=True)
        return x([*at[:2], *(index * -1 + (n - 1) for index, n in window)])


def flipped(filters: Any) -> Any:
    """`Flip`, of a variable or an array."""
    if isinstance(filters, np.ndarray):
        return np.flip(filters, tuple(range(2, filters.ndim)))
    return Flip()(filters)
