"""The ops that compute a format's scales. Only the compiler makes them, after differentiating."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from symfx.formats import ScaleRule
from symfx.graph import Apply, Variable
from symfx.ir.extent import ceil_div, is_dynamic
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar, select
from symfx.util.dtypes import Array
from symfx.util.traced import are_same, at_least

from .axes import AxisRule, reduced_axes
from .base import Pointwise, Primitive
from .creation import zeros
from .views import broadcast_to, reshape, restore_axes
from .windows import Pad

__all__ = ["BlockScales", "Peak", "Recall", "ScaleOfPeak", "WholePeak", "scale_of"]

USUAL_BLOCK = 32
"""The length of a block in the MX formats."""
LONGEST_BLOCK = 128
"""That of the longest block in any named format."""


def _magnitude(x: Scalar, finite: bool) -> Scalar:
    """The bits of `abs(x)`, as an integer that orders as that does, with NaN above infinity.

    If `finite`, NaN and infinity give 0.
    """
    size = select(abs(x) < math.inf, abs(x), 0) if finite else abs(x)
    return size.view(x.dtype.replace("float", "int"))


@dataclass(frozen=True)
class Magnitude(Pointwise):
    """Gives the bits of each element's absolute value. If `finite`, NaN and infinity give 0."""

    finite: bool

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [inputs[0].replace("float", "int")]

    def formula(self, x: Scalar) -> Scalar:
        return _magnitude(x, self.finite)


@dataclass(frozen=True)
class FloatOfBits(Pointwise):
    """Reads integers as the floats that have the same bits."""

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [inputs[0].replace("int", "float")]

    def formula(self, bits: Scalar) -> Scalar:
        return bits.view(self.dtypes(bits.dtype)[0])


@dataclass(frozen=True)
class Peak(Primitive):
    """Gives the largest magnitude over `axes`, or 0 if there is none.

    If `finite`, NaN and infinity do not count. Kernels compare bits, as integer maxima vectorise.
    """

    axes: tuple[int, ...]
    finite: bool

    def make_node(self, x: Variable) -> Apply:
        kept = [n for axis, n in enumerate(x.type.shape) if axis not in self.axes]
        return self.node([x], x.dtype, kept)

    def compute(self, node: Apply, x: Array) -> Array:
        counted = np.isfinite(x) if self.finite else True
        return np.asarray(np.abs(x).max(self.axes, initial=0, where=counted))

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return reduced_axes(node, self.axes)

    def expand(self, node: Apply) -> Variable | None:
        (x,) = node.inputs
        (y,) = node.outputs
        if 0 in x.static_shape:
            return zeros(y.static_shape, y.dtype)
        if not y.ndim and x.dtype == "float32":
            return WholePeak(self.axes, self.finite)(x)
        return FloatOfBits()(Magnitude(self.finite)(x).max(self.axes))


@dataclass(frozen=True)
class WholePeak(Peak):
    """The `Peak` of a whole float32 tensor, as a side reduction of the kernel that computes it."""

    @property
    def is_side_reduction(self) -> bool:
        return True

    def expand(self, node: Apply) -> None:
        return None

    def side_reduction(self, node: Apply, at: Position, x: Reader) -> Sequence[Scalar]:
        return [_magnitude(x(at), self.finite)]


@dataclass(frozen=True)
class ScaleOfPeak(Pointwise):
    """Computes a scale from the peak of the elements that share it, which are of `dtype`."""

    scale: ScaleRule
    dtype: str

    @property
    def cost(self) -> int:
        return self.scale.cost

    def formula(self, peak: Scalar, *earlier: Scalar) -> Scalar:
        return self.scale.of_peak(peak, self.dtype, *earlier)

    def __str__(self) -> str:
        return type(self.scale).__name__


@dataclass(frozen=True)
class BlockScales(Primitive):
    """Gives each element the scale of its block along `axis`.

    That axis is divided into `groups`, and the blocks start again in each of them. A tile's rows
    lie along the axis `across`. A relative rule has the tensor's scale as a second input.
    """

    scale: ScaleRule
    axis: int
    groups: int = 1
    across: int | None = None

    def make_node(self, x: Variable, *earlier: Variable) -> Apply:
        return self.node([x, *earlier], x.dtype, x.type.shape)

    def simplify(self, node: Apply) -> Variable:
        x, *earlier = node.inputs
        if 0 in x.static_shape:
            return x
        # Each axis is split into groups, and each of those into blocks, after it has been padded.
        grouped: list[int] = []
        padded: list[int] = []
        split: list[int] = []
        within = []
        for axis, n in enumerate(x.static_shape or (1,)):
            if axis not in (self.axis, self.across):
                grouped, padded, split = [*grouped, n], [*padded, n], [*split, n]
                continue
            groups, block = (
                (self.groups, self.scale.block) if axis == self.axis else (1, self.scale.rows)
            )
            n //= groups
            if is_dynamic(n) and block <= LONGEST_BLOCK:
                count = at_least(ceil_div(n, block), 2)  # One block would need other kernels.
            else:  # A block that is far longer than the axis is cut down, as it is mostly padding.
                block = min(block, max(n, USUAL_BLOCK))
                count = ceil_div(n, block)
            grouped += [groups, n]
            padded += [groups, count * block]
            split += [groups, count, block]
            within.append(len(split) - 1)

        def resized(y: Variable, old: list[int], new: list[int]) -> Variable:
            y = reshape(y, old)
            return y if are_same(old, new) else Pad(tuple((0, 1, k) for k in new))(y)

        blocks = reshape(resized(x, grouped, padded), split)
        peaks = Peak(tuple(within), self.scale.finite)(blocks)
        scales = scale_of(self.scale, peaks, *(reshape(scale, []) for scale in earlier))
        spread = broadcast_to(restore_axes(scales, within), split)
        return reshape(resized(spread, padded, grouped), x.static_shape)


@dataclass(frozen=True)
class Recall(Primitive):
    """Gives a history of peaks if its rows have the shape of the current peak, or else zeros."""

    def make_node(self, history: Variable, peak: Variable) -> Apply:
        return self.node([history, peak], peak.dtype, [history.type.shape[0], *peak.type.shape])

    def simplify(self, node: Apply) -> Variable:
        history, _ = node.inputs
        (y,) = node.outputs
        return history if history.static_shape == y.static_shape else zeros(y.static_shape, y.dtype)


def scale_of(scale: ScaleRule, peak: Variable, *earlier: Variable) -> Variable:
    """The scale of elements whose largest magnitude is `peak`. A relative rule needs the tensor's."""
    return ScaleOfPeak(scale, peak.dtype)(peak, *earlier)
