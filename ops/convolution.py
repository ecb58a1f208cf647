"""Convolution in any number of dimensions, and its two adjoints.

Images are `(batch, channels, *space)` and filters `(filters, channels / groups, *window)`. Each op
expands to a matrix product that loads patches from a padded copy with the channels last, so that
a row of a window is one run in memory.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, Shape, Variable, as_variable, show_shape
from symfx.util import dtypes
from symfx.util.dtypes import Array

from .axes import AxisRule
from .base import common_extent
from .products import Contraction, Dot, Multiply, Terms
from .shapes import as_shape, known_extents
from .views import Contiguous, reshape
from .windows import Pad, Patches, Slide, flipped, taps

__all__ = ["Conv", "ConvFilterGrad", "ConvInputGrad", "Geometry"]


@dataclass(frozen=True)
class Geometry:
    border: str | tuple[int, ...]  # "full", "half", or the zeros on each side of each axis
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    flip: bool

    def slide(self, axis: int, size: int) -> Slide:
        bare = Slide(size, self.stride[axis], 0, self.dilation[axis])
        if isinstance(self.border, str):
            return bare._replace(pad=bare.reach - 1 if self.border == "full" else bare.reach // 2)
        return bare._replace(pad=self.border[axis])

    def slides(self, filters: Sequence[int]) -> list[Slide]:
        return [self.slide(axis, size) for axis, size in enumerate(filters[2:])]

    def output(self, images: Shape, filters: Shape) -> Shape:
        """The result's shape, after checking the operands'."""
        rank = len(self.stride) + 2
        if (len(images), len(filters)) != (rank, rank):
            raise TypeError(f"images and filters must both have rank {rank}")
        (batch, channels, *space), (count, depth, *window) = images, filters
        if count is not None and count % self.groups:
            raise ValueError(f"{count} filters do not divide into {self.groups} groups")
        if channels is not None and depth is not None and channels != depth * self.groups:
            groups = f" in each of {self.groups} groups" * (self.groups > 1)
            raise ValueError(f"the images have {channels} channels, the filters {depth}{groups}")
        counts = [
            None if n is None or size is None else size and self.slide(axis, size).whole(n)
            for axis, (n, size) in enumerate(zip(space, window, strict=True))
        ]
        if 0 in counts:
            sizes = show_shape(tuple(window)), show_shape(tuple(space))
            raise ValueError("a filter of size {} does not fit in an image of {}".format(*sizes))
        return batch, count, *counts


def _channels_last(x: Variable) -> Variable:
    return x.transpose(0, *range(2, x.ndim), 1)


def _split(x: Any, axis: int, groups: int) -> Any:
    """An array or a variable with one axis divided into groups."""
    shape = x.static_shape if isinstance(x, Variable) else x.shape
    return x.reshape((*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :]))


@dataclass(frozen=True)
class Convolving(Contraction):
    """One of the three ways to contract two of (images, filters, result) into the other."""

    geometry: Geometry

    def expand(self, node: Apply) -> Variable:
        return self.as_matrices(node, lambda a, b, terms: Dot()(a, b))

    def _taps(self, x: Array, w: Array, y: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For each cell of the filters, the views of the three arrays that it connects."""
        groups, slides = self.geometry.groups, self.geometry.slides(w.shape)
        w = _split(flipped(w) if self.geometry.flip else w, 0, groups)
        for cell, windows, places in taps(slides, x.shape[2:], y.shape[2:]):
            yield _split(x, 1, groups)[places], w[cell], _split(y, 1, groups)[windows]

    def _operands(self, node: Apply, *arrays: Array) -> list[Array]:
        """The first two arrays, and zeros for the output, all in its dtype."""
        dtype = node.outputs[0].dtype
        a, b, *shape = arrays
        extents: Any = shape[0] if shape else self.geometry.output(a.shape, b.shape)
        return [a.astype(dtype, copy=False), b.astype(dtype, copy=False), np.zeros(extents, dtype)]

    def _patches(
        self, x: Variable, pad: Pad, slides: Sequence[Slide]
    ) -> tuple[Variable, list[int]]:
        """A matrix for each group, with a row for each window of the padded images; and the order
        of the axes that its rows run through.

        Where there is padding, the batch comes last, so that blocks of rows meet it together and
        products can skip it. That cuts a window's rows into cells, which needs many channels.
        """
        x, space = _channels_last(x), range(1, x.ndim - 1)
        padded, last = pad(x), x.ndim - 1
        batch_last = (
            padded.static_shape != x.static_shape
            and x.static_shape[-1] >= 16 * self.geometry.groups
        )
        order = [*space, 0] if batch_last else [0, *space]
        stored = Contiguous()(padded.transpose(*order, last))
        stored = stored.transpose(np.argsort([*order, last]))
        patches = Patches(tuple(s._replace(pad=0) for s in slides))(stored)
        patches = patches.transpose(*order, *range(last, patches.ndim))
        shape = patches.static_shape
        rows, cells = math.prod(shape[:last]), math.prod(shape[last:-1])
        groups, depth = self.geometry.groups, shape[-1] // self.geometry.groups
        grouped = reshape(patches, [rows, cells, groups, depth]).transpose(2, 0, 1, 3)
        return reshape(grouped, [groups, rows, cells * depth]), [a and a + 1 for a in order]

    def _image_patches(self, x: Variable, filters: Sequence[int]) -> tuple[Variable, list[int]]:
        slides = self.geometry.slides(filters)
        pads = zip(
            [0, *(slide.pad for slide in slides), 0], _channels_last(x).static_shape, strict=True
        )
        return self._patches(x, Pad(tuple((pad, 1, n + 2 * pad) for pad, n in pads)), slides)

    @staticmethod
    def _apply(
        multiply: Multiply,
        patches: Variable,
        order: list[int],
        filters: Variable,
        flip: bool,
        shape: Sequence[int],
    ) -> Variable:
        """Images of `shape`, from filters that are `(groups, outputs, inputs, *window)` and have
        been flipped if `flip`."""
        matrices = Contiguous()(filters.transpose(0, *range(3, filters.ndim), 2, 1))
        (groups, _, terms), cells = patches.static_shape, tuple(range(filters.ndim - 3))
        product = multiply(
            patches,
            reshape(matrices, [groups, terms, filters.static_shape[1]]),
            Terms(matrices.static_shape[1:-1], (len(cells), *cells), cells if flip else ()),
        )
        pixels = reshape(product.transpose(1, 0, 2), [shape[axis] for axis in (*order, 1)])
        return pixels.transpose(np.argsort([*order, 1]))


@dataclass(frozen=True)
class Conv(Convolving):
    def make_node(self, x: Any, w: Any) -> Apply:
        x, w = as_variable(x), as_variable(w)
        shape = self.geometry.output(x.type.shape, w.type.shape)
        return self.node([x, w], dtypes.promote([x.dtype, w.dtype]), shape)

    def compute(self, node: Apply, *arrays: Array) -> Any:
        x, w, y = self._operands(node, *arrays)
        for image, cell, result in self._taps(x, w, y):
            result += np.einsum("bgc...,gfc->bgf...", image, cell, optimize=True)
        return y

    def pullback(self, g: Variable, y: Variable, x: Variable, w: Variable) -> Sequence[Any]:
        return [
            ConvInputGrad(self.geometry)(g, w, x.shape),
            ConvFilterGrad(self.geometry)(x, g, w.shape),
        ]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return [AxisRule({0: 0}, 0)]

    def summed(self, operand: int, ndim: int) -> tuple[int, ...]:
        return tuple(range(1, ndim))

    def groups(self, operand: int) -> int:
        return 1 if operand else self.geometry.groups

    def as_matrices(self, node: Apply, multiply: Multiply) -> Variable:
        (x, w), (y,) = node.inputs, node.outputs
        filters = _split(flipped(w) if self.geometry.flip else w, 0, self.geometry.groups)
        patches = self._image_patches(x, w.static_shape)
        return self._apply(multiply, *patches, filters, self.geometry.flip, y.static_shape)


@dataclass(frozen=True)
class ConvAdjoint(Convolving):
    """Its third input is its output's shape, which a stride would hide."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (2,)

    def roles(self, a: Shape, b: Shape, output: Shape) -> tuple[Shape, Shape, Shape]:
        """The shapes of the images, the filters and the convolution's result."""
        raise NotImplementedError

    def make_node(self, a: Any, b: Any, shape: Any) -> Apply:
        a, b, shape = as_variable(a), as_variable(b), as_shape(shape)
        images, filters, result = self.roles(a.type.shape, b.type.shape, known_extents(shape))
        expected = self.geometry.output(images, filters)
        try:
            for pair in zip(expected, result, strict=True):
                common_extent(pair)
        except ValueError:
            shapes = map(show_shape, (images, filters, expected, result))
            raise ValueError("images {} and filters {} give {}, not {}".format(*shapes)) from None
        return self.node([a, b, shape], dtypes.promote([a.dtype, b.dtype]), known_extents(shape))


@dataclass(frozen=True)
class ConvInputGrad(ConvAdjoint):
    """The transposed convolution, of a result's gradient and the filters."""

    def roles(self, a: Shape, b: Shape, output: Shape) -> tuple[Shape, Shape, Shape]:
        return output, b, a

    def compute(self, node: Apply, *arrays: Array) -> Any:
        g, w, x = self._operands(node, *arrays)
        for image, cell, result in self._taps(x, w, g):
            image += np.einsum("bgf...,gfc->bgc...", result, cell, optimize=True)
        return x

    def pullback(self, h: Variable, x: Variable, *inputs: Variable) -> Sequence[Any]:
        g, w, _ = inputs
        return [Conv(self.geometry)(h, w), ConvFilterGrad(self.geometry)(h, g, w.shape)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return [AxisRule({0: 0}, 0, shape=2)]

    def summed(self, operand: int, ndim: int) -> tuple[int, ...]:
        return 1 - operand, *range(2, ndim)

    def groups(self, operand: int) -> int:
        return self.geometry.groups

    def as_matrices(self, node: Apply, multiply: Multiply) -> Variable:
        (g, w, _), shape = node.inputs, node.outputs[0].static_shape
        slides = self.geometry.slides(w.static_shape)
        places = [
            (s.reach - 1 - s.pad, s.stride, n + s.reach - 1)
            for s, n in zip(slides, shape[2:], strict=True)
        ]
        spread = Pad(((0, 1, shape[0]), *places, (0, 1, w.static_shape[0])))
        patches = self._patches(g, spread, [s._replace(stride=1) for s in slides])
        filters = _split(w if self.geometry.flip else flipped(w), 0, self.geometry.groups)
        filters = filters.transpose(0, 2, 1, *range(3, filters.ndim))
        return self._apply(multiply, *patches, filters, not self.geometry.flip, shape)


@dataclass(frozen=True)
class ConvFilterGrad(ConvAdjoint):
    """The filters' gradient, of the images and a result's gradient."""

    def roles(self, a: Shape, b: Shape, output: Shape) -> tuple[Shape, Shape, Shape]:
        return a, output, b

    def compute(self, node: Apply, *arrays: Array) -> Any:
        x, g, w = self._operands(node, *arrays)
        space = "xyz"[: x.ndim - 2]
        for image, cell, result in self._taps(x, w, g):
            cell += np.einsum(f"bgf{space},bgc{space}->gfc", result, image, optimize=True)
        return w

    def pullback(self, h: Variable, w: Variable, *inputs: Variable) -> Sequence[Any]:
        x, g, _ = inputs
        return [ConvInputGrad(self.geometry)(g, h, x.shape), Conv(self.geometry)(x, h)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return [AxisRule({0: 0, 1: 0}, None)]

    def summed(self, operand: int, ndim: int) -> tuple[int, ...]:
        return 0, *range(2, ndim)

    def as_matrices(self, node: Apply, multiply: Multiply) -> Variable:
        (x, g, _), shape = node.inputs, node.outputs[0].static_shape
        (patches, order), groups = self._image_patches(x, shape), self.geometry.groups
        pixels = reshape(
            g.transpose(*order, 1), [patches.static_shape[1], groups, shape[0] // groups]
        )
        terms = Terms(
            tuple(g.static_shape[a] for a in order), tuple(map(order.index, sorted(order)))
        )
        product = multiply(patches.transpose(0, 2, 1), pixels.transpose(1, 0, 2), terms)
        cells = reshape(product, [groups, *shape[2:], shape[1], shape[0] // groups])
        w = reshape(cells.transpose(0, -1, -2, *range(1, len(shape) - 1)), shape)
        return flipped(w) if self.geometry.flip else w
