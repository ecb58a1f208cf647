"""A graph made ready to run on one device, for one set of shapes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symfx import codegen, ops
from symfx.codegen import Concrete, Guard
from symfx.graph import Variable, toposort
from symfx.graph.rewrite import leaves
from symfx.graph.shared import SharedVariable, Width, set_values, uninterrupted
from symfx.passes.accumulators import accumulate
from symfx.passes.fixed_point_analysis import Grid, Grids
from symfx.passes.integer_matmul import in_float64, narrow
from symfx.passes.interpreter import Interpreter, raise_first_fault
from symfx.passes.specialise import expand
from symfx.util.dtypes import FLOATS, Array


class Options(NamedTuple):
    device: str
    finite: Collection[Variable] | None = None
    """The shared variables whose updates are checked for NaN and infinity, along with the outputs."""
    exact: bool = False
    analysis: bool = True
    fusion: bool = True
    lazy: codegen.Stopwatch | None = None
    finish: Callable[[Plan, Mapping[Variable, Array], bool], Plan] | None = None
    """What takes the place of `make_plan`."""


class Plan:
    """Runs with NumPy."""

    def __init__(
        self,
        graph: Concrete,
        resized: Sequence[SharedVariable],
        options: Options,
        known: Mapping[Variable, Array],
        given: Mapping[Variable, Grid] = {},
    ):
        """`known` has the arguments of the first call, and `given` the grids of some leaves."""
        finite, self.options, self.given = options.finite, options, given
        self.stages = {"specialise": graph}
        self.widths = {x: s.bits for x, s in graph.state.items() if isinstance(s, Width)}
        self.masks: set[Variable] = set()  # arguments that an accumulator needs to be 0 or 1
        if any(isinstance(node.op, ops.Accumulated) for node in toposort(graph.roots)):
            first = {x: known[source] for x, source in graph.arguments.items()}
            graph, self.masks = accumulate(graph, self.grids(first))
            self.stages["accumulate"] = graph
        self.graph, self.resized = graph, resized
        updates = [
            x for target, x in graph.updates.items() if graph.state[target] in (finite or ())
        ]
        checked = [] if finite is None else [*graph.outputs, *updates]
        self.finite = [x for x in checked if x.dtype in FLOATS]
        roots = graph.rewritten(in_float64).roots if options.exact else graph.roots
        self.interpreter = Interpreter(roots)

    def grids(self, arguments: Mapping[Variable, Array]) -> Grids:
        @functools.cache
        def is_mask(x: Variable) -> bool:
            return x in arguments and x.ndim > 0 and _is_mask(arguments[x])

        return Grids(self.widths, is_mask, self.given)

    def check_masks(self, arguments: list[Array]) -> None:
        for x, array in zip(self.graph.arguments, arguments, strict=True):
            if x in self.masks and not _is_mask(array):
                raise ValueError(
                    f"{x} scales an operand of an integer accumulator, so it must stay 0 or 1"
                )

    def __call__(self, known: Mapping[Variable, Array]) -> list[Array]:
        """The outputs, from the values of the original graph's inputs."""
        arguments = [known[source] for source in self.graph.arguments.values()]
        if not self.resized:
            return self.run(arguments)
        with uninterrupted():
            outputs = self.run(arguments)
            set_values({target: outputs.pop() for target in reversed(self.resized)})
        return outputs

    def run(self, arguments: list[Array]) -> list[Array]:
        self.check_masks(arguments)
        results = self.interpreter(self.leaves(arguments))
        if self.finite:
            checked = [
                a for x, a in zip(self.graph.roots, results, strict=True) if x in self.finite
            ]
            if not all(np.isfinite(array).all() for array in checked):
                self.explain(arguments)
        results = [np.array(result, order="C") for result in results]
        count = len(self.graph.outputs)
        if targets := [self.graph.state[x] for x in self.graph.updates]:
            set_values(dict(zip(targets, results[count:], strict=True)))
        return results[:count]

    def leaves(self, arguments: list[Array]) -> dict[Variable, Array]:
        values = {x: source.on_host() for x, source in self.graph.state.items()}
        return values | dict(zip(self.graph.arguments, arguments, strict=True))

    def explain(self, arguments: list[Array]) -> None:
        raise_first_fault(self.graph.roots, self.leaves(arguments), self.finite)

    def source(self) -> str:
        lines = (ascii(f"{node.outputs} = {node}")[1:-1] for node in self.interpreter.nodes)
        return "".join(f"# {line}\n" for line in lines)


class Variant:
    """The kernels of a plan, under one set of assumptions."""

    def __init__(self, graph: Concrete, device: str, lazy: codegen.Stopwatch | None) -> None:
        self.graph = graph
        # A device that runs behind the host would report a bad argument late.
        self.host_guards = [g for g in graph.guards if device == "cuda" and _on_host(g, graph)]
        self.host_check = Interpreter([guard.condition for guard in self.host_guards])
        guards = [guard for guard in graph.guards if guard not in self.host_guards]
        self.executable = codegen.executable(replace(graph, guards=guards), device, lazy)
        self.run = self._check_and_run if self.host_guards else self.executable.run

    def _check_and_run(self, arguments: list[Array]) -> list[Array]:
        faults = self.host_check(dict(zip(self.graph.arguments, arguments, strict=True)))
        for guard, fault in zip(self.host_guards, faults, strict=True):
            if fault.any():
                raise codegen.GuardFailed(guard)
        return self.executable.run(arguments)


class CompiledPlan(Plan):
    """Runs as fused kernels. A failed call is repeated with NumPy, to say what went wrong.

    Kernels may assume that an argument which was a mask in the first call stays one ("masks"), and
    that integer codes meet no NaN ("codes"). A call that breaks either runs again without it.
    """

    def __init__(self, plan: Plan, known: Mapping[Variable, Array]) -> None:
        vars(self).update(vars(plan))
        self.stages["expand"] = expand(plan.graph, plan.finite)
        values = {x: known[source] for x, source in self.graph.arguments.items()}
        self.variant = self._variant(values, codes=True)
        self.stages["narrow"] = self.variant.graph

    def _variant(self, masks: Mapping[Variable, Array], codes: bool) -> Variant:
        device, _, exact, analysis, fusion, lazy, _ = self.options
        container = codegen.container(device) if codes and analysis else None
        graph = narrow(self.stages["expand"], self.grids(masks), container, exact)
        return Variant(replace(graph, ordered=exact, fused=fusion), device, lazy)

    @functools.cached_property
    def _without_codes(self) -> Variant:
        return self._variant({}, codes=False)

    def run(self, arguments: list[Array]) -> list[Array]:
        if self.masks:
            self.check_masks(arguments)
        variant = self.variant
        while True:
            try:
                return variant.run(arguments)
            except codegen.GuardFailed as failure:
                guard = failure.guard
            if guard.assumption is None:
                self.explain(arguments)
                raise guard.error()
            if guard.assumption == "masks":
                variant = self.variant = self._variant({}, codes=True)
            else:
                variant = self._without_codes

    def source(self) -> str:
        return self.variant.executable.source()


def _is_mask(array: Array) -> bool:
    return bool(((array == 0) | (array == 1)).all())


def _on_host(guard: Guard, graph: Concrete) -> bool:
    heavy = any(
        isinstance(n.op, (ops.Contraction, ops.Scan, ops.External))
        for n in toposort([guard.condition])
    )
    reads_state = any(x in graph.state for x in leaves([guard.condition]))
    is_simple = not heavy and not reads_state and not guard.condition.loops
    return bool(guard.node or guard.assumption) and is_simple


def make_plan(plan: Plan, known: Mapping[Variable, Array], last: bool) -> Plan:
    """`plan`, compiled if that is worth it. `known` has the arguments of its first call."""
    # Before the last stage, index arithmetic and the arguments of users' ops are the host's business.
    scalars = not plan.graph.state and not any(x.ndim for x in plan.graph.arguments)
    scalars &= not plan.interpreter.loops
    if plan.options.device == "numpy" or (not last and (scalars or not plan.interpreter.nodes)):
        return plan
    return CompiledPlan(plan, known)
