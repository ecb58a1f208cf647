"""The scales of `MX` and `Scaled`. Only the compiler makes these ops, after differentiating."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.formats import MX, Scaled
from symfx.graph import Apply, Variable
from symfx.ir.elementary import exponent_of, times_power_of_two
from symfx.ir.extent import ceil_div
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar, clamp, const, select
from symfx.util.dtypes import Array

from .base import Pointwise, Primitive
from .creation import zeros
from .elemwise import clip
from .views import broadcast_to, reshape, shape_padaxis
from .windows import Pad

__all__ = ["BlockScales", "Peak", "PowerScale", "Recall", "scale_of"]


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

    def expand(self, node: Apply) -> Variable | None:
        (x,), (y,) = node.inputs, node.outputs
        if 0 in x.extents:
            return zeros(y.extents, y.dtype)
        if not y.ndim and x.dtype == "float32":
            return WholePeak(self.axes, self.finite)(x)
        return FloatOfBits()(Magnitude(self.finite)(x).max(self.axes))


@dataclass(frozen=True)
class WholePeak(Peak):
    """Over all axes of a float32 tensor, by the kernel that computes that."""

    @property
    def tallies(self) -> bool:
        return True

    def expand(self, node: Apply) -> None:
        return None

    def tally(self, node: Apply, at: Position, x: Reader) -> Sequence[Scalar]:
        return [_magnitude(x(at), self.finite)]


@dataclass(frozen=True)
class PowerScale(Pointwise):
    """`2**(floor(log2(peak)) - emax)`, within what E8M0 holds. Zeros take 1, which is quicker than
    a subnormal number."""

    emax: int

    @property
    def cost(self) -> int:
        return 12

    def formula(self, peak: Scalar) -> Scalar:
        tiny = peak < 2.0**-60
        exponent = exponent_of(select(tiny, peak * 2.0**60, peak))
        exponent = select(tiny, exponent - 60, exponent) - self.emax
        exponent = select(peak.eq(math.inf), 127, clamp(exponent, -127, 127))
        scale = times_power_of_two(const(1, peak.dtype), exponent)
        return select(peak.eq(0), 1, select(peak.eq(peak), scale, peak))


@dataclass(frozen=True)
class BlockScales(Primitive):
    """For each element, the scale of its block. Blocks start again in each of `groups`."""

    format: MX
    axis: int
    groups: int = 1

    def make_node(self, x: Any) -> Apply:
        return self.node([x], x.dtype, x.type.shape)

    def simplify(self, node: Apply) -> Variable:
        (x,) = node.inputs
        if 0 in x.extents:
            return x
        shape = x.extents or (1,)
        before, after = [*shape[: self.axis], self.groups], shape[self.axis + 1 :]
        n, inner = shape[self.axis] // self.groups, len(before) + 1
        block = min(self.format.block, max(n, 32))
        count = ceil_div(n, block)

        def resized(y: Variable, old: int, new: int) -> Variable:
            y = reshape(y, [*before, old, *after])
            return y if old == new else Pad(tuple((0, 1, k) for k in (*before, new, *after)))(y)

        blocks = reshape(resized(x, n, count * block), [*before, count, block, *after])
        emax = math.frexp(self.format.element.largest)[1] - 1
        scales = PowerScale(emax)(Peak((inner,), finite=False)(blocks))
        spread = broadcast_to(shape_padaxis(scales, inner), blocks.extents)
        return reshape(resized(spread, count * block, n), x.extents)


@dataclass(frozen=True)
class Recall(Primitive):
    """A history of peaks like the second input; or zeros, if it is of another shape."""

    def make_node(self, history: Any, peak: Any) -> Apply:
        return self.node([history, peak], peak.dtype, [history.type.shape[0], *peak.type.shape])

    def simplify(self, node: Apply) -> Variable:
        history, y = node.inputs[0], node.outputs[0]
        return history if history.extents == y.extents else zeros(y.extents, y.dtype)


def scale_of(format: Scaled, peak: Variable) -> Variable:
    limits = np.finfo(peak.dtype)
    scale = peak / format.element.largest * 2.0**format.margin
    result: Variable = clip(scale, float(limits.tiny), float(limits.max))
    return result
