"""What the functions of one `Precision` share, beside its policy: their sites and their counters.

Compiling works on a draft of this state, which is committed only once it has succeeded.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from symfx import ops
from symfx.graph import TensorType, Variable
from symfx.graph.rewrite import Graph
from symfx.graph.shared import SharedVariable, Transient
from symfx.precision.calibration import Calibration
from symfx.precision.facts import Facts
from symfx.precision.keys import Anchor
from symfx.precision.products import ProductRecord
from symfx.precision.site import RangeStats, Site
from symfx.util.dtypes import Array
from symfx.util.renamed import FIELDS

Runner = Callable[[Sequence[Array]], list[Array]]
"""A compiled graph, which takes its arguments and returns its outputs."""


@dataclass(eq=False)
class PrecisionState:
    """Everything that the compiler has learned from the functions of one `Precision`."""

    sites: dict[str, Site] = field(default_factory=dict)
    """The sites that round something, in the order in which they were first compiled."""

    known_sites: dict[str, Site] = field(default_factory=dict)
    """Those sites, together with the ones that are left in float or are not used yet."""

    names: dict[SharedVariable, str] = field(default_factory=dict)
    """A distinct name for each variable that has a site."""

    anchors: dict[str, frozenset[Anchor]] = field(default_factory=dict)
    """What each of the known sites is to the model's parameters."""

    products: dict[str, ProductRecord] = field(default_factory=dict)

    facts: Facts = Facts()

    parameters: dict[SharedVariable, str] = field(default_factory=dict)
    """The role of each variable that a layer has: "weight", "bias", or part of a "computed" weight."""

    data: set[SharedVariable] = field(default_factory=set)
    """The shared variables that enter a product, and are known not to be parameters."""

    matched: set[str | SharedVariable] = field(default_factory=set)
    """The keys of `Precision(sites=...)` that have matched a site."""

    matched_layers: set[str | SharedVariable] = field(default_factory=set)
    """The keys of `Precision(layers=...)` that have matched a product."""

    warned: set[tuple[str, str]] = field(default_factory=set)
    """The text and the subject of each warning so far."""

    left_in_float: dict[str, None] = field(default_factory=dict)
    """The lines of the report that say what nothing rounds."""

    counters: dict[int, SharedVariable] = field(default_factory=dict)
    """For each seed, the counter from which training draws the noise of stochastic rounding."""

    sum_counters: dict[str, SharedVariable] = field(default_factory=dict)
    """For each product with a narrow accumulator, the counts of its sums."""

    new_histories: dict[Any, SharedVariable] = field(default_factory=dict)
    """In a draft: the histories of delayed scales that their owners do not hold yet."""

    functions: WeakKeyDictionary[Any, None] = field(default_factory=WeakKeyDictionary)
    """The compiled functions that are alive, in order. New facts may change where they round."""

    was_calibrated: bool = False

    steps: int = 0
    """The training steps that diagnostics have watched."""

    calibration: Calibration | None = None
    """The `calibrating` block that is under way."""

    trainer: Any = None
    """The `Program` of the latest function that trains, whose cost a width search measures."""

    compile: Callable[[Graph], Runner] | None = None
    """Compiles a graph for the latest function's device, which is where the ranges lie."""

    _range_rule: tuple[object, Runner] | None = None

    def draft(self) -> PrecisionState:
        """A copy that the passes may add to."""
        return replace(self, **{name: own.copy() for name, own in self._tables().items()})

    def commit(self, draft: PrecisionState) -> None:
        """Take in what the passes did to a draft. Tables change in place, since users view them."""
        for (owner, key), history in draft.new_histories.items():
            owner.histories[key] = history
        draft.new_histories.clear()
        for name, own in self._tables().items():
            own.clear()
            own.update(getattr(draft, name))
        self.facts = draft.facts

    def learn(self, facts: Facts) -> None:
        """Take more facts. The role of a variable that turns out to be untrained must be found again."""
        for x in facts.seen - self.facts.seen - facts.trained:
            self.parameters.pop(x, None)  # type: ignore[call-overload]
        self.facts = facts

    def is_parameter(self, x: Variable) -> bool:
        """Whether a variable is trained, or is a weight or a bias that may be."""
        return x in self.parameters or x in self.facts.trained

    def _tables(self) -> dict[str, Any]:
        return {name: own for name, own in vars(self).items() if isinstance(own, (dict, set))}

    def sum_counter(self, product: str) -> SharedVariable:
        """The variable in which all functions count the sums of a product, and those that overflow."""
        if product not in self.sum_counters:
            type, name = TensorType("int64", [2]), f"{product}.sums"
            self.sum_counters[product] = Transient(type, np.zeros(2, "int64"), name, borrow=False)
        return self.sum_counters[product]

    def name_of(self, variable: SharedVariable) -> str:
        """The variable's name, with a number if another variable had that name first."""
        if variable not in self.names:
            base = variable.name or "param"
            taken = set(self.names.values())
            name, number = base, 1
            while name in taken:
                number += 1
                name = f"{base}_{number}"
            self.names[variable] = name
        return self.names[variable]

    def update_ranges(self, steps: int) -> None:
        """Apply the range rule to the rates of so many steps, at each site that has counted."""
        if self.compile is None:  # Then there is no site either.
            return
        distinct = dict.fromkeys(site.stats for site in self.sites.values())
        moving = [stats for stats in distinct if stats.rule and stats.counted]
        key = (moving, self.compile)
        if self._range_rule is None or self._range_rule[0] != key:
            self._range_rule = key, self.compile(_range_rule(moving))
        _, run = self._range_rule
        run([np.array(steps, "int64")])

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves behind what is compiled, and any calibration."""
        return vars(self) | dict.fromkeys(["calibration", "trainer", "functions", "_range_rule"])

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, functions=WeakKeyDictionary())

    @staticmethod
    def taken_from(fields: dict[str, Any]) -> PrecisionState:
        """Remove the state from the fields of a `Precision` that release 0.1.0 pickled."""
        state = {new: fields.pop(old) for old, new in FIELDS["PrecisionState"].items()}
        compiler_for = pkgutil.resolve_name("symfx.runtime.program:compiler_for")
        return PrecisionState(**state, compile=compiler_for(fields.pop("_device")))


def _range_rule(moving: Iterable[RangeStats]) -> Graph:
    """The graph that moves some ranges, given the number of steps that their rates are summed over."""
    steps = TensorType("int64")("k")
    updates: dict[SharedVariable, Variable] = {}
    for stats in moving:
        new = stats.range_update(None, stats.over, stats.over_half, steps)
        if stats.may_idle:
            new[stats.range] = ops.switch(stats.pending > 0, new[stats.range], stats.range)
        updates |= new
    return Graph([steps], [], updates)
