"""A graph made ready to run on one device, for one set of shapes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from symfx import codegen, ops
from symfx.dtypes import FLOATS, Array
from symfx.graph import Constant, Variable
from symfx.interpret import Interpreter, raise_first_fault
from symfx.rewrite import Graph, leaves, toposort
from symfx.specialise import Concrete, Guard, expand, specialise
from symfx.state import SharedVariable


class Plan:
    """Runs with NumPy. `finite` lists the shared variables whose updates are checked for NaN and
    infinity, along with the outputs; None checks nothing."""

    def __init__(
        self,
        graph: Concrete,
        resized: Sequence[SharedVariable],
        finite: Collection[Variable] | None,
    ) -> None:
        self.graph, self.resized = graph, resized
        self.stages = {"specialise": graph}
        updates = [
            x for target, x in graph.updates.items() if graph.state[target] in (finite or ())
        ]
        checked = [] if finite is None else [*graph.outputs, *updates]
        self.finite = [x for x in checked if x.dtype in FLOATS]
        self.interpreter = Interpreter(graph.roots)

    def __call__(self, known: Mapping[Variable, Array]) -> list[Array]:
        """The outputs, from the values of the original graph's inputs."""
        outputs = self.run([known[source] for source in self.graph.arguments.values()])
        for target in reversed(self.resized):
            target.set_value(outputs.pop())
        return outputs

    def run(self, arguments: list[Array]) -> list[Array]:
        results = self.interpreter(self.leaves(arguments))
        if self.finite:
            checked = [
                a for x, a in zip(self.graph.roots, results, strict=True) if x in self.finite
            ]
            if not all(np.isfinite(array).all() for array in checked):
                self.explain(arguments)
        results = [np.array(result, order="C") for result in results]
        count = len(self.graph.outputs)
        for target, value in zip(self.graph.updates, results[count:], strict=True):
            self.graph.state[target].set_value(value)
        return results[:count]

    def leaves(self, arguments: list[Array]) -> dict[Variable, Array]:
        values = {x: source.on_host() for x, source in self.graph.state.items()}
        return values | dict(zip(self.graph.arguments, arguments, strict=True))

    def explain(self, arguments: list[Array]) -> None:
        raise_first_fault(self.graph.roots, self.leaves(arguments), self.finite)

    def source(self) -> str:
        lines = (ascii(f"{node.outputs} = {node}")[1:-1] for node in self.interpreter.nodes)
        return "".join(f"# {line}\n" for line in lines)


class CompiledPlan(Plan):
    """Runs as fused kernels. A failed call is repeated with NumPy, to say what went wrong."""

    def __init__(self, plan: Plan, device: str) -> None:
        vars(self).update(vars(plan))
        graph = expand(plan.graph, plan.finite)
        self.stages["expand"] = graph
        # A device that runs behind the host would report a bad argument late.
        self.host_guards = [g for g in graph.guards if device == "cuda" and _on_host(g, graph)]
        self.host_check = Interpreter([guard.condition for guard in self.host_guards])
        guards = [guard for guard in graph.guards if guard not in self.host_guards]
        self.executable = codegen.executable(replace(graph, guards=guards), device)

    def run(self, arguments: list[Array]) -> list[Array]:
        try:
            if self.host_guards:
                faults = self.host_check(dict(zip(self.graph.arguments, arguments, strict=True)))
                for guard, fault in zip(self.host_guards, faults, strict=True):
                    if fault.any():
                        raise codegen.GuardFailed(guard)
            return self.executable.run(arguments)
        except codegen.GuardFailed as failure:
            guard = failure.guard
        self.explain(arguments)
        raise guard.error()

    def source(self) -> str:
        return self.executable.source()


def _on_host(guard: Guard, graph: Concrete) -> bool:
    heavy = any(isinstance(node.op, ops.Contraction) for node in toposort([guard.condition]))
    reads_state = any(x in graph.state for x in leaves([guard.condition]))
    return guard.node is not None and not heavy and not reads_state


def make_plan(
    graph: Graph,
    shapes: Mapping[Variable, Sequence[int]],
    values: Mapping[Variable, Constant],
    device: str,
    finite: Collection[Variable] | None,
    last: bool,
) -> Plan:
    plan = Plan(*specialise(graph, shapes, values), finite)
    # Before the last stage, index arithmetic and the arguments of users' ops are the host's business.
    scalars = not plan.graph.state and not any(x.ndim for x in plan.graph.arguments)
    if device == "numpy" or (not last and (scalars or not plan.interpreter.nodes)):
        return plan
    return CompiledPlan(plan, device)
