"""Loops that the host steps through, with a compiled function for the body.

NumPy runs every loop so. The other devices do if shapes change between steps, if the body has a
user's op, or if a condition ends the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Op, Variable, operands, producer
from symfx.graph.origin import inheriting
from symfx.graph.rewrite import Graph, rebuild, remake
from symfx.graph.shared import SharedVariable
from symfx.util.dtypes import Array

Compiler = Callable[[Graph], Callable[[list[Array]], list[Array]]]
"""Turns the graph of a body into a function from its arguments to its outputs."""


def with_host_loops(graph: Graph, compile: Compiler) -> Graph:
    """Replace each loop that kernels cannot run by a `HostLoop`."""

    if not any(_needs_host(ops.Loop.of(node)) for node in ops.scans(graph.roots)):
        return graph

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if isinstance(node.op, ops.Scan) and _needs_host(loop := node.op.loop(inputs)):
            return HostLoop(loop, compile).standing_for(node).outputs
        return remake(node, inputs)

    return graph.rewritten(visit)


def _needs_host(loop: ops.Loop) -> bool:
    return loop.until is not None or ops.is_irregular(loop)


class HostLoop(Op):
    """A loop as one op, whose `perform` calls the body once for each step.

    Its inputs are the number of steps, the initial state, the sequences, and what else the body
    takes from outside.
    """

    def __init__(self, loop: ops.Loop, compile: Compiler) -> None:
        rows = loop.rows()
        members = [node for node in loop.body(ops.needs) if node.outputs[0] not in rows]
        read = dict.fromkeys([*(x for node in members for x in ops.needs(node)), *loop.results])
        captured = [x for x in read if loop.step not in x.loops and not _is_known(x)]
        parameters = {x: x.type(x.name) for x in (loop.step, *loop.carries, *rows, *captured)}
        new = rebuild(loop.results, replaced=dict(parameters))
        self.body = compile(Graph(list(parameters.values()), [new.get(x, x) for x in loop.results]))
        self.loop = loop
        self.sequence_count = len(rows)
        self.inputs = [loop.length, *loop.initial, *rows.values(), *captured]
        self.steps = 0
        """How many steps its latest run took."""
        self.arguments: list[Array] = []
        """What the body got in the last of them."""

    def standing_for(self, node: Apply) -> Apply:
        """A node of this op, with the outputs' types and the origin of a `Scan` node."""
        with inheriting(node.origin, node.lineage):
            return Apply(self, self.inputs, [y.type(y.name) for y in node.outputs])

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        loop = self.loop
        carry_count = len(loop.carries)
        count, *rest = inputs
        state, rest = rest[:carry_count], rest[carry_count:]
        sequences, captured = rest[: self.sequence_count], rest[self.sequence_count :]
        steps = _checked_steps(int(count), sequences)
        direction = -1 if loop.reverse else 1

        rows: list[list[Array]] = []  # What each step has collected.
        for step in steps[::direction]:
            current = [sequence[step, ...] for sequence in sequences]
            self.arguments = [np.array(step, "int64"), *state, *current, *captured]
            results = self.body(self.arguments)
            _check_shapes("a state", state, results)
            state = results[:carry_count]
            rows.append(results[carry_count : carry_count + len(loop.collected)])
            _check_shapes("an output", rows[0], rows[-1])
            if loop.until is not None and results[-1]:
                break

        self.steps = len(rows)
        if rows:
            stacks = [np.stack(column) for column in zip(*rows[::direction], strict=True)]
        else:
            stacks = [
                np.empty([0, *(n or 0 for n in x.type.shape)], x.dtype) for x in loop.collected
            ]
        for cell, value in zip(output_storage, [*state, *stacks], strict=True):
            cell[0] = value

    def __str__(self) -> str:
        return "Scan"


def _is_known(x: Variable) -> bool:
    """Whether a body can read `x` as it is. As an input, a shape would lose its extents."""
    if isinstance(producer(x), ops.Pack):
        return all(isinstance(n, Constant) for n in operands(x))
    return isinstance(x, (Constant, SharedVariable))


def _checked_steps(count: int, sequences: Sequence[Array]) -> range:
    if count < 0:
        raise ValueError(f"a loop cannot have {count} steps")
    for sequence in sequences:
        if len(sequence) < count:
            raise ValueError(f"a sequence has {len(sequence)} steps, and the loop needs {count}")
    return range(count)


def _check_shapes(what: str, before: Sequence[Array], after: Sequence[Array]) -> None:
    for old, new in zip(before, after, strict=False):
        if old.shape != new.shape:
            raise ValueError(f"{what} of shape {old.shape} cannot become {new.shape} in a step")
