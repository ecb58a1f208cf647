"""A place in a network where values are rounded, and the run-time state that goes with it."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from symfx import ops
from symfx.formats import RANGE_LIMIT, DynamicFixed, FixedPoint, Format
from symfx.graph import Apply, Op, Variable
from symfx.graph.shared import SharedVariable, Width, shared
from symfx.ir import scalar
from symfx.precision.diagnostics import Sample
from symfx.util import dtypes
from symfx.util.dtypes import Array
from symfx.util.renamed import current_fields


class RangeStats:
    """A range, and the statistics that move it. A parameter's use and its storage share them."""

    is_fitted = False
    """Whether the range has been calibrated, set by hand or loaded."""

    may_idle = False
    """Whether some training steps do not count, since they take another branch."""

    def __init__(self, name: str, format: Format | None) -> None:
        def state(label: str, value: Any) -> SharedVariable:
            return shared(value, f"{name}.{label}")

        self.rule = format if isinstance(format, DynamicFixed) else None
        """The format whose range rule applies, if the range moves at all."""
        initial_range = format.runtime_params[1] if isinstance(format, FixedPoint) else 0
        self.range = state("range", np.int32(initial_range))
        self.over = state("over", 0.0)
        self.over_half = state("over_half", 0.0)
        self.pending = state("pending", 0)
        """The steps since the range rule last ran."""
        self.steps = state("steps", 0)
        self.peak = state("peak", np.float32(0))
        self.first_overflow = state("first_overflow", -1)
        self.first_nonfinite = state("first_nonfinite", -1)
        self.counted = False
        """Whether anything fills the counters. If nothing does, the range must not move."""

    @property
    def statistics(self) -> list[SharedVariable]:
        """The counters, in the order in which `ops.Record` takes them."""
        counters = [self.over, self.over_half, self.pending, self.steps]
        return [*counters, self.peak, self.first_overflow, self.first_nonfinite]

    def range_update(
        self, interval: int | None, over: Variable, half: Variable, steps: Variable
    ) -> dict[SharedVariable, Variable]:
        """The updates that apply the range rule to these summed rates, and clear the counters."""
        assert self.rule is not None
        rule = ops.RangeUpdate(self.rule.max_overflow, interval)
        new = rule(self.range, over, half, steps, return_list=True)
        return dict(zip([self.range, self.over, self.over_half, self.pending], new, strict=True))


class Site:
    """A place in a network where one tensor is rounded, such as a layer's weights.

    Its range, width and counters are run-time values on the device. So setting them compiles
    nothing, unless a product's codes then need another instruction. Steps count from 0.
    """

    is_overridden = False
    """Whether `Precision(sites=...)` has chosen the format."""

    is_backward_only = False

    def __init__(
        self, name: str, role: str, format: Format | None, meter: RangeStats | None = None
    ) -> None:
        self.name = name
        self.role = role
        self._format = format
        self.stats = meter or RangeStats(name, format)
        self.runtime_params: list[SharedVariable] = []
        """The variables that hold the format's run-time parameters: its width and its range."""
        if isinstance(format, FixedPoint):
            self.runtime_params = [Width(format.bits, f"{name}.bits"), self.stats.range]
        self.gradient: Site | None = None
        """The site that rounds this tensor's gradient."""
        self.histories: dict[Any, SharedVariable] = {}
        """The recent peaks of each of its delayed scales."""
        self.samples: list[Sample] = []
        """What `Precision(diagnostics=...)` has seen, oldest first."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(current_fields("Site", state))

    @property
    def format(self) -> Format | None:
        """The format, which is compiled into the functions. Its `bits` and `range` can be set."""
        return self._format

    @format.setter
    def format(self, _: Format | None) -> None:
        raise AttributeError(
            f"the format of {self.name} is compiled into its functions. Set its bits or its range, "
            f"or compile with a new Precision(..., sites={{{self.name!r}: format}})"
        )

    @functools.cached_property
    def backward_only(self) -> Site:
        """A site that leaves a tensor as it is, and rounds its gradient at this one."""
        site = Site(self.name.removesuffix(".grad"), "preactivation", None)
        site.gradient = self
        site.is_backward_only = True
        return site

    @property
    def is_uncalibrated(self) -> bool:
        """Whether the range is one that moves, and nothing has set it or counted for it yet."""
        return bool(self.stats.rule) and not (self.stats.is_fitted or self.steps or self.peak)

    @property
    def bits(self) -> int:
        """The width, with the sign. Setting it keeps the range."""
        assert self.format is not None
        return int(self.runtime_params[0].get_value()) if self.runtime_params else self.format.bits

    @bits.setter
    def bits(self, bits: int) -> None:
        self._fixed("a width to set").check_params(bits, self._range)
        self.runtime_params[0].set_value(bits)

    @property
    def _range(self) -> int:
        return int(self.stats.range.get_value())

    @property
    def range(self) -> int | None:
        """The number of integer bits: values lie below 2**range. None for floating point."""
        return self._range if self.runtime_params else None

    @range.setter
    def range(self, range: int) -> None:
        self._fixed("a range").check_params(self.bits, range)
        self.stats.range.set_value(range)
        self.stats.is_fitted = True

    @property
    def over(self) -> float:
        """The sum, over the steps since the range rule ran, of the share of values that overflowed."""
        return float(self.stats.over.get_value())

    @over.setter
    def over(self, rate: float) -> None:
        self._set_rate(self.stats.over, rate)

    @property
    def over_half(self) -> float:
        """As `over`, for a range of one bit less."""
        return float(self.stats.over_half.get_value())

    @over_half.setter
    def over_half(self, rate: float) -> None:
        self._set_rate(self.stats.over_half, rate)

    @property
    def steps(self) -> int:
        """How many steps have counted this site."""
        return int(self.stats.steps.get_value())

    @property
    def peak(self) -> float:
        """The largest magnitude counted, since the last calibration began."""
        return float(self.stats.peak.get_value())

    @property
    def first_overflow(self) -> int | None:
        """The first step in which a value reached the format's limit, or None."""
        return _step(self.stats.first_overflow)

    @property
    def first_nonfinite(self) -> int | None:
        """The first step in which a value was NaN or infinite, or None."""
        return _step(self.stats.first_nonfinite)

    def encode(self, array: Any) -> tuple[Array, float]:
        """Integer codes and a scale for `array`, as this site now rounds it.

        In fixed point, their product is the rounded value. A float's codes are its bit patterns.
        """
        format = self.format
        if format is None or format.scales or format.stochastic:
            raise TypeError(
                f"{self.name} is {format}, whose codes depend on more than the values: "
                "use sx.export_codes"
            )
        values = dtypes.cast_value(array, "float64", "the array to encode")
        params = [x.get_value() for x in self.runtime_params]
        (rounded,) = scalar.evaluate(format.formula, values, *params)
        return format.encode(rounded, *params)

    def forward(self, x: Variable, counts: bool = True, edge: ops.Edge | None = None) -> Variable:
        """Round `x` at this site. Unless it `counts`, it has no say in the site's range."""
        return ops.Quantize(self.format, self, counts, edge)(x, *self.runtime_params)

    def backward(self, g: Variable, counts: bool = True) -> Variable:
        """Round the gradient `g` of this site's tensor, if the gradient has a site."""
        return g if self.gradient is None else self.gradient.forward(g, counts)

    def covering_range(self, peak: float | None = None) -> int | None:
        """The least range whose largest value is above a peak, by default the site's, if that tells."""
        peak = self.peak if peak is None else peak
        if not 0 < peak < math.inf:
            return None
        fraction, exponent = math.frexp(peak)
        if fraction >= 1 - 2.0 ** (1 - self.bits):
            exponent += 1
        return max(-RANGE_LIMIT, min(RANGE_LIMIT, exponent))

    def _fixed(self, what: str) -> FixedPoint:
        if not isinstance(self.format, FixedPoint):
            raise TypeError(f"{self.name} is {self.format}, and only fixed point has {what}")
        return self.format

    def _set_rate(self, counter: SharedVariable, rate: float) -> None:
        if not 0 <= rate < math.inf:
            raise ValueError(f"{counter} must be a finite rate of 0 or more, not {rate!r}")
        counter.set_value(abs(rate))  # -0.0 would order wrongly as bits
        self.stats.counted = True

    def __repr__(self) -> str:
        range = "" if self.range is None else f", range {self.range}"
        return f"<Site {self.name}: {self.format}{range}>"


def site_of(node: Apply | None) -> Site | None:
    """The site at which a node rounds, if it is a quantizer that the precision pass placed."""
    return None if node is None else site_of_op(node.op)


def site_of_op(op: Op | None) -> Site | None:
    """As `site_of`, for a node's op."""
    if not isinstance(op, ops.Quantize):
        return None
    assert op.site is None or isinstance(op.site, Site)
    return op.site


def _step(variable: SharedVariable) -> int | None:
    step = int(variable.get_value())
    return None if step < 0 else step
