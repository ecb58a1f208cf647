"""Everything that a call has to do, as statements: each after those that it reads."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Variable, toposort
from symfx.graph.rewrite import value_inputs

from .inlining import primitive
from .static_graph import StaticGraph


class StatementKind(Enum):
    """What a statement does with its variable and its buffer."""

    COMPUTE = auto()
    """Store a variable that has memory of its own."""
    COPY = auto()
    """Store any variable in another buffer."""
    ROW = auto()
    """Copy the variable to the row `step` of the buffer."""
    SCATTER = auto()
    """Do the scatter that owns the variable, into the buffer."""
    SIDE_REDUCTION = auto()
    """Do the side reduction that owns the variable, into all of that node's outputs."""
    GUARD = auto()
    """Raise the buffer to `code` if the variable is true anywhere."""
    LOOP = auto()
    """Run all the kernels of the loop that owns the variable."""
    CALL = auto()
    """Run the user's kernel that owns the variable."""


@dataclass(eq=False)
class Statement:
    """One thing for a kernel to do, with `variable` as its source and `buffer` as its target."""

    kind: StatementKind
    variable: Variable
    buffer: Variable
    code: int = 0
    step: Variable | None = None

    @property
    def node(self) -> Apply:
        assert self.variable.owner is not None
        return self.variable.owner

    @property
    def domain(self) -> Variable:
        """The tensor whose elements are visited."""
        return self.node.inputs[0] if self.kind is StatementKind.SIDE_REDUCTION else self.variable

    @property
    def written(self) -> list[Variable]:
        return self.node.outputs if self.kind is StatementKind.SIDE_REDUCTION else [self.buffer]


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


class StatementList:
    """`within` has those of each loop's body by its step, and the rest under None."""

    def __init__(
        self,
        graph: StaticGraph,
        stored: Container[Variable],
        in_place: Container[Variable],
        outputs: list[Variable],
        flag: Variable,
    ) -> None:
        self.all: list[Statement] = []
        self.within: dict[Variable | None, list[Statement]] = defaultdict(list)
        self._depths: dict[Variable | None, int] = {None: 0}
        for node in reversed(ops.scans([*graph.outputs, *graph.updates.values(), *graph.roots])):
            self._depths[node.inputs[0]] = self._depths[self._scope(node.outputs[0])] + 1
        self._guards: dict[Variable | None, list[Statement]] = defaultdict(list)
        for code, (condition, *_) in enumerate(graph.guards, 1):
            if condition.loops.issubset(self._depths):
                self._guards[self._scope(condition)].append(
                    Statement(StatementKind.GUARD, condition, flag, code)
                )

        ends = [*self._guards[None]]
        ends += [
            Statement(StatementKind.COPY, *pair)
            for pair in zip(graph.outputs, outputs, strict=True)
        ]
        for target, value in graph.updates.items():
            ends.append(
                Statement(
                    StatementKind.SCATTER if target in in_place else StatementKind.COPY,
                    value,
                    target,
                )
            )
        done: set[Variable] = set()
        for end in ends:
            needed = value_inputs(end.node) if end.kind is StatementKind.SCATTER else [end.variable]
            for node in toposort(needed, done, self._inputs):
                done.update(node.outputs)
                self._add(self._scope(node.outputs[0]), self._of_node(node, stored))
            self._add(None, [end])

    def _scope(self, x: Variable) -> Variable | None:
        return max(x.loops, key=self._depths.__getitem__, default=None)

    def _inputs(self, node: Apply) -> list[Variable]:
        guards = self._guards[node.inputs[0]] if isinstance(node.op, ops.Scan) else []
        return [*value_inputs(node), *(guard.variable for guard in guards)]

    def _add(self, step: Variable | None, statements: Sequence[Statement]) -> None:
        self.all += statements
        self.within[step] += statements

    def _of_node(self, node: Apply, stored: Container[Variable]) -> list[Statement]:
        op, y = primitive(node), node.outputs[0]
        if isinstance(op, ops.Scan):
            return self._of_loop(node)
        if isinstance(op, ops.External):
            return [Statement(StatementKind.CALL, y, y)]
        if op.is_side_reduction:
            totals = node.outputs if y.loops else []
            zeros = [
                Statement(StatementKind.COPY, Constant(np.zeros((), x.dtype)), x) for x in totals
            ]
            return [*zeros, Statement(StatementKind.SIDE_REDUCTION, y, y)]
        if op.scatters(node):
            return [
                Statement(StatementKind.COPY, node.inputs[0], y),
                Statement(StatementKind.SCATTER, y, y),
            ]
        own = [] if isinstance(op, (ops.Step, ops.Carry)) else node.outputs
        return [Statement(StatementKind.COMPUTE, y, y) for y in own if y in stored]

    def _of_loop(self, node: Apply) -> list[Statement]:
        """The step and the carries have memory, which the body updates as a call does its state."""
        loop = ops.Loop.of(node)
        step, state = loop.step, [loop.step, *loop.carries]
        first = ops.extent_constant((ops.step_count(step) or 1) - 1 if loop.reverse else 0)
        nexts = [step + (-1 if loop.reverse else 1), *loop.nexts]
        self._add(step, self._guards[step])
        self._add(
            step,
            [Statement(StatementKind.ROW, x, stack, step=step) for x, stack in ops.stacks_of(node)],
        )
        self._add(
            step, [Statement(StatementKind.COPY, *pair) for pair in zip(nexts, state, strict=True)]
        )
        return [
            *(
                Statement(StatementKind.COPY, *pair)
                for pair in zip([first, *loop.initial], state, strict=True)
            ),
            Statement(StatementKind.LOOP, node.outputs[0], node.outputs[0]),
            *(
                Statement(StatementKind.COPY, *pair)
                for pair in zip(loop.carries, node.outputs, strict=False)
            ),
        ]
