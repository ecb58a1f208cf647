"""Pooling over the last axes, and its gradient, which gathers and so needs no atomics."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from symfx.graph import Apply, Shape, TensorLike, Variable, as_variable
from symfx.ir.extent import ceil_div
from symfx.ir.index import COMBINE, SHORT, Index, Position, Reader, confine, fold, neutral
from symfx.ir.scalar import Scalar, const, select
from symfx.util.checks import check_choice
from symfx.util.dtypes import FLOATS, Array

from .axes import AxisRule, kept_axes
from .base import Gradients, Primitive
from .casts import widened
from .creation import arange
from .elemwise import maximum, minimum
from .reductions import UFUNCS
from .shapes import ShapeLike, as_shape, known_extents, lengths, product_of
from .views import broadcast_to, reshape, shape_padright
from .windows import NumpyKey, PerAxis, Slide, per_axis, taps

__all__ = ["Pool", "Pooling", "Unpool", "pool_2d", "pool_3d"]


@dataclass(frozen=True)
class Pooling(Primitive):
    """The base of pooling and its adjoint, whose windows slide over the last axes.

    With `overhang`, a last window that is cut short counts too. Two further inputs, if given, are
    keys shaped like the image and like the pooled result. A cell then belongs to a window only if
    their keys are equal, which is how a maximum's gradient finds the maxima.
    """

    slides: tuple[Slide, ...]
    overhang: bool

    @property
    def cost(self) -> int:
        return 24

    def pooled(self, shape: Shape) -> list[Any]:
        """The shape of the pooled result of an image. An extent that is None stays None."""
        rank = len(self.slides)
        if len(shape) < rank:
            raise TypeError(f"pooling over {rank} axes needs a tensor of rank {rank} or more")
        return [*shape[:-rank], *map(self._window_count, self.slides, shape[-rank:])]

    def _window_count(self, slide: Slide, n: int | None) -> int | None:
        if n is None or n == 0:
            return n
        if not self.overhang:
            return slide.whole(n)
        covering = max(0, ceil_div(n + 2 * slide.pad - slide.reach, slide.stride)) + 1
        # No window may lie wholly in the padding.
        return min(covering, ceil_div(n + slide.pad, slide.stride))

    def _taps(
        self, image: tuple[int, ...], keys: Sequence[Array]
    ) -> Iterator[tuple[NumpyKey, NumpyKey, Array | bool]]:
        """For each cell of a window: the windows and places of `taps`, and where the keys match."""
        rank = len(self.slides)
        for _, windows, places in taps(self.slides, image[-rank:], self.pooled(image)[-rank:]):
            if keys:
                image_key, pooled_key = keys
                yield windows, places, image_key[places] == pooled_key[windows]
            else:
                yield windows, places, True

    @staticmethod
    def _accumulator(kind: str, dtype: str, terms: int) -> str:
        """The dtype in which a window's terms are combined."""
        return "float64" if kind == "sum" and dtype in FLOATS and terms > SHORT else dtype

    def _reduce(self, kind: str, dtype: str, shape: Sequence[int], term: Reader) -> Scalar:
        """Reduce over a window. A small one is unrolled, so that the loop around it vectorises."""
        terms = math.prod(shape)
        if terms > SHORT:
            return fold(kind, self._accumulator(kind, dtype, terms), shape, term).to(dtype)
        cells = itertools.product(*map(range, shape))
        return functools.reduce(COMBINE[kind], (term([Index(k) for k in cell]) for cell in cells))


@dataclass(frozen=True)
class Pool(Pooling):
    """Gives the "sum", "max" or "min" of each window. Padding and overhang take no part.

    `ties` says whether "all" of a window's extremes get the gradient, or only the "first".
    """

    kind: str
    ties: str = "all"

    def make_node(self, x: TensorLike, *keys: Variable) -> Apply:
        x = as_variable(x)
        return self.node([x, *keys], x.dtype, self.pooled(x.type.shape))

    def compute(self, node: Apply, x: Array, *keys: Array) -> Array:
        dtype = self._accumulator(self.kind, x.dtype.name, self.terms(node))
        y = np.full(self.pooled(x.shape), neutral(self.kind, dtype).evaluated())
        for windows, places, members in self._taps(x.shape, keys):
            UFUNCS[self.kind](y[windows], x[places], out=y[windows], where=members)
        return y

    def pullback(self, g: Variable, y: Variable, x: Variable, *keys: Variable) -> Gradients:
        if self.kind != "sum":
            keys = x, y
        if self.ties == "first":
            keys = self._numbers(x), self.first_extremes(x, y)
        return [Unpool(self.slides, self.overhang)(g, x.shape, *keys)]

    def _numbers(self, x: Variable) -> Variable:
        """Number the cells of each image in C order."""
        plane = lengths(x)[-len(self.slides) :]
        return broadcast_to(reshape(arange(product_of(plane)).astype("int32"), plane), x.shape)

    def first_extremes(self, x: Variable, y: Variable) -> Variable:
        """For each window of `x`, the lowest number of a cell that holds its extreme in `y`."""
        return replace(self, kind="min", ties="all")(self._numbers(x), x, y)

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, range(node.outputs[0].ndim - len(self.slides)))

    def terms(self, node: Apply) -> int:
        return math.prod(slide.size for slide in self.slides)

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,) if self.kind != "sum" and len(node.inputs) == 1 else ()

    def element(self, node: Apply, at: Position, x: Reader, *keys: Reader) -> Scalar:
        image = node.inputs[0]
        axes = range(-len(self.slides), 0)

        def term(cell: Position) -> Scalar:
            place = list(at)
            member = const(True, "bool")
            for axis, slide, k in zip(axes, self.slides, cell, strict=True):
                index = at[axis] * slide.stride + k * slide.dilation - slide.pad
                place[axis], exists = confine(index, image.static_shape[axis])
                # Without dilation the nearest cell is in the window, and so changes no extreme.
                if self.kind == "sum" or slide.dilation > 1:
                    member &= exists
            if keys:
                image_key, pooled_key = keys
                member &= image_key(place).eq(pooled_key(at))
            return select(member, x(place), neutral(self.kind, image.dtype))

        return self._reduce(self.kind, image.dtype, [slide.size for slide in self.slides], term)

    def __str__(self) -> str:
        return f"{self.kind.title()}Pool{{{'x'.join(str(slide.size) for slide in self.slides)}}}"


@dataclass(frozen=True)
class Unpool(Pooling):
    """Gives each cell the sum of the windows that it is in. It is the adjoint of a sum `Pool`."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (1,)

    def make_node(self, g: Variable, shape: ShapeLike, *keys: Variable) -> Apply:
        shape = as_shape(shape)
        return self.node([g, shape, *keys], g.dtype, known_extents(shape))

    def compute(self, node: Apply, g: Array, shape: Array, *keys: Array) -> Array:
        x = np.zeros(shape, self._accumulator("sum", g.dtype.name, self.terms(node)))
        for windows, places, members in self._taps(x.shape, keys):
            np.add(x[places], g[windows], out=x[places], where=members)
        return x

    def pullback(self, h: Variable, x: Variable, *inputs: Variable) -> Gradients:
        return [Pool(self.slides, self.overhang, "sum")(h, *inputs[2:])]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, range(node.outputs[0].ndim - len(self.slides)), shape=1)

    def _overlaps(self) -> list[int]:
        """Along each axis, the most windows that one cell can belong to."""
        return [ceil_div(slide.reach, slide.stride) for slide in self.slides]

    def terms(self, node: Apply) -> int:
        return math.prod(self._overlaps())

    def element(self, node: Apply, at: Position, g: Reader, _: Reader, *keys: Reader) -> Scalar:
        pooled = node.inputs[0]
        axes = range(-len(self.slides), 0)
        if 0 in pooled.static_shape:
            return const(0, pooled.dtype)

        def term(steps_back: Position) -> Scalar:
            """The value of a window, counted back from the last one that starts by this cell."""
            window = list(at)
            member = const(True, "bool")
            for axis, slide, back in zip(axes, self.slides, steps_back, strict=True):
                index = at[axis] + slide.pad
                count = pooled.static_shape[axis]
                window[axis], exists = confine(index // slide.stride - back, count)
                offset = index % slide.stride + back * slide.stride
                _, covers_cell = confine(offset, slide.reach)
                member &= exists & covers_cell
                if slide.dilation > 1:
                    member &= (offset % slide.dilation).scalar().eq(0)
            if keys:
                image_key, pooled_key = keys
                member &= image_key(at).eq(pooled_key(window))
            return select(member, g(window), 0)

        return self._reduce("sum", pooled.dtype, self._overlaps(), term)


def pool_2d(
    input: TensorLike,
    ws: ShapeLike,
    ignore_border: bool | None = False,
    stride: ShapeLike | None = None,
    pad: PerAxis = (0, 0),
    mode: str = "max",
    ties: str = "all",
) -> Variable:
    """Pool the last two axes in windows of size `ws`, which start every `stride` (default: `ws`).

    Unless `ignore_border`, a last window that is cut short uses the cells it has. `mode` is "max",
    "sum", "average_inc_pad" or "average_exc_pad". Padding never wins a maximum. `ties` gives the
    gradient to "all" of a window's maxima, or to the "first".

    >>> from symfx import function
    >>> function([], pool_2d(np.arange(9).reshape(3, 3), 2), device="numpy")()
    array([[4, 5],
           [7, 8]])
    """
    return _pool(2, input, ws, ignore_border, stride, pad, mode, ties)


def pool_3d(
    input: TensorLike,
    ws: ShapeLike,
    ignore_border: bool | None = False,
    stride: ShapeLike | None = None,
    pad: PerAxis = 0,
    mode: str = "max",
    ties: str = "all",
) -> Variable:
    """Pool the last three axes, with the options of `pool_2d`."""
    return _pool(3, input, ws, ignore_border, stride, pad, mode, ties)


def _is_symbolic(size: ShapeLike | None) -> bool:
    items = size if isinstance(size, (list, tuple)) else [size]
    return any(isinstance(n, Variable) for n in items)


def _pool_by_gathering(
    rank: int, x: Variable, ws: ShapeLike, stride: ShapeLike, mode: str
) -> Variable:
    """Pool in windows whose sizes are symbolic: index each axis into windows and their cells."""
    first = x.ndim - rank
    for i, (size, step) in enumerate(zip(as_shape(ws, rank), as_shape(stride, rank), strict=True)):
        axis = first + 2 * i  # Each earlier axis has become two.
        starts = arange(0, lengths(x)[axis] - size + 1, step)
        x = x[*[slice(None)] * axis, shape_padright(starts) + arange(size)]
    cell_axes = range(first + 1, x.ndim, 2)
    if mode == "max":
        return x.max(cell_axes)
    return x.sum(cell_axes) if mode == "sum" else x.mean(cell_axes)


def _cells_per_window(
    slides: Sequence[Slide], x: Variable, pooled: Variable, counts_padding: bool
) -> Variable:
    """The number of cells by which each window's average divides."""
    rank = len(slides)
    cells = as_variable(np.int64(1))
    for slide, n, count in zip(slides, lengths(x)[-rank:], lengths(pooled)[-rank:], strict=True):
        start = arange(count) * slide.stride - slide.pad
        margin = slide.pad if counts_padding else 0
        side = minimum(start + slide.size, n + margin) - maximum(start, -margin)
        cells = shape_padright(cells) * side
    return cells


def _pool(
    rank: int,
    input: TensorLike,
    ws: ShapeLike,
    ignore_border: bool | None,
    stride: ShapeLike | None,
    pad: PerAxis,
    mode: str,
    ties: str,
) -> Variable:
    """Check the options of `pool_2d` or `pool_3d`, and pool the last `rank` axes."""
    check_choice("mode", mode, ("max", "sum", "average_inc_pad", "average_exc_pad"))
    check_choice("ties", ties, ("all", "first"))
    if _is_symbolic(ws) or _is_symbolic(stride):
        if not ignore_border or np.any(pad) or ties != "all":
            raise ValueError("a symbolic window needs ignore_border=True, no padding and all ties")
        stride = ws if stride is None else stride
        return _pool_by_gathering(rank, as_variable(input), ws, stride, mode)

    x = as_variable(input)
    sizes = per_axis("ws", ws, rank, least=1)
    pads = per_axis("pad", pad, rank, least=0)
    steps = sizes if stride is None else per_axis("stride", stride, rank, least=1)
    slides = tuple(map(Slide, sizes, steps, pads))
    if any(slide.pad >= slide.size for slide in slides):
        raise ValueError(
            f"pool_{rank}d: the padding {pads} must be smaller than the window {sizes}"
        )
    overhang = not ignore_border
    if mode == "max":
        return Pool(slides, overhang, "max", ties)(x)
    add_up = Pool(slides, overhang, "sum")
    if x.dtype not in FLOATS:
        x = x.astype("int64")
    if mode == "sum":
        return add_up(x)
    total: Variable = add_up(widened(x))
    means = total / _cells_per_window(slides, x, total, counts_padding=mode == "average_inc_pad")
    return means.astype(x.dtype) if x.dtype in FLOATS else means
