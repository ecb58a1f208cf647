"""Everything that a call has to do, as effects: each after those that it reads."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Variable, toposort
from symfx.graph.rewrite import value_inputs

from .inlining import primitive
from .lowering import Effect
from .static_graph import StaticGraph


def scatter_in_place(graph: StaticGraph) -> tuple[StaticGraph, set[Variable]]:
    """The targets whose update only scatters into them, and so need not visit the rest.

    In the new graph those scatters read only temporaries, so that each can run last.
    """
    reads = Counter([*graph.roots, *(x for node in toposort(graph.roots) for x in node.inputs)])
    updates = {}
    for target, value in graph.updates.items():
        if (node := value.owner) and isinstance(op := node.op, ops.IncSubtensor):
            x, y, layout, *parts = node.inputs
            if op.scatters(node) and x is target and reads[value] == 1:
                stored = (
                    z if isinstance(z, Constant) else ops.Contiguous()(z) for z in (y, *parts)
                )
                updates[target] = op(x, next(stored), layout, *stored)
    return replace(graph, updates={**graph.updates, **updates}), set(updates)


class Effects:
    """`within` has those of each loop's body by its step, and the rest under None."""

    def __init__(
        self,
        graph: StaticGraph,
        stored: Container[Variable],
        in_place: Container[Variable],
        outputs: list[Variable],
        flag: Variable,
    ) -> None:
        self.all: list[Effect] = []
        self.within: dict[Variable | None, list[Effect]] = defaultdict(list)
        self._depths: dict[Variable | None, int] = {None: 0}
        for node in reversed(ops.scans([*graph.outputs, *graph.updates.values(), *graph.roots])):
            self._depths[node.inputs[0]] = self._depths[self._scope(node.outputs[0])] + 1
        self._guards: dict[Variable | None, list[Effect]] = defaultdict(list)
        for code, (condition, *_) in enumerate(graph.guards, 1):
            if condition.loops.issubset(self._depths):
                self._guards[self._scope(condition)].append(Effect("guard", condition, flag, code))

        ends = [*self._guards[None]]
        ends += [Effect("copy", *pair) for pair in zip(graph.outputs, outputs, strict=True)]
        for target, value in graph.updates.items():
            ends.append(Effect("scatter" if target in in_place else "copy", value, target))
        done: set[Variable] = set()
        for end in ends:
            needed = value_inputs(end.node) if end.kind == "scatter" else [end.variable]
            for node in toposort(needed, done, self._inputs):
                done.update(node.outputs)
                self._add(self._scope(node.outputs[0]), self._of_node(node, stored))
            self._add(None, [end])

    def _scope(self, x: Variable) -> Variable | None:
        return max(x.loops, key=self._depths.__getitem__, default=None)

    def _inputs(self, node: Apply) -> list[Variable]:
        guards = self._guards[node.inputs[0]] if isinstance(node.op, ops.Scan) else []
        return [*value_inputs(node), *(guard.variable for guard in guards)]

    def _add(self, step: Variable | None, effects: Sequence[Effect]) -> None:
        self.all += effects
        self.within[step] += effects

    def _of_node(self, node: Apply, stored: Container[Variable]) -> list[Effect]:
        op, y = primitive(node), node.outputs[0]
        if isinstance(op, ops.Scan):
            return self._of_loop(node)
        if isinstance(op, ops.External):
            return [Effect("call", y, y)]
        if op.is_side_reduction:
            totals = node.outputs if y.loops else []
            zeros = [Effect("copy", Constant(np.zeros((), x.dtype)), x) for x in totals]
            return [*zeros, Effect("tally", y, y)]
        if op.scatters(node):
            return [Effect("copy", node.inputs[0], y), Effect("scatter", y, y)]
        own = [] if isinstance(op, (ops.Step, ops.Carry)) else node.outputs
        return [Effect("compute", y, y) for y in own if y in stored]

    def _of_loop(self, node: Apply) -> list[Effect]:
        """The step and the carries have memory, which the body updates as a call does its state."""
        loop = ops.Loop.of(node)
        step, state = loop.step, [loop.step, *loop.carries]
        first = ops.extent_constant((ops.step_count(step) or 1) - 1 if loop.reverse else 0)
        nexts = [step + (-1 if loop.reverse else 1), *loop.nexts]
        self._add(step, self._guards[step])
        self._add(step, [Effect("row", x, stack, step=step) for x, stack in ops.stacks_of(node)])
        self._add(step, [Effect("copy", *pair) for pair in zip(nexts, state, strict=True)])
        return [
            *(Effect("copy", *pair) for pair in zip([first, *loop.initial], state, strict=True)),
            Effect("loop", node.outputs[0], node.outputs[0]),
            *(Effect("copy", *pair) for pair in zip(loop.carries, node.outputs, strict=False)),
        ]
