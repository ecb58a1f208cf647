"""Statements: everything that a call has to do, each after those whose results it reads."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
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
        """The node that owns the variable."""
        assert self.variable.owner is not None
        return self.variable.owner

    @property
    def domain(self) -> Variable:
        """The tensor whose elements are visited."""
        return self.node.inputs[0] if self.kind is StatementKind.SIDE_REDUCTION else self.variable

    @property
    def written(self) -> list[Variable]:
        """The buffers that the statement writes."""
        return self.node.outputs if self.kind is StatementKind.SIDE_REDUCTION else [self.buffer]


def scatter_in_place(graph: StaticGraph) -> tuple[StaticGraph, set[Variable]]:
    """Find the targets whose update only scatters into them, and so need not visit the rest.

    Returns a new graph, and those targets. In it the scatters read only temporaries, so that each
    can run last.
    """
    reads = Counter(graph.roots)
    reads.update(x for node in toposort(graph.roots) for x in node.inputs)
    updates = {}
    for target, value in graph.updates.items():
        node = value.owner
        if node is None or not isinstance(node.op, ops.IncSubtensor):
            continue
        base, source, layout, *indices = node.inputs
        if node.op.scatters(node) and base is target and reads[value] == 1:
            updates[target] = node.op(base, _temporary(source), layout, *map(_temporary, indices))
    return replace(graph, updates={**graph.updates, **updates}), set(updates)


def _temporary(x: Variable) -> Variable:
    return x if isinstance(x, Constant) else ops.Contiguous()(x)


def _copies(sources: Iterable[Variable], targets: Iterable[Variable]) -> list[Statement]:
    pairs = zip(sources, targets, strict=True)
    return [Statement(StatementKind.COPY, source, target) for source, target in pairs]


class StatementList:
    """The statements of a graph, in an order in which they can run.

    `all` holds every one. `within` holds those of each loop's body under the loop's step, and the
    rest under None. The graph's results are copied to `outputs`, and its guards raise `flag`.
    """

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
        self._stored = stored
        self._done: set[Variable] = set()

        self._depths: dict[Variable | None, int] = {None: 0}  # how deeply each loop is nested
        for scan in reversed(ops.scans([*graph.outputs, *graph.updates.values(), *graph.roots])):
            step = scan.inputs[0]
            self._depths[step] = self._depths[self._scope(scan.outputs[0])] + 1

        self._guards: dict[Variable | None, list[Statement]] = defaultdict(list)
        for code, guard in enumerate(graph.guards, 1):
            if guard.condition.loops.issubset(self._depths):  # Otherwise its loop is gone.
                statement = Statement(StatementKind.GUARD, guard.condition, flag, code)
                self._guards[self._scope(guard.condition)].append(statement)

        for statement in [*self._guards[None], *_copies(graph.outputs, outputs)]:
            self._add_root(statement, [statement.variable])
        for target, value in graph.updates.items():
            if target in in_place:
                scatter = Statement(StatementKind.SCATTER, value, target)
                self._add_root(scatter, value_inputs(scatter.node))
            else:
                self._add_root(Statement(StatementKind.COPY, value, target), [value])

    def _scope(self, x: Variable) -> Variable | None:
        """The step of the innermost loop that a variable lies in, or None."""
        return max(x.loops, key=self._depths.__getitem__, default=None)

    def _add(self, step: Variable | None, statements: Sequence[Statement]) -> None:
        self.all += statements
        self.within[step] += statements

    def _add_root(self, statement: Statement, needed: Sequence[Variable]) -> None:
        """Add a statement that the call must do, after whatever `needed` still lacks."""
        for node in toposort(needed, self._done, self._inputs):
            self._done.update(node.outputs)
            self._add(self._scope(node.outputs[0]), self._of_node(node))
        self._add(None, [statement])

    def _inputs(self, node: Apply) -> list[Variable]:
        """What must be computed for a node. A loop also needs the guards within its body."""
        guards = self._guards[node.inputs[0]] if isinstance(node.op, ops.Scan) else []
        return [*value_inputs(node), *(guard.variable for guard in guards)]

    def _of_node(self, node: Apply) -> list[Statement]:
        """The statements that compute a node. There are none if it is inlined."""
        op = primitive(node)
        y = node.outputs[0]
        if isinstance(op, ops.Scan):
            return self._of_loop(node)
        if isinstance(op, (ops.Step, ops.Carry)):  # Their loop writes them.
            return []
        if isinstance(op, ops.External):
            return [Statement(StatementKind.CALL, y, y)]
        if op.is_side_reduction:
            # A call clears totals only as it starts, so those in a loop are cleared in each step.
            totals = node.outputs if y.loops else []
            zeros = [Constant(np.zeros((), total.dtype)) for total in totals]
            return [*_copies(zeros, totals), Statement(StatementKind.SIDE_REDUCTION, y, y)]
        if op.scatters(node):
            copy = Statement(StatementKind.COPY, node.inputs[0], y)
            return [copy, Statement(StatementKind.SCATTER, y, y)]
        return [Statement(StatementKind.COMPUTE, x, x) for x in node.outputs if x in self._stored]

    def _of_loop(self, node: Apply) -> list[Statement]:
        """Finish a loop's body, and return the statements that start the loop, run it and end it.

        The step and the carries have memory, which the body updates as a call does its state.
        """
        loop = ops.Loop.of(node)
        step = loop.step
        state = [step, *loop.carries]
        if loop.reverse:
            first_step = ops.extent_constant((ops.step_count(step) or 1) - 1)
            next_step = step + -1
        else:
            first_step = ops.extent_constant(0)
            next_step = step + 1

        self._add(step, self._guards[step])
        for x, stack in ops.stacks_of(node):
            self._add(step, [Statement(StatementKind.ROW, x, stack, step=step)])
        self._add(step, _copies([next_step, *loop.nexts], state))
        return [
            *_copies([first_step, *loop.initial], state),
            Statement(StatementKind.LOOP, node.outputs[0], node.outputs[0]),
            *_copies(loop.carries, node.outputs[: len(loop.carries)]),
        ]
