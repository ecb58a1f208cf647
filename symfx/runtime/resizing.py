"""Serving new sizes with the kernels of an earlier plan, without going through the passes again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeGuard

import numpy as np

from symfx import codegen
from symfx.graph import Variable
from symfx.passes.specialise import is_mask
from symfx.runtime.plan import CompiledPlan, Known, Plan
from symfx.util.dtypes import Array
from symfx.util.locking import DeferredHandlers
from symfx.util.traced import Trace, TracedDim, current

Sizes = Mapping[tuple[Variable, int], int]
"""The extent of each axis of each leaf, and each value on which shapes depend."""


class Pattern:
    """A plan that was made with `sizes`, of which some left a `trace`, and for some `widths`."""

    def __init__(
        self, plan: CompiledPlan, trace: Trace, sizes: Sizes, widths: list[int], known: Known
    ) -> None:
        assert isinstance(plan.variant.executable, codegen.Resizable)
        self.plan = plan
        self.widths = widths
        self._executable = plan.variant.executable
        self._trace = trace
        self._length = len(trace.steps)
        self._sizes = sizes
        self.masks = {x: np.ones(1) for x in plan.sources if x in known and is_mask(known[x])}
        """A small mask in place of each argument that was one."""

    @staticmethod
    def suits(plan: Plan) -> TypeGuard[CompiledPlan]:
        """Whether a plan's kernels can serve other sizes."""
        if not isinstance(plan, CompiledPlan) or plan.resizes_state:
            return False
        return isinstance(plan.variant.executable, codegen.Resizable)

    def executable_for(self, sizes: Sizes) -> codegen.Executable | None:
        """The plan's kernels bound to other sizes, or None if it does not hold for them."""
        values: dict[int, int] = {}
        for place, old in self._sizes.items():
            new = sizes[place]
            wanted = (
                values.setdefault(old.number, new) if isinstance(old, TracedDim) else current(old)
            )
            if new != wanted:
                return None
        value_of = self._trace.replay([values[x.number] for x in self._trace.sizes], self._length)
        return None if value_of is None else self._executable.resized(value_of)


class ResizedPlan:
    """Runs the kernels of a pattern. A failed call, or a look at the plan, makes that in full."""

    resizes_state = False

    def __init__(
        self, pattern: Pattern, executable: codegen.Executable, make: Callable[[Known], Plan]
    ) -> None:
        self.sources = pattern.plan.sources
        self._pattern = pattern
        self._executable = executable
        self._make = make
        self._full: Plan | None = None

    def in_full(self, known: Known | None = None) -> Plan:
        """The plan that the passes make for these sizes. From then on, it runs in this one's place."""
        if self._full is None:
            self._full = self._make(self._pattern.masks if known is None else known)
        return self._full

    def run(self, arguments: list[Array]) -> list[Array]:
        """Update the state and return the outputs, given the values of `sources`."""
        if self._full is None:
            self._pattern.plan.check_masks(arguments)
            try:
                return self._executable.run(arguments)
            except codegen.GuardFailed:
                pass  # Nothing has changed. The full plan explains the failure, or gets around it.
        return self.in_full(dict(zip(self.sources, arguments, strict=True))).run(arguments)

    def __call__(self, known: Known) -> list[Array]:
        with DeferredHandlers():
            return self.run([known[source] for source in self.sources])
