"""The ops that compute a format's scales. Only the compiler makes these ops, after differentiating."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.formats import ScaleRule
from symfx.graph import Apply, Variable
from symfx.ir.extent import ceil_div
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar, select
from symfx.util.dtypes import Array

from .axes import AxisRule, reduced_axes
from .base import Pointwise, Primitive
from .creation import zeros
from .views import broadcast_to, reshape, shape_padaxis
from .windows import Pad

__all__ = ["BlockScales", "Peak", "Recall", "ScaleOfPeak", "scale_of"]


def _magnitude(x: Scalar, finite: bool) -> Scalar:
    """An integer that orders as |x| does, with NaN above infinity; or if `finite`, 0 for those."""
    size = select(abs(x) < math.inf, abs(x), 0) if finite else abs(x)
    return size.view(x.dtype.replace("float", "int"))


@dataclass(frozen=True)
class Magnitude(Pointwise):
    finite: bool

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [inputs[0].replace("float", "int")]

    def formula(self, x: Scalar) -> Scalar:
        return _magnitude(x, self.finite)


@dataclass(frozen=True)
class FloatOfBits(Pointwise):
    def dtypes(self, *inputs: str) -> Sequence[str]:
        return [inputs[0].replace("int", "float")]

    def formula(self, bits: Scalar) -> Scalar:
        return bits.view(self.dtypes(bits.dtype)[0])


@dataclass(frozen=True)
class Peak(Primitive):
    """The largest magnitude over some axes, or 0 if there is none. Integer maxima vectorise."""

    axes: tuple[int, ...]
    finite: bool

    def make_node(self, x: Any) -> Apply:
        return self.node(
            [x], x.dtype, [n for a, n in enumerate(x.type.shape) if a not in self.axes]
        )

    def compute(self, node: Apply, x: Array) -> Any:
        return np.abs(x).max(self.axes, initial=0, where=np.isfinite(x) | (not self.finite))

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return reduced_axes(node, self.axes)

    def expand(self, node: Apply) -> Variable | None:
        (x,), (y,) = node.inputs, node.outputs
        if 0 in x.static_shape:
            return zeros(y.static_shape, y.dtype)
        if not y.ndim and x.dtype == "float32":
            return WholePeak(self.axes, self.finite)(x)
        return FloatOfBits()(Magnitude(self.finite)(x).max(self.axes))


@dataclass(frozen=True)
class WholePeak(Peak):
    """Over all axes of a float32 tensor, by the kernel that computes that."""

    @property
    def is_side_reduction(self) -> bool:
        return True

    def expand(self, node: Apply) -> None:
        return None

    def side_reduction(self, node: Apply, at: Position, x: Reader) -> Sequence[Scalar]:
        return [_magnitude(x(at), self.finite)]


@dataclass(frozen=True)
class ScaleOfPeak(Pointwise):
    """A scale, from the peak of the elements that share it. They are of `dtype`."""

    scale: ScaleRule
    dtype: str

    @property
    def cost(self) -> int:
        return self.scale.cost

    def formula(self, peak: Scalar) -> Scalar:
        return self.scale.of_peak(peak, self.dtype)

    def __str__(self) -> str:
        return type(self.scale).__name__


@dataclass(frozen=True)
class BlockScales(Primitive):
    """For each element, the scale of its block. Blocks start again in each of `groups`."""

    scale: ScaleRule
    axis: int
    groups: int = 1

    def make_node(self, x: Any) -> Apply:
        return self.node([x], x.dtype, x.type.shape)

    def simplify(self, node: Apply) -> Variable:
        (x,) = node.inputs
        if 0 in x.static_shape:
            return x
        shape = x.static_shape or (1,)
        before, after = [*shape[: self.axis], self.groups], shape[self.axis + 1 :]
        n, inner = shape[self.axis] // self.groups, len(before) + 1
        block = min(self.scale.block, max(n, 32))
        count = ceil_div(n, block)

        def resized(y: Variable, old: int, new: int) -> Variable:
            y = reshape(y, [*before, old, *after])
            return y if old == new else Pad(tuple((0, 1, k) for k in (*before, new, *after)))(y)

        blocks = reshape(resized(x, n, count * block), [*before, count, block, *after])
        scales = scale_of(self.scale, Peak((inner,), self.scale.finite)(blocks))
        spread = broadcast_to(shape_padaxis(scales, inner), blocks.static_shape)
        return reshape(resized(spread, count * block, n), x.static_shape)


@dataclass(frozen=True)
class Recall(Primitive):
    """A history of peaks like the second input; or zeros, if it is of another shape."""

    def make_node(self, history: Any, peak: Any) -> Apply:
        return self.node([history, peak], peak.dtype, [history.type.shape[0], *peak.type.shape])

    def simplify(self, node: Apply) -> Variable:
        history, y = node.inputs[0], node.outputs[0]
        return history if history.static_shape == y.static_shape else zeros(y.static_shape, y.dtype)


def scale_of(scale: ScaleRule, peak: Variable) -> Variable:
    """The scale of elements whose largest magnitude is `peak`."""
    return ScaleOfPeak(scale, peak.dtype)(peak)
