"""Running a graph with each op's `perform`: the oracle, and the debugger."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, TensorType, Variable, describe, toposort
from symfx.graph.origin import locate
from symfx.graph.rewrite import Graph
from symfx.passes.host_loops import HostLoop
from symfx.util import dtypes
from symfx.util.dtypes import Array


def perform(node: Apply, inputs: list[Array]) -> list[Array]:
    """One node's outputs, checked against their types."""
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    try:
        node.op.perform(node, inputs, storage)
        return [_checked(cell[0], y) for cell, y in zip(storage, node.outputs, strict=True)]
    except Exception as error:
        actual = [
            TensorType(x.dtype, a.shape)(x.name) for x, a in zip(node.inputs, inputs, strict=True)
        ]
        locate(error, describe(node.op, actual), node.origin)
        raise


def _checked(value: Any, output: Variable) -> Array:
    if not isinstance(value, np.ndarray) or value.dtype != output.dtype:
        value = dtypes.cast_value(value, output.dtype, f"output {output.index} of perform")
    if value.ndim != output.ndim:
        raise TypeError(f"perform gave shape {value.shape} for an output of {output.type}")
    return value


class Values(dict[Variable, Array]):
    def __missing__(self, x: Variable) -> Array:
        assert isinstance(x, Constant)
        return x.data


class Interpreter:
    def __init__(self, results: Sequence[Variable]) -> None:
        self.results = results
        self.nodes = toposort(results, follow=ops.needs)
        self.loops = {
            node: HostLoop(ops.Loop.of(node), _interpreted).standing_for(node)
            for node in self.nodes
            if isinstance(node.op, ops.Scan)
        }
        last = {x: node for node in self.nodes for x in (*ops.needs(node), *node.outputs)}
        for x in results:
            last.pop(x, None)
        self.dying: dict[Apply, list[Variable]] = {node: [] for node in self.nodes}
        for x, node in last.items():
            self.dying[node].append(x)

    def values(self, leaves: Mapping[Variable, Array], keep: bool = False) -> Values:
        """The results; with `keep`, every intermediate value too."""
        values = Values(leaves)
        for node in self.nodes:
            actual = self.loops.get(node, node)
            outputs = perform(actual, [values[x] for x in actual.inputs])
            values.update(zip(node.outputs, outputs, strict=True))
            for x in () if keep else self.dying[node]:
                values.pop(x, None)
        return values

    def __call__(self, leaves: Mapping[Variable, Array]) -> list[Array]:
        values = self.values(leaves)
        return [values[x] for x in self.results]


def _interpreted(graph: Graph) -> Callable[[list[Array]], list[Array]]:
    run = Interpreter(graph.outputs)
    return lambda arguments: run(dict(zip(graph.inputs, arguments, strict=True)))


def evaluate(results: Sequence[Variable], leaves: Mapping[Variable, Array]) -> list[Array]:
    return Interpreter(results)(leaves)


def _first_in_loop(loop: ops.Loop, leaves: Mapping[Variable, Array]) -> Apply | None:
    """The node of a body that is the first to give NaN or infinity."""
    values = [y for node in loop.body(ops.needs) for y in node.outputs]
    stacks = evaluate(loop.stacks(*values), leaves)
    for step in range(len(stacks[0]) if stacks else 0)[:: -1 if loop.reverse else 1]:
        for y, stack in zip(values, stacks, strict=True):
            if not np.isfinite(stack[step]).all():
                return y.owner
    return None


def raise_first_fault(
    results: Sequence[Variable], leaves: Mapping[Variable, Array], finite: Sequence[Variable]
) -> None:
    """Raise what `perform` raises, or name the op from which a NaN or infinity in `finite` came."""
    values = Interpreter(results).values(leaves, keep=True)

    def first_bad(variables: Sequence[Variable]) -> Variable | None:
        return next((x for x in variables if not np.isfinite(values[x]).all()), None)

    culprit, x = None, first_bad(finite)
    while x is not None and x.owner is not None:
        culprit, x = x.owner, first_bad(ops.needs(x.owner))
    if culprit is not None and x is None and isinstance(culprit.op, ops.Scan):
        culprit = _first_in_loop(ops.Loop.of(culprit), leaves) or culprit
    if culprit is not None:
        cause = "" if x is None else f", from {x}, which holds one"
        error = FloatingPointError(f"{culprit.op} gave NaN or infinity{cause}")
        locate(error, describe(culprit.op, culprit.inputs), culprit.origin)
        raise error
    if x is not None:
        raise FloatingPointError(f"{x} holds NaN or infinity")
