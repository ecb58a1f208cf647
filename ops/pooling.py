"""Pooling over the last axes, and its gradient, which gathers and so needs no atomics."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from symfx.graph import Apply, Variable, as_variable
from symfx.ir.extent import ceil_div
from symfx.ir.index import COMBINE, Index, Position, Reader, confine, fold, is_long, neutral
from symfx.ir.scalar import Scalar, const, select
from symfx.util.checks import check_choice
from symfx.util.dtypes import FLOATS, Array

from .axes import AxisRule, kept_axes
from .base import Primitive
from .creation import arange
from .elemwise import maximum, minimum
from .reductions import UFUNCS
from .shapes import as_shape, known_extents, lengths, product_of
from .views import broadcast_to, reshape, shape_padright
from .windows import Slide, per_axis, taps

__all__ = ["Pool", "Pooling", "Unpool", "pool_2d", "pool_3d"]


@dataclass(frozen=True)
class Pooling(Primitive):
    """Windows over the last axes. With `overhang`, a last one that is cut short counts too.

    Two further inputs, if given, are keys shaped like the image and like the pooled result. A
    cell then belongs to a window only if their keys are equal.
    """

    slides: tuple[Slide, ...]
    overhang: bool

    @property
    def cost(self) -> int:
        return 24

    def pooled(self, shape: Sequence[Any]) -> list[Any]:
        def count(slide: Slide, n: int | None) -> int | None:
            if not n or not self.overhang:
                return n and slide.whole(n)
            covering = max(0, ceil_div(n + 2 * slide.pad - slide.size, slide.stride)) + 1
            return min(covering, ceil_div(n + slide.pad, slide.stride))  # none is all padding

        rank = len(self.slides)
        if len(shape) < rank:
            raise TypeError(f"pooling over {rank} axes needs a tensor of rank {rank} or more")
        return [*shape[:-rank], *map(count, self.slides, shape[-rank:])]

    def _taps(self, image: Sequence[int], keys: Sequence[Array]) -> Any:
        rank = len(self.slides)
        for _, windows, places in taps(self.slides, image[-rank:], self.pooled(image)[-rank:]):
            yield windows, places, keys[0][places] == keys[1][windows] if keys else True

    @staticmethod
    def _accumulator(kind: str, dtype: str, terms: int) -> str:
        return "float64" if kind == "sum" and dtype in FLOATS and is_long(terms) else dtype

    def _reduce(self, kind: str, dtype: str, shape: Sequence[int], term: Reader) -> Scalar:
        """A small window is unrolled, so that the loop around it can use vectors."""
        if is_long(terms := math.prod(shape)):
            return fold(kind, self._accumulator(kind, dtype, terms), shape, term).to(dtype)
        cells = itertools.product(*map(range, shape))
        return functools.reduce(COMBINE[kind], (term([Index(k) for k in cell]) for cell in cells))


@dataclass(frozen=True)
class Pool(Pooling):
    """The sum, maximum or minimum of each window. Padding and overhang take no part."""

    kind: str
    ties: str = "all"

    def make_node(self, x: Any, *keys: Variable) -> Apply:
        x = as_variable(x)
        return self.node([x, *keys], x.dtype, self.pooled(x.type.shape))

    def compute(self, node: Apply, x: Array, *keys: Array) -> Any:
        dtype = self._accumulator(self.kind, x.dtype.name, self.terms(node))
        y = np.full(self.pooled(x.shape), neutral(self.kind, dtype).evaluated())
        for windows, places, members in self._taps(x.shape, keys):
            UFUNCS[self.kind](y[windows], x[places], out=y[windows], where=members)
        return y

    def pullback(self, g: Variable, y: Variable, x: Variable, *keys: Variable) -> Sequence[Any]:
        if self.kind != "sum":
            keys = x, y
        if self.ties == "first":
            plane = lengths(x)[-len(self.slides) :]
            numbers = reshape(arange(product_of(plane)).astype("int32"), plane)
            numbers = broadcast_to(numbers, x.shape)
            keys = numbers, replace(self, kind="min", ties="all")(numbers, *keys)
        return [Unpool(self.slides, self.overhang)(g, x.shape, *keys)]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, range(node.outputs[0].ndim - len(self.slides)))

    def terms(self, node: Apply) -> int:
        return math.prod(slide.size for slide in self.slides)

    def picks_from(self, node: Apply) -> Sequence[int]:
        return (0,) if self.kind != "sum" and len(node.inputs) == 1 else ()

    def element(self, node: Apply, at: Position, x: Reader, *keys: Reader) -> Scalar:
        rank, image = len(self.slides), node.inputs[0]

        def term(cell: Position) -> Scalar:
            place, member = list(at), const(True, "bool")
            for axis, slide, k in zip(range(-rank, 0), self.slides, cell, strict=True):
                index = at[axis] * slide.stride + k - slide.pad
                place[axis], exists = confine(index, image.static_shape[axis])
                if self.kind == "sum":  # reading the nearest cell twice changes no extreme
                    member &= exists
            if keys:
                member &= keys[0](place).eq(keys[1](at))
            return select(member, x(place), neutral(self.kind, image.dtype))

        return self._reduce(self.kind, image.dtype, [slide.size for slide in self.slides], term)

    def __str__(self) -> str:
        return f"{self.kind.title()}Pool{{{'x'.join(str(slide.size) for slide in self.slides)}}}"


@dataclass(frozen=True)
class Unpool(Pooling):
    """The adjoint of a sum: each cell adds up the values of the windows that it belongs to."""

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return (1,)

    def make_node(self, g: Variable, shape: Any, *keys: Variable) -> Apply:
        shape = as_shape(shape)
        return self.node([g, shape, *keys], g.dtype, known_extents(shape))

    def compute(self, node: Apply, g: Array, shape: Array, *keys: Array) -> Any:
        x = np.zeros(shape, self._accumulator("sum", g.dtype.name, self.terms(node)))
        for windows, places, members in self._taps(x.shape, keys):
            np.add(x[places], g[windows], out=x[places], where=members)
        return x

    def pullback(self, h: Variable, x: Variable, *inputs: Variable) -> Sequence[Any]:
        return [Pool(self.slides, self.overhang, "sum")(h, *inputs[2:])]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return kept_axes(node, range(node.outputs[0].ndim - len(self.slides)), shape=1)

    def _overlaps(self) -> list[int]:
        return [ceil_div(slide.size, slide.stride) for slide in self.slides]

    def terms(self, node: Apply) -> int:
        return math.prod(self._overlaps())

    def element(self, node: Apply, at: Position, g: Reader, _: Reader, *keys: Reader) -> Scalar:
        rank, pooled = len(self.slides), node.inputs[0]
        if 0 in pooled.static_shape:
            return const(0, pooled.dtype)

        def term(steps_back: Position) -> Scalar:
            window, member = list(at), const(True, "bool")
            for axis, slide, back in zip(range(-rank, 0), self.slides, steps_back, strict=True):
                index = at[axis] + slide.pad
                window[axis], exists = confine(
                    index // slide.stride - back, pooled.static_shape[axis]
                )
                member &= (
                    exists & confine(index % slide.stride + back * slide.stride, slide.size)[1]
                )
            if keys:
                member &= keys[0](at).eq(keys[1](window))
            return select(member, g(window), 0)

        return self._reduce("sum", pooled.dtype, self._overlaps(), term)


def pool_2d(
    input: Any,
    ws: Any,
    ignore_border: bool | None = False,
    stride: Any = None,
    pad: Any = (0, 0),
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
    input: Any,
    ws: Any,
    ignore_border: bool | None = False,
    stride: Any = None,
    pad: Any = 0,
    mode: str = "max",
    ties: str = "all",
) -> Variable:
    """As `pool_2d`, over the last three axes."""
    return _pool(3, input, ws, ignore_border, stride, pad, mode, ties)


def _gathered(rank: int, x: Variable, ws: Any, stride: Any, mode: str) -> Variable:
    """Pooling with windows whose sizes are symbolic."""
    first = x.ndim - rank
    for i, (size, step) in enumerate(zip(as_shape(ws, rank), as_shape(stride, rank), strict=True)):
        starts = arange(0, lengths(x)[first + 2 * i] - size + 1, step)
        x = x[*[slice(None)] * (first + 2 * i), shape_padright(starts) + arange(size)]
    return getattr(x, "mean" if "average" in mode else mode)(range(first + 1, x.ndim, 2))


def _pool(
    rank: int, input: Any, ws: Any, ignore_border: Any, stride: Any, pad: Any, mode: str, ties: str
) -> Variable:
    check_choice("mode", mode, ("max", "sum", "average_inc_pad", "average_exc_pad"))
    check_choice("ties", ties, ("all", "first"))
    given = [n for own in (ws, stride) for n in (own if isinstance(own, (list, tuple)) else [own])]
    if any(isinstance(n, Variable) for n in given):
        if not ignore_border or np.any(pad) or ties != "all":
            raise ValueError("a symbolic window needs ignore_border=True, no padding and all ties")
        return _gathered(rank, as_variable(input), ws, ws if stride is None else stride, mode)
    x, sizes, pads = as_variable(input), per_axis("ws", ws, rank, 1), per_axis("pad", pad, rank, 0)
    steps = sizes if stride is None else per_axis("stride", stride, rank, 1)
    slides = tuple(map(Slide, sizes, steps, pads))
    if any(slide.pad >= slide.size for slide in slides):
        raise ValueError(
            f"pool_{rank}d: the padding {pads} must be smaller than the window {sizes}"
        )
    if mode == "max":
        return Pool(slides, not ignore_border, "max", ties)(x)
    total = Pool(slides, not ignore_border, "sum")(x if x.dtype in FLOATS else x.astype("int64"))
    if mode == "sum":
        return total
    cells = as_variable(np.int64(1))
    for slide, n, count in zip(slides, lengths(x)[-rank:], lengths(total)[-rank:], strict=True):
        start, margin = arange(count) * slide.stride - slide.pad, slide.pad * ("inc" in mode)
        side = minimum(start + slide.size, n + margin) - maximum(start, -margin)
        cells = shape_padright(cells) * side
    return total / cells
