"""Loops that the host steps through, with a function for the body.

NumPy runs every loop so. Other devices do if shapes change between steps, if the body has a user's
op, or if a condition ends the loop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Op, Variable, operands, producer
from symfx.graph.rewrite import Graph, rebuild, remake
from symfx.graph.shared import SharedVariable
from symfx.util.dtypes import Array

Compiler = Callable[[Graph], Callable[[list[Array]], list[Array]]]


class HostLoop(Op):
    """Its inputs are the number of steps, the initial state, the sequences, and the rest."""

    def __init__(self, loop: ops.Loop, compile: Compiler) -> None:
        rows = loop.rows()
        read = [x for n in loop.body(ops.needs) if n.outputs[0] not in rows for x in ops.needs(n)]
        outside = [x for x in dict.fromkeys([*read, *loop.results]) if loop.step not in x.loops]
        rest = [x for x in outside if not _is_known(x)]
        inputs = {x: x.type(x.name) for x in (loop.step, *loop.carries, *rows, *rest)}
        new = rebuild(loop.results, replaced=dict(inputs))
        self.body = compile(Graph(list(inputs.values()), [new.get(x, x) for x in loop.results]))
        self.loop, self.sequences = loop, len(rows)
        self.inputs = [loop.length, *loop.initial, *rows.values(), *rest]

    def standing_for(self, node: Apply) -> Apply:
        result = Apply(self, self.inputs, [y.type(y.name) for y in node.outputs])
        result.origin = node.origin
        return result

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        loop, carried, count = self.loop, len(self.loop.carries), int(inputs[0])
        state, rest = inputs[1 : 1 + carried], inputs[1 + carried :]
        sequences, rest = rest[: self.sequences], rest[self.sequences :]
        if count < 0:
            raise ValueError(f"a loop cannot have {count} steps")
        for length in (len(sequence) for sequence in sequences if len(sequence) < count):
            raise ValueError(f"a sequence has {length} steps, and the loop needs {count}")
        order, rows = -1 if loop.reverse else 1, []
        for step in range(count)[::order]:
            now = [sequence[step, ...] for sequence in sequences]
            results = self.body([np.array(step, "int64"), *state, *now, *rest])
            _check_shapes("a state", state, results)
            state = results[:carried]
            rows.append(results[carried : carried + len(loop.collected)])
            _check_shapes("an output", rows[0], rows[-1])
            if loop.until is not None and results[-1]:
                break
        stacks = [np.stack(column) for column in zip(*rows[::order], strict=True)]
        empty = [np.empty([0, *(n or 0 for n in x.type.shape)], x.dtype) for x in loop.collected]
        for cell, value in zip(output_storage, [*state, *(stacks or empty)], strict=True):
            cell[0] = value

    def __str__(self) -> str:
        return "Scan"


def _is_known(x: Variable) -> bool:
    """Whether a body can read `x` as it is. As an input, a shape would lose its extents."""
    if isinstance(producer(x), ops.Pack):
        return all(isinstance(n, Constant) for n in operands(x))
    return isinstance(x, (Constant, SharedVariable))


def _check_shapes(what: str, before: Sequence[Array], after: Sequence[Array]) -> None:
    for old, new in zip(before, after, strict=False):
        if old.shape != new.shape:
            raise ValueError(f"{what} of shape {old.shape} cannot become {new.shape} in a step")


def with_host_loops(graph: Graph, compile: Compiler) -> Graph:
    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if isinstance(node.op, ops.Scan):
            if ops.is_irregular(loop := node.op.loop(inputs)) or node.op.stops:
                return HostLoop(loop, compile).standing_for(node).outputs
        return remake(node, inputs)

    return graph.rewritten(visit) if ops.scans(graph.roots) else graph
