"""A place in a network where values are rounded, and the run-time state that goes with it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from symfx import ops
from symfx.formats import RANGE_LIMIT, DynamicFixed, FixedPoint, Format, SharedScale
from symfx.graph import Apply, Variable
from symfx.graph.shared import SharedVariable, Width, shared
from symfx.ir import scalar
from symfx.precision.diagnostics import Sample
from symfx.util import dtypes
from symfx.util.dtypes import Array


class Meter:
    """A range and the statistics that move it. A parameter's use and its storage share one."""

    def __init__(self, name: str, format: Format | None) -> None:
        def state(label: str, value: Any) -> SharedVariable:
            return shared(value, f"{name}.{label}")

        self.rule = format if isinstance(format, DynamicFixed) else None
        self.range = state(
            "range", np.int32(format.grid[1] if isinstance(format, FixedPoint) else 0)
        )
        self.over, self.over_half = state("over", 0.0), state("over_half", 0.0)
        self.pending = state("pending", 0)  # steps since the range rule last ran
        self.steps = state("steps", 0)
        self.peak = state("peak", np.float32(0))
        self.first_overflow = state("first_overflow", -1)
        self.first_nonfinite = state("first_nonfinite", -1)
        self.counted = False  # whether anything fills the counters

    @property
    def statistics(self) -> list[SharedVariable]:
        """In the order of `ops.Record`."""
        counters = [self.over, self.over_half, self.pending, self.steps]
        return [*counters, self.peak, self.first_overflow, self.first_nonfinite]

    def range_update(
        self, interval: int | None, over: Variable, half: Variable, steps: Variable
    ) -> dict[SharedVariable, Variable]:
        assert self.rule is not None
        new = ops.RangeUpdate(self.rule.max_overflow, interval)(self.range, over, half, steps)
        return dict(zip([self.range, self.over, self.over_half, self.pending], new, strict=True))


class Site:
    """One tensor's rounding. Its range, width and counters are run-time values on the device, so
    setting them compiles nothing, unless a product's codes then need another container. Steps count
    from 0."""

    def __init__(self, name: str, role: str, format: Format | None, meter: Meter | None = None):
        self.name, self.role, self.format = name, role, format
        self._meter = meter or Meter(name, format)
        self._grid: list[SharedVariable] = []
        if isinstance(format, FixedPoint):
            self._grid = [Width(format.bits, f"{name}.bits"), self._meter.range]
        self._gradient: Site | None = None
        self._histories: dict[Any, SharedVariable] = {}
        self.samples: list[Sample] = []
        """What `Precision(diagnostics=...)` has seen, oldest first."""

    @property
    def bits(self) -> int:
        """The width, with the sign. Setting it keeps the range."""
        assert self.format is not None
        return int(self._grid[0].get_value()) if self._grid else self.format.bits

    @bits.setter
    def bits(self, bits: int) -> None:
        self._fixed("a width to set").check_grid(bits, self._range)
        self._grid[0].set_value(bits)

    @property
    def _range(self) -> int:
        return int(self._meter.range.get_value())

    @property
    def range(self) -> int | None:
        """The number of integer bits: values lie below 2**range. None for floating point."""
        return self._range if self._grid else None

    @range.setter
    def range(self, range: int) -> None:
        self._fixed("a range").check_grid(self.bits, range)
        self._meter.range.set_value(range)

    @property
    def over(self) -> float:
        """The sum, over the steps since the range rule ran, of the share of values that overflowed."""
        return float(self._meter.over.get_value())

    @over.setter
    def over(self, rate: float) -> None:
        self._set_rate(self._meter.over, rate)

    @property
    def over_half(self) -> float:
        """As `over`, for a range of one bit less."""
        return float(self._meter.over_half.get_value())

    @over_half.setter
    def over_half(self, rate: float) -> None:
        self._set_rate(self._meter.over_half, rate)

    @property
    def steps(self) -> int:
        """How many steps have counted this site."""
        return int(self._meter.steps.get_value())

    @property
    def peak(self) -> float:
        """The largest magnitude counted, since the last calibration began."""
        return float(self._meter.peak.get_value())

    @property
    def first_overflow(self) -> int | None:
        return _step(self._meter.first_overflow)

    @property
    def first_nonfinite(self) -> int | None:
        return _step(self._meter.first_nonfinite)

    def encode(self, array: Any) -> tuple[Array, float]:
        """Integer codes and a scale for `array`, as this site now rounds it.

        In fixed point, their product is the rounded value. A float's codes are its bit patterns.
        """
        format = self.format
        if format is None or isinstance(format, SharedScale) or format.stochastic:
            raise TypeError(
                f"{self.name} is {format}, whose codes depend on more than the values: "
                "use sx.export_codes"
            )
        values = dtypes.cast_value(array, "float64", "the array to encode")
        grid = [x.get_value() for x in self._grid]
        return format.encode(scalar.evaluate(format.formula, values, *grid)[0], *grid)

    def forward(self, x: Variable, counts: bool = True, edge: ops.Edge | None = None) -> Variable:
        """`x`, rounded by this site."""
        result: Variable = ops.Quantize(self.format, self, counts, edge)(x, *self._grid)
        return result

    def backward(self, g: Variable, counts: bool = True) -> Variable:
        """The gradient `g` of this site's value, rounded by its own site."""
        return g if self._gradient is None else self._gradient.forward(g, counts)

    def _covering_range(self) -> int | None:
        """The least range whose largest value is above the peak, if the peak tells."""
        if not 0 < self.peak < math.inf:
            return None
        fraction, exponent = math.frexp(self.peak)
        exponent += fraction >= 1 - 2.0 ** (1 - self.bits)
        return max(-RANGE_LIMIT, min(RANGE_LIMIT, exponent))

    def _fixed(self, what: str) -> FixedPoint:
        if not isinstance(self.format, FixedPoint):
            raise TypeError(f"{self.name} is {self.format}, and only fixed point has {what}")
        return self.format

    def _set_rate(self, counter: SharedVariable, rate: float) -> None:
        if not 0 <= rate < math.inf:
            raise ValueError(f"{counter} must be a finite rate of 0 or more, not {rate!r}")
        counter.set_value(abs(rate))  # -0.0 would order wrongly as bits
        self._meter.counted = True

    def __repr__(self) -> str:
        return f"<Site {self.name}: {self.format}{'' if self.range is None else f', range {self.range}'}>"


def site_of(node: Apply | None) -> Site | None:
    site = node.op.site if node is not None and isinstance(node.op, ops.Quantize) else None
    assert site is None or isinstance(site, Site)
    return site


def _step(variable: SharedVariable) -> int | None:
    step = int(variable.get_value())
    return None if step < 0 else step
