"""Running a finished graph: stage by stage, with a plan for each set of shapes."""

from __future__ import annotations

import functools
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Variable, toposort
from symfx.graph.rewrite import Graph, leaves
from symfx.graph.shared import SharedVariable, Width
from symfx.ir.extent import DynamicDim, is_dynamic
from symfx.passes.host_loops import HostLoop
from symfx.passes.interpreter import perform
from symfx.passes.log import PassLog
from symfx.passes.options import Options
from symfx.passes.pipeline import run_shape_passes, split_into_stages
from symfx.passes.staging import Stage, placeholder
from symfx.runtime.data_parallel import DataParallelPlan
from symfx.runtime.plan import Known, Plan, make_plan
from symfx.runtime.resizing import Pattern, ResizedPlan, Sizes
from symfx.util.dtypes import Array
from symfx.util.locking import LOCK, DeferredHandlers
from symfx.util.memory import collecting_afterwards
from symfx.util.traced import Trace, TracedDim, recording

MOST_PLANS = 256
"""How many plans each stage keeps. The one that was used least recently goes first."""

MOST_PATTERNS = 8
"""How many of a stage's latest plans are tried on new sizes."""

VALUE = -1
"""Stands for an axis, where it is a scalar's value that decides a shape."""


class Program:
    """Runs a graph for any shapes."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph = graph
        self.log = PassLog()
        compile_body = functools.partial(Program, options=options.for_inner_use())
        stages = split_into_stages(graph, compile_body, self.log)
        self.planners = [Planner(stage, stages[:i], options) for i, stage in enumerate(stages)]
        self.options = options
        self.halves: list[Program] = []
        """If its latest step ran as a forward and a backward program: those two."""
        self.host_seconds: dict[Apply, float] = {}
        """The time of each node that the host ran in the latest call."""
        self._latest: list[Plan | ResizedPlan] = []
        self._repeats: object = None
        """What a call must match to go straight to the latest plan."""
        self._positions: list[int] = []
        """The positions of the arguments that this plan reads."""

    @property
    def latest(self) -> list[Plan]:
        """The plans of the latest call, one for each stage, with all that there is to inspect."""
        with LOCK:
            return [x.in_full() if isinstance(x, ResizedPlan) else x for x in self._latest]

    def loops_after(self, number: int) -> list[tuple[HostLoop, Program]]:
        """The loops that the host ran after a stage of the latest call, each with its body."""
        nodes = self.planners[number].stage.host_nodes
        loops = (node.op for node in nodes if node in self.host_seconds)
        return [(x, cast(Program, x.body)) for x in loops if isinstance(x, HostLoop) and x.steps]

    def every_plan(self) -> Iterator[Plan]:
        """The plans of the latest call in their order, with those of the bodies of such loops."""
        for number, plan in enumerate(self.latest):
            yield plan
            for _, body in self.loops_after(number):
                yield from body.every_plan()

    def __call__(self, arguments: Sequence[Array]) -> list[Array]:
        with LOCK:
            key = SharedVariable.moves, [array.shape for array in arguments]
            if key == self._repeats:
                with DeferredHandlers():
                    return self._latest[0].run([arguments[i] for i in self._positions])
            known = self.prepare(arguments)
            plan = self._latest[-1]
            outputs = plan(known)
            if len(self.planners) == 1 and not plan.resizes_state:
                self._positions = [self.graph.inputs.index(x) for x in plan.sources]
                self._repeats = key
            return outputs

    def prepare(self, arguments: Sequence[Array]) -> Known:
        """Run all but the last stage, and leave the plans of this call in `latest`."""
        known = dict(zip(self.graph.inputs, arguments, strict=True))
        plans = []
        host_seconds = {}
        for planner in self.planners:
            plan, stage = planner.plan(known), planner.stage
            plans.append(plan)
            if stage.is_last:
                break
            results = dict(zip(stage.results, plan(known), strict=True))
            known.update((extent, results[extent]) for extent in stage.extents)
            for node, outcomes in stage.host_nodes.items():
                if all(bool(known[condition]) == is_true for condition, is_true in outcomes):
                    start = time.perf_counter()
                    outputs = perform(node, [results[x].copy() for x in node.inputs])
                    host_seconds[node] = time.perf_counter() - start
                else:
                    outputs = [placeholder(y) for y in node.outputs]
                for y, output in zip(node.outputs, outputs, strict=True):
                    known[y] = np.array(output, order="C")
        self._latest, self.host_seconds = plans, host_seconds
        self._repeats = None
        return known


def compiler_for(device: str) -> Callable[[Graph], Program]:
    """A function that compiles plain graphs for a device."""
    return functools.partial(Program, options=Options(device))


class Planner:
    """Makes and keeps the plans of one stage.

    An extent is a literal in the kernels until it is seen to change. From then on they take it as an
    argument, and a plan becomes a `Pattern` for further sizes.
    """

    def __init__(self, stage: Stage, earlier: Sequence[Stage], options: Options) -> None:
        self.stage = stage
        self.options = options if stage.is_last else options.for_inner_use()
        extents = {extent for other in earlier for extent in other.extents}
        from_host = {y for other in earlier for node in other.host_nodes for y in node.outputs}
        read = leaves([*stage.graph.roots, *stage.graph.updates], extents | from_host)
        tensors = [x for x in read if not isinstance(x, Constant) and x not in extents]
        self.extents = [x for x in read if not isinstance(x, Constant) and x in extents]
        self.shared = [x for x in tensors if isinstance(x, SharedVariable)]
        self.arrays = [x for x in tensors if not isinstance(x, SharedVariable)]
        self.seen: dict[tuple[Variable, int], int | None] = {}
        """The extent that each axis of each leaf has had so far, or None once it has changed."""
        self._plans: OrderedDict[object, Plan | ResizedPlan] = OrderedDict()
        self._moves = -1
        self._state_key = ""
        self._widths: list[int] = []
        self._patterns: list[Pattern] = []

    def plan(self, known: Known) -> Plan | ResizedPlan:
        """The plan for the shapes of `known` and of the state, and for the current widths."""
        if self._moves != SharedVariable.moves:
            self._moves = SharedVariable.moves
            self._widths = [x.bits for x in self.shared if isinstance(x, Width)]
            self._state_key = repr([self._widths, *(x.buffer.shape for x in self.shared)])
        key = (
            self._state_key,  # A string keeps its hash.
            *[known[x].shape for x in self.arrays],
            *[int(known[extent]) for extent in self.extents],
        )
        if key not in self._plans:
            sizes = self._sizes(known)
            self._plans[key] = self._resized(sizes) or self._make(sizes, known)
            if len(self._plans) > MOST_PLANS:
                self._plans.popitem(last=False)
        self._plans.move_to_end(key)
        return self._plans[key]

    def _sizes(self, known: Known) -> Sizes:
        shapes: dict[Variable, tuple[int, ...]] = {x: known[x].shape for x in self.arrays}
        shapes.update((x, x.buffer.shape) for x in self.shared)
        sizes = {(x, axis): n for x, shape in shapes.items() for axis, n in enumerate(shape)}
        return sizes | {(x, VALUE): int(known[x]) for x in self.extents}

    def _resized(self, sizes: Sizes) -> ResizedPlan | None:
        """An earlier plan for other sizes, if every decision in it holds for these too."""
        for pattern in self._patterns:
            if pattern.widths == self._widths and (executable := pattern.executable_for(sizes)):
                return ResizedPlan(pattern, executable, functools.partial(self._make, sizes))
        return None

    def _make(self, sizes: Sizes, known: Known) -> Plan:
        """Go through all the passes. Of `known`, it matters only which arguments are masks."""
        options = self.options
        seen = {place: n if self.seen.get(place, n) == n else None for place, n in sizes.items()}
        trace = Trace()
        is_traced = options.device != "numpy" and options.ranks is None
        marked = dict(sizes)
        for place, n in sizes.items():
            if seen[place] is None and abs(n) > 1:
                marked[place] = trace.size(n) if is_traced else DynamicDim(n)

        tensors = [*self.arrays, *self.shared]
        shapes = {x: [marked[x, axis] for axis in range(x.ndim)] for x in tensors}
        extents = {x: _constant_for(x, marked[x, VALUE]) for x in self.extents}
        shapes.update((x, []) for x in self.extents if isinstance(x, SharedVariable))  # for updates

        log = PassLog()
        plan: Plan
        with recording(trace), collecting_afterwards():
            specialised = run_shape_passes(self.stage.graph, shapes, extents, known, options, log)
            if options.ranks is not None and _divides(specialised.graph.roots):
                plan = DataParallelPlan(specialised, known, log)
            else:
                plan = make_plan(specialised, known, self.stage.is_last, log)
        if trace.sizes and Pattern.suits(plan):
            pattern = Pattern(plan, trace, marked, self._widths, known)
            self._patterns = [pattern, *self._patterns[: MOST_PATTERNS - 1]]
        self.seen = seen
        return plan


def _constant_for(x: Variable, n: int) -> Constant:
    """What stands for a value on which shapes depend."""
    if isinstance(n, TracedDim) and x.dtype == "int64":
        return ops.TracedExtent(n)
    return Constant(np.array(int(n), x.dtype), x.name, varying=is_dynamic(n))


def _divides(roots: Sequence[Variable]) -> bool:
    return any(isinstance(node.op, ops.Divide) for node in toposort(roots))
