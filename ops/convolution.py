"""Convolution in any number of dimensions, and its two adjoints.

Images are `(batch, channels, *space)` and filters `(filters, channels / groups, *window)`. Each op
expands to a matrix product that loads patches from a padded copy with the channels last, so that
a row of a window is one run in memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, Shape, TensorLike, Variable, as_variable, show_shape
from symfx.ir.extent import ceil_div
from symfx.util import dtypes
from symfx.util.dtypes import Array
from symfx.util.traced import computed

from .axes import AxisRule
from .base import ArrayOrVariable, Gradients, common_extent, known_shape
from .creation import zeros
from .joins import concatenate
from .products import Contraction, Dot, Multiply, Terms
from .shapes import ShapeLike, as_shape, known_extents
from .views import Contiguous, reshape
from .windows import Pad, Patches, Phases, Slide, flipped, resized, taps

__all__ = ["Conv", "ConvFilterGrad", "ConvInputGrad", "Convolving", "Geometry"]

MANY_CHANNELS = 16
"""From this many channels in a group, a cell of a window is a long enough run in memory."""

MUCH_PADDING = 1 / 8
"""From this share of a product's terms, the zeros around the images are worth skipping."""


@dataclass(frozen=True)
class Geometry:
    """The options of a convolution, which its two adjoints share."""

    border: str | tuple[int, ...]
    """Either "full", "half", or the number of zeros on each side of each axis."""

    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    flip: bool
    """Whether the filters are reversed, as in a true convolution and unlike in a correlation."""

    def slide(self, axis: int, size: int) -> Slide:
        """How a filter of `size` cells slides along one axis of space."""
        bare = Slide(size, self.stride[axis], 0, self.dilation[axis])
        if isinstance(self.border, str):
            return bare._replace(pad=bare.reach - 1 if self.border == "full" else bare.reach // 2)
        return bare._replace(pad=self.border[axis])

    def slides(self, filters: Sequence[int]) -> list[Slide]:
        """How filters of the given shape slide along each axis of space."""
        return [self.slide(axis, size) for axis, size in enumerate(filters[2:])]

    def output(self, images: Shape, filters: Shape) -> Shape:
        """Check the shapes of the images and the filters, and return that of the result."""
        rank = len(self.stride) + 2
        if (len(images), len(filters)) != (rank, rank):
            raise TypeError(f"images and filters must both have rank {rank}")
        batch, channels, *space = images
        count, depth, *window = filters
        if count is not None and count % self.groups:
            raise ValueError(f"{count} filters do not divide into {self.groups} groups")
        if channels is not None and depth is not None and channels != depth * self.groups:
            groups = f" in each of {self.groups} groups" if self.groups > 1 else ""
            raise ValueError(f"the images have {channels} channels, the filters {depth}{groups}")
        extents: list[int | None] = []
        for axis, (n, size) in enumerate(zip(space, window, strict=True)):
            if n is None or size is None:
                extents.append(None)
            else:
                extents.append(self.slide(axis, size).whole(n) if size else 0)
        if 0 in extents:
            raise ValueError(
                f"a filter of size {show_shape(tuple(window))} does not fit "
                f"in an image of {show_shape(tuple(space))}"
            )
        return batch, count, *extents


def _channels_last(x: Variable) -> Variable:
    return x.transpose(0, *range(2, x.ndim), 1)


def _has_much_padding(x: Variable, pad: Pad, slides: Sequence[Slide]) -> bool:
    """Whether many of the windows' cells lie on zeros, in padded images with the channels last."""

    def decide(*sizes: int) -> bool:
        filled = 1.0
        for axis, slide in enumerate(slides):
            n, before, step, length = sizes[4 * axis : 4 * axis + 4]
            windows = np.arange(slide._replace(pad=0).whole(length)) * slide.stride
            places = windows[:, None] + np.arange(slide.size) * slide.dilation - before
            is_element = (places >= 0) & (places < n * step) & (places % step == 0)
            filled *= is_element.sum() / max(1, is_element.size)
        return bool(1 - filled >= MUCH_PADDING)

    axes = zip(x.static_shape[1:-1], pad.places[1:-1], strict=True)
    return bool(computed(decide, *itertools.chain(*((n, *place) for n, place in axes))))


def _split(x: ArrayOrVariable, axis: int, groups: int) -> ArrayOrVariable:
    """Divide one axis into two, of which the first counts the groups."""
    shape: tuple[int, ...] = known_shape(x)
    divided = (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
    return x.reshape(divided)


def _plain_product(a: Variable, b: Variable, terms: Terms) -> Variable:
    product: Variable = Dot()(a, b)
    return product


@dataclass(frozen=True)
class Convolving(Contraction):
    """The base of a convolution and its adjoints.

    Each contracts two of the images, the filters and the result into the third.
    """

    geometry: Geometry

    def expand(self, node: Apply) -> Variable:
        return self.as_matrices(node, _plain_product)

    def compute(self, node: Apply, *arrays: Array) -> Array:
        """The zeros that kernels multiply in the first operand count, as in `0 * inf`."""
        a, b, *shape = arrays
        y = self._without_padding(node, a, b, *shape)
        if (is_bad := ~np.isfinite(b)).any():
            met = self._without_padding(node, np.ones_like(a), is_bad, *shape)
            y[met < self._per_result(is_bad, y.shape)] = np.nan
        return y

    def _without_padding(self, node: Apply, *arrays: Array) -> Array:
        """The sums of the terms that take an element of the first operand."""
        raise NotImplementedError

    def _per_result(self, b: Array, shape: Sequence[int]) -> Array:
        """For each result, the sum of all the elements of the second operand that it multiplies."""
        raise NotImplementedError

    def _taps(self, x: Array, w: Array, y: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For each cell of the filters, the views of the three arrays that it connects."""
        groups = self.geometry.groups
        slides = self.geometry.slides(w.shape)
        w = _split(flipped(w) if self.geometry.flip else w, 0, groups)
        for cell, windows, places in taps(slides, x.shape[2:], y.shape[2:]):
            yield _split(x, 1, groups)[places], w[cell], _split(y, 1, groups)[windows]

    def _operands(self, node: Apply, *arrays: Array) -> list[Array]:
        """The first two arrays, and zeros for the output, all in the output's dtype."""
        dtype = node.outputs[0].dtype
        a, b, *shape = arrays
        # An adjoint is given its output's shape.
        extents: Any = shape[0] if shape else self.geometry.output(a.shape, b.shape)
        return [a.astype(dtype, copy=False), b.astype(dtype, copy=False), np.zeros(extents, dtype)]

    def _patches(
        self, x: Variable, pad: Pad, slides: Sequence[Slide]
    ) -> tuple[Variable, list[int]]:
        """Make a matrix for each group, with a row for each window of the padded images.

        The second result lists the axes of `x` that the rows run through, outermost first.

        Where there is much padding, the batch comes last, so that blocks of rows meet it together and
        products can skip it. That cuts a window's rows into cells, which needs many channels.
        """
        groups = self.geometry.groups
        x = _channels_last(x)
        channel_axis = x.ndim - 1
        space = range(1, channel_axis)
        padded = pad(x)
        has_many_channels = x.static_shape[-1] >= MANY_CHANNELS * groups
        batch_last = has_many_channels and _has_much_padding(x, pad, slides)
        order = [*space, 0] if batch_last else [0, *space]

        stored = Contiguous()(padded.transpose(*order, channel_axis))
        stored = stored.transpose(np.argsort([*order, channel_axis]))
        patches = Patches(tuple(slide._replace(pad=0) for slide in slides))(stored)
        patches = patches.transpose(*order, *range(len(order), patches.ndim))

        shape = patches.static_shape
        rows = math.prod(shape[: len(order)])
        cells = math.prod(shape[len(order) : -1])
        depth = shape[-1] // groups
        grouped = reshape(patches, [rows, cells, groups, depth]).transpose(2, 0, 1, 3)
        # The caller's images have their channels before the axes of space.
        original_order = [0 if axis == 0 else axis + 1 for axis in order]
        return reshape(grouped, [groups, rows, cells * depth]), original_order

    def _image_patches(self, x: Variable, filters: Sequence[int]) -> tuple[Variable, list[int]]:
        """The `_patches` of images with the geometry's border, for filters of the given shape."""
        slides = self.geometry.slides(filters)
        borders = [0, *(slide.pad for slide in slides), 0]
        pairs = zip(borders, _channels_last(x).static_shape, strict=True)
        pad = Pad(tuple((border, 1, n + 2 * border) for border, n in pairs))
        return self._patches(x, pad, slides)

    @staticmethod
    def _apply_filters(
        multiply: Multiply,
        patches: Variable,
        order: list[int],
        filters: Variable,
        flip: bool,
        shape: Sequence[int],
    ) -> Variable:
        """Multiply the results of `_patches` by filters, and make images of `shape` of the product.

        The filters are `(groups, outputs, inputs, *window)`, and have been flipped if `flip`.
        """
        groups, _, depth = patches.static_shape
        outputs = filters.static_shape[1]
        matrices = filters.transpose(0, *range(3, filters.ndim), 2, 1)
        if outputs == 1:  # Vectors then run across the groups, as in a depthwise convolution.
            rotated = Contiguous()(matrices.transpose(*range(1, filters.ndim), 0))
            matrices = rotated.transpose(-1, *range(filters.ndim - 1))
        else:
            matrices = Contiguous()(matrices)
        # In memory the channels come last. A narrow accumulator takes the terms channel by channel,
        # and a channel's cells in the order that they had before any flip.
        window_axes = tuple(range(filters.ndim - 3))
        channel_axis = len(window_axes)
        terms = Terms(
            shape=matrices.static_shape[1:-1],
            axes=(channel_axis, *window_axes),
            descending=window_axes if flip else (),
        )
        product = multiply(patches, reshape(matrices, [groups, depth, outputs]), terms)
        pixels = reshape(product.transpose(1, 0, 2), [shape[axis] for axis in (*order, 1)])
        return pixels.transpose(np.argsort([*order, 1]))


@dataclass(frozen=True)
class Conv(Convolving):
    """Convolves images with filters."""

    def make_node(self, x: TensorLike, w: TensorLike) -> Apply:
        x, w = as_variable(x), as_variable(w)
        shape = self.geometry.output(x.type.shape, w.type.shape)
        return self.node([x, w], dtypes.promote([x.dtype, w.dtype]), shape)

    def _per_result(self, b: Array, shape: Sequence[int]) -> Array:
        return np.swapaxes(np.asarray(b.sum(self.summed(1, b.ndim), keepdims=True)), 0, 1)

    def _without_padding(self, node: Apply, *arrays: Array) -> Array:
        x, w, y = self._operands(node, *arrays)
        for image, cell, result in self._taps(x, w, y):
            result += np.einsum("bgc...,gfc->bgf...", image, cell, optimize=True)
        return y

    def pullback(self, g: Variable, y: Variable, x: Variable, w: Variable) -> Gradients:
        return [
            ConvInputGrad(self.geometry)(g, w, x.shape),
            ConvFilterGrad(self.geometry)(x, g, w.shape),
        ]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return [AxisRule({0: 0}, 0)]

    def summed(self, operand: int, ndim: int) -> tuple[int, ...]:
        return tuple(range(1, ndim))

    def groups(self, operand: int) -> int:
        return self.geometry.groups if operand == 0 else 1

    def along_result(self, operand: int, factor: Variable) -> Variable:
        return factor.swapaxes(0, 1) if operand else factor

    def as_matrices(self, node: Apply, multiply: Multiply) -> Variable:
        x, w = node.inputs
        shape = node.outputs[0].static_shape
        flip = self.geometry.flip
        filters = _split(flipped(w) if flip else w, 0, self.geometry.groups)
        patches, order = self._image_patches(x, w.static_shape)
        return self._apply_filters(multiply, patches, order, filters, flip, shape)


@dataclass(frozen=True)
class ConvAdjoint(Convolving):
    """The base of the two adjoints. The third input is the output's shape, which a stride hides."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (2,)

    def roles(self, a: Shape, b: Shape, output: Shape) -> tuple[Shape, Shape, Shape]:
        """Put this op's shapes in the order of the convolution's: images, filters and result."""
        raise NotImplementedError

    def make_node(self, a: TensorLike, b: TensorLike, shape: ShapeLike) -> Apply:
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
    """Gives the images' gradient, by transposed convolution of the result's with the filters."""

    def roles(self, a: Shape, b: Shape, output: Shape) -> tuple[Shape, Shape, Shape]:
        return output, b, a

    def _per_result(self, b: Array, shape: Sequence[int]) -> Array:
        sums: Array = _split(b, 0, self.geometry.groups).sum(1).reshape(-1, *b.shape[2:])
        sums = np.flip(sums, tuple(range(1, sums.ndim))) if self.geometry.flip else sums
        for slide, n in zip(self.geometry.slides(b.shape), shape[2:], strict=True):
            period = slide.stride if self._has_phases else 1
            meets = (np.arange(slide.size)[:, None] - np.arange(n) - slide.pad) % period == 0
            sums = np.tensordot(sums, meets, (1, 0))
        return sums

    @property
    def _has_phases(self) -> bool:
        """Whether the gradient is computed by phases, and not spread out by the stride."""
        return max(self.geometry.stride) > 1 and max(self.geometry.dilation) == 1

    def expand(self, node: Apply) -> Variable:
        """A stride's phases are convolutions of their own, whose results are interleaved."""
        g, w, _ = node.inputs
        (x,) = node.outputs
        if not self._has_phases or 0 in (*g.static_shape, *x.static_shape):
            return super().expand(node)
        batch, channels, *space = x.static_shape
        slides = self.geometry.slides(w.static_shape)
        counts = [ceil_div(n, slide.stride) for n, slide in zip(space, slides, strict=True)]

        def joined(chosen: tuple[Phases, ...]) -> Variable:
            if len(chosen) == len(slides):
                return self._of_phases(node, chosen, counts)
            parts = [joined((*chosen, own)) for own in Phases.of(slides[len(chosen)])]
            return parts[0] if len(parts) == 1 else concatenate(parts, 2 * len(chosen) + 2)

        lengths = [count * slide.stride for count, slide in zip(counts, slides, strict=True)]
        pixels = reshape(Contiguous()(joined(())), [batch, *lengths, channels])
        return resized(pixels, dict(enumerate(space, 1))).transpose(
            0, -1, *range(1, len(space) + 1)
        )

    def _of_phases(self, node: Apply, chosen: Sequence[Phases], counts: list[int]) -> Variable:
        """The gradient in some phases, as `(batch, count, phases, count, phases, ..., channels)`."""
        g, w, _ = node.inputs
        groups = self.geometry.groups
        batch, channels, *_ = node.outputs[0].static_shape
        widths = [own.number for own in chosen]
        shape = [batch, *itertools.chain(*zip(counts, widths, strict=True)), channels]
        if not all(own.taps for own in chosen):
            return zeros(shape, node.outputs[0].dtype)

        filters = _split(flipped(w) if self.geometry.flip else w, 0, groups)
        for axis, (own, stride) in enumerate(zip(chosen, self.geometry.stride, strict=True)):
            filters = own.cells(filters, 3 + 2 * axis, stride)
        tap_axes = range(3, filters.ndim, 2)
        filters = filters.transpose(0, *(axis + 1 for axis in tap_axes), 2, 1, *tap_axes)
        outputs = math.prod(widths) * (channels // groups)
        filters = reshape(filters, [groups * outputs, *filters.static_shape[len(chosen) + 2 :]])
        filters = _split(flipped(filters), 0, groups)

        places = [
            (own.taps - 1 - own.shift, 1, count + own.taps - 1)
            for own, count in zip(chosen, counts, strict=True)
        ]
        pad = Pad(((0, 1, batch), *places, (0, 1, w.static_shape[0])))
        patches, order = self._patches(g, pad, [Slide(own.taps) for own in chosen])
        images = [batch, groups * outputs, *counts]
        y = self._apply_filters(_plain_product, patches, order, filters, True, images)
        y = reshape(y, [batch, groups, *widths, channels // groups, *counts])
        rank = len(chosen)
        pairs = itertools.chain(*((rank + 3 + axis, 2 + axis) for axis in range(rank)))
        return reshape(y.transpose(0, *pairs, 1, rank + 2), shape)

    def _without_padding(self, node: Apply, *arrays: Array) -> Array:
        g, w, x = self._operands(node, *arrays)
        for image, cell, result in self._taps(x, w, g):
            image += np.einsum("bgf...,gfc->bgc...", result, cell, optimize=True)
        return x

    def pullback(self, h: Variable, x: Variable, *inputs: Variable) -> Gradients:
        g, w, _ = inputs
        return [Conv(self.geometry)(h, w), ConvFilterGrad(self.geometry)(h, g, w.shape)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return [AxisRule({0: 0}, 0, shape=2)]

    def summed(self, operand: int, ndim: int) -> tuple[int, ...]:
        return 1 - operand, *range(2, ndim)

    def groups(self, operand: int) -> int:
        return self.geometry.groups

    def as_matrices(self, node: Apply, multiply: Multiply) -> Variable:
        """Spread the gradient out by the stride, and convolve it with the filters reversed."""
        g, w, _ = node.inputs
        shape = node.outputs[0].static_shape
        slides = self.geometry.slides(w.static_shape)
        places = [
            (slide.reach - 1 - slide.pad, slide.stride, n + slide.reach - 1)
            for slide, n in zip(slides, shape[2:], strict=True)
        ]
        spread = Pad(((0, 1, shape[0]), *places, (0, 1, w.static_shape[0])))
        patches, order = self._patches(g, spread, [slide._replace(stride=1) for slide in slides])
        flip = not self.geometry.flip
        filters = _split(flipped(w) if flip else w, 0, self.geometry.groups)
        filters = filters.transpose(0, 2, 1, *range(3, filters.ndim))
        return self._apply_filters(multiply, patches, order, filters, flip, shape)


@dataclass(frozen=True)
class ConvFilterGrad(ConvAdjoint):
    """Gives the filters' gradient, from the images and the result's gradient."""

    def roles(self, a: Shape, b: Shape, output: Shape) -> tuple[Shape, Shape, Shape]:
        return a, output, b

    def _per_result(self, b: Array, shape: Sequence[int]) -> Array:
        return np.swapaxes(np.asarray(b.sum(self.summed(1, b.ndim), keepdims=True)), 0, 1)

    def _without_padding(self, node: Apply, *arrays: Array) -> Array:
        x, g, w = self._operands(node, *arrays)
        space = "xyz"[: x.ndim - 2]
        for image, cell, result in self._taps(x, w, g):
            cell += np.einsum(f"bgf{space},bgc{space}->gfc", result, image, optimize=True)
        return w

    def pullback(self, h: Variable, w: Variable, *inputs: Variable) -> Gradients:
        x, g, _ = inputs
        return [ConvInputGrad(self.geometry)(g, h, x.shape), Conv(self.geometry)(x, h)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return [AxisRule({0: 0, 1: 0}, None)]

    def summed(self, operand: int, ndim: int) -> tuple[int, ...]:
        return 0, *range(2, ndim)

    def along_result(self, operand: int, factor: Variable) -> Variable:
        return factor.swapaxes(0, 1) if operand else factor

    def as_matrices(self, node: Apply, multiply: Multiply) -> Variable:
        x, g, _ = node.inputs
        shape = node.outputs[0].static_shape
        count, depth, *window = shape
        groups = self.geometry.groups
        patches, order = self._image_patches(x, shape)
        pixels = reshape(g.transpose(*order, 1), [patches.static_shape[1], groups, count // groups])
        # A narrow accumulator takes the terms image by image, whatever their order in memory.
        terms = Terms(
            shape=tuple(g.static_shape[axis] for axis in order),
            axes=tuple(order.index(axis) for axis in sorted(order)),
        )
        product = multiply(patches.transpose(0, 2, 1), pixels.transpose(1, 0, 2), terms)
        cells = reshape(product, [groups, *window, depth, count // groups])
        w = reshape(cells.transpose(0, -1, -2, *range(1, len(window) + 1)), shape)
        return flipped(w) if self.geometry.flip else w
