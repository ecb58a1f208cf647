"""Rounding to a number format, counting what overflows it, and moving its range."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from symfx.formats import RANGE_LIMIT, Format
from symfx.graph import Apply, Constant, TensorType, Variable
from symfx.graph.shared import SharedVariable
from symfx.ir import scalar
from symfx.ir.elementary import add_as_bits
from symfx.ir.index import Position, Reader
from symfx.ir.scalar import Scalar, clamp, select
from symfx.util import dtypes
from symfx.util.dtypes import Array
from symfx.util.renamed import current_fields

from .axes import AxisRule, reduced_axes
from .base import Gradients, Pointwise, Primitive
from .step_draws import in_open_steps

__all__ = ["Edge", "HistoryOwner", "Overflow", "Quantize", "RangeUpdate", "Record", "quantizer"]


class HistoryOwner(Protocol):
    """An object that keeps the recent peaks of a quantizer's delayed scales."""

    name: str
    histories: dict[Any, SharedVariable]


class QuantizerSite(HistoryOwner, Protocol):
    """A site of the precision pass, as far as a quantizer knows it."""

    def backward(self, g: Variable, counts: bool) -> Variable:
        """Round the gradient of the site's tensor."""


class QuantizerState:
    """The seed and the scale histories of a quantizer that was placed by hand, and so has no site.

    It also keeps that quantizer from being merged with an equal one, which must draw its own noise.
    """

    name = "quantize"

    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self.histories: dict[Any, SharedVariable] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(current_fields("QuantizerState", state))


class Edge(NamedTuple):
    """How a product reads a tensor that is rounded for that product alone."""

    axes: tuple[int, ...]
    """The axes that the product sums over. Blocks of a shared scale follow the first."""

    groups: int
    """The number of separate sums into which that first axis is divided."""

    use: str
    """A name for this use of the tensor, which tells its scale's history from the others."""


@dataclass(frozen=True)
class Quantize(Pointwise):
    """Rounds its first input to `format`, or leaves it as it is if that is None.

    The other inputs are the format's run-time parameters and its scales, and then its noise if it
    is stochastic.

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
        return 10 if self.format is None else self.format.rounding_cost

    def dtypes(self, *inputs: str) -> Sequence[str]:
        if inputs[0] not in dtypes.FLOATS:
            raise TypeError(f"only floats can be rounded to a format, not {inputs[0]}")
        return inputs[:1]

    def formula(self, *inputs: Scalar) -> Scalar:
        x, *params = inputs
        if self.format is None:
            return x
        if not self.format.stochastic:
            return self.format.formula(x, *params)
        noise = params.pop()
        return self.format.formula(x, *params, noise=noise.to(x.dtype))

    def runtime_params(self, node: Apply) -> list[Variable]:
        """The inputs of a node that hold the format's run-time parameters and its scales."""
        has_noise = self.format is not None and self.format.stochastic
        return node.inputs[1:-1] if has_noise else node.inputs[1:]

    def pullback(self, g: Variable, y: Variable, *inputs: Variable) -> Gradients:
        return [g if self.site is None else self.site.backward(g, self.counts)]

    def __str__(self) -> str:
        site = f"{self.site.name}, " if self.site else ""
        return f"Quantize{{{site}{self.format or 'float'}}}"


@dataclass(frozen=True)
class Overflow(Primitive):
    """Counts the values of a tensor that overflow a format.

    The further inputs are the format's run-time parameters. The three outputs are how many values
    reach the format's limit, how many reach half of it if the format has a range to halve, and the
    peak magnitude.
    """

    format: Format
    name: str

    @property
    def cost(self) -> int:
        return 10

    @property
    def is_side_reduction(self) -> bool:
        return True

    def make_node(self, *inputs: Variable) -> Apply:
        outputs = [TensorType(dtype)() for dtype in ("int64", "int64", "float32")]
        return Apply(self, inputs, outputs)

    def _terms(self, x: Scalar, *params: Scalar) -> list[Scalar]:
        """What one element contributes to each output."""
        size = abs(x)
        limit = self.format.limit(x.dtype, *params)
        half = size >= limit * 0.5 if self.format.runtime_params else scalar.const(False, "bool")
        # Magnitudes order as their bits do, with NaN above infinity.
        return [size >= limit, half, abs(x.to("float32")).view("int32")]

    def compute(self, node: Apply, *arrays: Array) -> list[Array]:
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
    """Adds one step's `Overflow` to a site's statistics, and gives their new values.

    The inputs are the seven statistics, the three outputs of `Overflow`, and the tensor's rows and
    columns, by which a count is divided to make it a rate.
    """

    STATISTICS: ClassVar[int] = 7

    @property
    def cost(self) -> int:
        return 20

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return inputs[: self.STATISTICS]

    def formula(self, *inputs: Scalar) -> list[Scalar]:
        statistics, this_step = inputs[: self.STATISTICS], inputs[self.STATISTICS :]
        over, half, pending, steps, peak, first_overflow, first_nonfinite = statistics
        over_count, half_count, new_peak, rows, columns = this_step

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
    """Applies the range rule of `DynamicFixed`, and clears the counters when it does.

    The inputs and the outputs are the range, the summed rates of overflow at that range and at half
    of it, and the number of steps. The rule applies once the steps reach `interval`, or at once if
    that is None.
    """

    max_overflow: float
    interval: int | None

    @property
    def cost(self) -> int:
        return 16

    def dtypes(self, *inputs: str) -> Sequence[str]:
        return inputs

    def formula(self, *inputs: Scalar) -> list[Scalar]:
        old, over, half, steps = inputs
        must_grow = self._is_too_many(over, steps)
        cannot_shrink = self._is_too_many(half, steps)
        new = select(must_grow, old + 1, select(cannot_shrink, old, old - 1))
        due = steps >= (self.interval or 0)
        cleared = [select(due, 0, x.view("int64")).view(x.dtype) for x in (over, half, steps)]
        return [select(due, clamp(new, -RANGE_LIMIT, RANGE_LIMIT), old), *cleared]

    def _is_too_many(self, rates: Scalar, steps: Scalar) -> Scalar:
        """Whether the mean of some steps' rates, given their sum, is above the tolerance."""
        if self.interval is None:
            return rates / steps.to("float64") > self.max_overflow
        # A training step stays free of float64, so it compares bits, which order the same.
        return rates.view("int64") > self._largest_sum(self.interval)

    def _largest_sum(self, steps: int) -> int:
        """The bits of the largest sum of rates whose mean is within the tolerance."""

        def mean(bits: int) -> float:
            return float(np.int64(bits).view("float64")) / steps

        infinity = int(np.float64(math.inf).view("int64"))
        return bisect.bisect_right(range(infinity), self.max_overflow, key=mean) - 1


def quantizer(
    x: Variable, fmt: Format, seed: int | None = None, edge: Edge | None = None
) -> Variable:
    """Round `x` with a quantizer that belongs to no site."""
    if fmt.stochastic:
        x = in_open_steps(x)
    has_state = fmt.stochastic or any(scale.history for scale in fmt.scales)
    params = [Constant(np.int32(n)) for n in fmt.runtime_params]
    return Quantize(fmt, edge=edge, own=QuantizerState(seed) if has_state else None)(x, *params)
