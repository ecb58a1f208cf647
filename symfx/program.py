"""Running a finished graph: stage by stage, with a plan for each set of shapes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from symfx.dtypes import Array
from symfx.extent import Varying, derived
from symfx.graph import Constant, Variable
from symfx.interpret import perform
from symfx.plan import Plan, make_plan
from symfx.rewrite import Graph, leaves
from symfx.staging import Stage, split
from symfx.state import LOCK, SharedVariable

PLANS = 32  # kept for each stage; the least recently used goes first


class Planner:
    """The plans of one stage. An extent is a literal until it is seen to change."""

    def __init__(
        self,
        stage: Stage,
        earlier: Sequence[Stage],
        device: str,
        finite: Collection[Variable] | None,
    ) -> None:
        self.stage, self.device = stage, device
        self.last = not stage.extents and not stage.host_nodes
        self.finite = finite if self.last else None
        extents = {n for other in earlier for n in other.extents}
        fed = {y for other in earlier for node in other.host_nodes for y in node.outputs}
        read = leaves([*stage.graph.roots, *stage.graph.updates], extents | fed)
        read = [x for x in read if not isinstance(x, Constant)]
        self.extents = [x for x in read if x in extents]
        self.shared = [x for x in read if isinstance(x, SharedVariable) and x not in extents]
        self.arrays = [x for x in read if not isinstance(x, SharedVariable) and x not in extents]
        self.plans: OrderedDict[object, Plan] = OrderedDict()
        self.seen: dict[tuple[Variable, int], int | None] = {}  # None once it has changed
        self.moves = -1
        self.shared_shapes: tuple[tuple[int, ...], ...] = ()

    def plan(self, known: Mapping[Variable, Array]) -> Plan:
        if self.moves != SharedVariable.moves:
            self.moves = SharedVariable.moves
            self.shared_shapes = tuple(x.buffer.shape for x in self.shared if x.ndim)
        key = (
            self.shared_shapes,
            *[known[x].shape for x in self.arrays],
            *[int(known[n]) for n in self.extents],
        )
        if key not in self.plans:
            self.plans[key] = self._make(known)
            if len(self.plans) > PLANS:
                self.plans.popitem(last=False)
        self.plans.move_to_end(key)
        return self.plans[key]

    def _make(self, known: Mapping[Variable, Array]) -> Plan:
        seen = dict(self.seen)

        def extent(x: Variable, axis: int, n: int) -> int:
            if seen.setdefault((x, axis), n) == n:
                return n
            seen[x, axis] = None
            return derived(n, Varying(n))

        actual: dict[Variable, tuple[int, ...]] = {x: known[x].shape for x in self.arrays}
        actual.update((x, x.buffer.shape) for x in self.shared)
        shapes = {x: [extent(x, *pair) for pair in enumerate(shape)] for x, shape in actual.items()}
        values = {}
        for n in self.extents:
            varying = isinstance(extent(n, -1, int(known[n])), Varying)
            values[n] = Constant(known[n], n.name, varying)
            if isinstance(n, SharedVariable):  # it may be updated too
                shapes[n] = []
        plan = make_plan(self.stage.graph, shapes, values, self.device, self.finite, self.last)
        self.seen = seen
        return plan


class Program:
    def __init__(self, graph: Graph, device: str, finite: Collection[Variable] | None = None):
        self.graph = graph
        stages = split(graph)
        self.planners = [
            Planner(stage, stages[:i], device, finite) for i, stage in enumerate(stages)
        ]
        self.latest: list[Plan] = []

    def prepare(self, arguments: Sequence[Array]) -> dict[Variable, Array]:
        """Run all but the last stage, and leave the plans of this call in `latest`."""
        known = dict(zip(self.graph.inputs, arguments, strict=True))
        plans = []
        for planner in self.planners:
            plans.append(planner.plan(known))
            if planner.last:
                break
            results = dict(zip(planner.stage.graph.outputs, plans[-1](known), strict=True))
            known.update((n, results[n]) for n in planner.stage.extents)
            for node in planner.stage.host_nodes:
                outputs = perform(node, [results[x].copy() for x in node.inputs])
                known.update(
                    zip(node.outputs, (np.array(y, order="C") for y in outputs), strict=True)
                )
        self.latest = plans
        return known

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        with LOCK:
            known = self.prepare(arguments)
            return self.latest[-1](known)
