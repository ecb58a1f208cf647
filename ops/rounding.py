"""Rounding to a number format, counting what overflows it, and moving its range."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from symfx.formats import RANGE_LIMIT, Format
from symfx.graph import Apply, Constant, TensorType, Variable, as_variable
from symfx.graph.shared import SharedVariable
from symfx.ir import scalar
from symfx.ir.elementary import add_as_bits
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar, clamp, select
from symfx.util import dtypes
from symfx.util.checks import check_integer
from symfx.util.dtypes import Array
from symfx.util.renamed import current_fields

from .axes import AxisRule, reduced_axes
from .base import Pointwise, Primitive, normal_axes

__all__ = ["Edge", "HistoryOwner", "Overflow", "Quantize", "RangeUpdate", "Record", "quantize"]


class HistoryOwner(Protocol):
    """What keeps the recent peaks of a quantizer's delayed scales."""

    name: str
    histories: dict[Any, SharedVariable]


class QuantizerSite(HistoryOwner, Protocol):
    """A site of the precision pass, as far as a quantizer knows it."""

    def backward(self, g: Variable, counts: bool) -> Variable: ...


class QuantizerState:
    """What tells a quantizer placed by hand from its twins, if it draws or remembers."""

    name = "quantize"

    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self.histories: dict[Any, SharedVariable] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(current_fields("QuantizerState", state))


class Edge(NamedTuple):
    """How a product reads the tensor that is rounded for it alone."""

    axes: tuple[int, ...]  # that it sums over; blocks follow the first
    groups: int  # into which that axis is divided
    use: str


@dataclass(frozen=True)
class Quantize(Pointwise):
    """Round the first input; the others are the format's grid or scale, and its noise if it is
    stochastic. No format means no rounding.

    The gradient passes straight through, also where the value saturated, and is then rounded if
    the site says so. Unless it `counts`, it borrows the site's range and has no say in it.
    """

    format: Format | None
    site: QuantizerSite | None = None
    counts: bool = True
    edge: Edge | None = None
    own: QuantizerState | None = None

    @property
    def cost(self) -> int:
        return 10

    def dtypes(self, *inputs: str) -> Sequence[str]:
        if inputs[0] not in dtypes.FLOATS:
            raise TypeError(f"only floats can be rounded to a format, not {inputs[0]}")
        return inputs[:1]

    def formula(self, *inputs: Scalar) -> Scalar:
        if self.format is None or not self.format.stochastic:
            return inputs[0] if self.format is None else self.format.formula(*inputs)
        return self.format.formula(*inputs[:-1], noise=inputs[-1].to(inputs[0].dtype))

    def runtime_params(self, node: Apply) -> list[Variable]:
        return node.inputs[1 : -1 if self.format and self.format.stochastic else None]

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Sequence[Any]:
        return [g if self.site is None else self.site.backward(g, self.counts)]

    def __str__(self) -> str:
        return f"Quantize{{{f'{self.site.name}, ' if self.site else ''}{self.format or 'float'}}}"


@dataclass(frozen=True)
class Overflow(Primitive):
    """How many values reach the format's limit, how many reach half of it if the format has a
    range to halve, and the peak |value|."""

    format: Format
    name: str

    @property
    def cost(self) -> int:
        return 10

    @property
    def is_side_reduction(self) -> bool:
        return True

    def make_node(self, *inputs: Any) -> Apply:
        return Apply(self, inputs, [TensorType(t)() for t in ("int64", "int64", "float32")])

    def _terms(self, x: Scalar, *params: Scalar) -> list[Scalar]:
        size, limit = abs(x), self.format.limit(x.dtype, *params)
        half = size >= limit * 0.5 if self.format.runtime_params else scalar.const(False, "bool")
        # Magnitudes order as their bits do, with NaN above infinity.
        return [size >= limit, half, abs(x.to("float32")).view("int32")]

    def compute(self, node: Apply, *arrays: Array) -> Any:
        over, half, bits = scalar.evaluate(self._terms, *arrays)
        return [over.sum(), half.sum(), bits.max(initial=0).view("float32")]

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        return reduced_axes(node, range(node.inputs[0].ndim))

    def side_reduction(
        self, node: Apply, at: Position, x: Reader, *params: Reader
    ) -> Sequence[Scalar]:
        return self._terms(x(at), *(read(()) for read in params))

    def __str__(self) -> str:
        return f"Overflow{{{self.name}}}"


@dataclass(frozen=True)
class Record(Pointwise):
    """Add one step's `Overflow` to a site's statistics, which are the first seven inputs."""

    @property
    def cost(self) -> int:
        return 20

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return inputs[:7]

    def formula(self, *inputs: Scalar) -> list[Scalar]:
        over, half, pending, steps, peak, first_overflow, first_nonfinite = inputs[:7]
        over_count, half_count, new_peak, rows, columns = inputs[7:]

        def rate(count: Scalar) -> Scalar:
            # The paper's program divides in this way, which decides rates that tie with the tolerance.
            share = count.to("float32") / rows.to("float32") / columns.to("float32")
            return select(count > 0, share, 0)

        return [
            add_as_bits(over, rate(over_count)),
            add_as_bits(half, rate(half_count)),
            pending + 1,
            steps + 1,
            scalar.maximum(peak, new_peak),
            select((first_overflow < 0) & (over_count > 0), steps, first_overflow),
            select((first_nonfinite < 0) & ~(new_peak < math.inf), steps, first_nonfinite),
        ]


@dataclass(frozen=True)
class RangeUpdate(Pointwise):
    """The range rule on (range, over, over_half, steps): once the steps reach `interval`, or if
    that is None, at once."""

    max_overflow: float
    interval: int | None

    @property
    def cost(self) -> int:
        return 16

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return inputs

    def formula(self, *inputs: Scalar) -> list[Scalar]:
        old, over, half, steps = inputs
        if self.interval is None:
            too_many = [rate / steps.to("float64") > self.max_overflow for rate in (over, half)]
        else:  # a training step stays free of float64, whose bits order as its values do
            too_many = [rate.view("int64") > self._most(self.interval) for rate in (over, half)]
        new = select(too_many[0], old + 1, select(too_many[1], old, old - 1))
        due = steps >= (self.interval or 0)
        cleared = [select(due, 0, x.view("int64")).view(x.dtype) for x in (over, half, steps)]
        return [select(due, clamp(new, -RANGE_LIMIT, RANGE_LIMIT), old), *cleared]

    def _most(self, steps: int) -> int:
        """The bits of the largest sum of rates whose mean is within the tolerance."""

        def mean(bits: int) -> float:
            return float(np.int64(bits).view("float64")) / steps

        infinity = 0x7FF << 52
        return bisect.bisect_right(range(infinity), self.max_overflow, key=mean) - 1


def quantize(x: Any, fmt: Format, seed: int | None = None) -> Variable:
    """Round `x` to a format, with a straight-through gradient.

    A DynamicFixed keeps its initial range here; `mark` makes a site whose range moves.
    Stochastic rounding follows `seed`; by default, that of the function's precision, or 0.
    """
    if not isinstance(fmt, Format):
        raise TypeError(f"quantize needs a format such as sx.Fixed(8, 4), not {fmt!r}")
    if seed is not None:
        check_integer("the seed", seed, 0, 2**64 - 1)
    x = as_variable(x)
    for scale in fmt.scales:
        normal_axes(scale.axis, max(x.ndim, 1))
    has_state = fmt.stochastic or any(scale.history for scale in fmt.scales)
    params = [Constant(np.int32(n)) for n in fmt.runtime_params]
    return Quantize(fmt, own=QuantizerState(seed) if has_state else None)(x, *params)
