"""Running a finished graph: stage by stage, with a plan for each set of shapes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence

import numpy as np

from symfx.graph import Constant, Variable
from symfx.graph.rewrite import Graph, leaves
from symfx.graph.shared import LOCK, SharedVariable, Width
from symfx.ir.extent import Varying, derived
from symfx.passes.float16 import widen
from symfx.passes.host_loops import with_host_loops
from symfx.passes.interpreter import perform
from symfx.passes.specialise import specialise
from symfx.passes.staging import Stage, split
from symfx.runtime.plan import Options, Plan, make_plan
from symfx.util.dtypes import Array

# Kept for each stage; the least recently used goes first. On CUDA each has memory of its own.
PLANS, CUDA_PLANS = 256, 32


class Planner:
    """The plans of one stage. An extent is a literal until it is seen to change."""

    def __init__(self, stage: Stage, earlier: Sequence[Stage], options: Options) -> None:
        self.stage, self.last = stage, not stage.extents and not stage.host_nodes
        self.options = options if self.last else options._replace(finite=None)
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
        self.state_key = ""  # a string keeps its hash

    def plan(self, known: Mapping[Variable, Array]) -> Plan:
        if self.moves != SharedVariable.moves:
            self.moves = SharedVariable.moves
            facts = [x.bits if isinstance(x, Width) else x.buffer.shape for x in self.shared]
            self.state_key = repr(facts)
        key = (
            self.state_key,
            *[known[x].shape for x in self.arrays],
            *[int(known[n]) for n in self.extents],
        )
        if key not in self.plans:
            self.plans[key] = self._make(known)
            if len(self.plans) > (CUDA_PLANS if self.options.device == "cuda" else PLANS):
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
        plan = Plan(*specialise(self.stage.graph, shapes, values), self.options, known)
        plan = (self.options.finish or make_plan)(plan, known, self.last)
        self.seen = seen
        return plan


class Program:
    def __init__(self, graph: Graph, options: Options):
        self.graph = graph
        inner = options._replace(finite=None)
        stages = split(with_host_loops(widen(graph), lambda body: Program(body, inner)))
        self.planners = [Planner(stage, stages[:i], options) for i, stage in enumerate(stages)]
        self.latest: list[Plan] = []
        self._repeats: object = None  # what a call must match to go straight to the latest plan
        self._positions: list[int] = []  # of the arguments that this plan reads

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
        self.latest, self._repeats = plans, None
        return known

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        with LOCK:
            key = SharedVariable.moves, [array.shape for array in arguments]
            if key == self._repeats:
                return self.latest[0].run([arguments[i] for i in self._positions])
            known = self.prepare(arguments)
            plan = self.latest[-1]
            outputs = plan(known)
            if len(self.planners) == 1 and not plan.resized:
                self._positions = list(map(self.graph.inputs.index, plan.graph.arguments.values()))
                self._repeats = key
            return outputs
