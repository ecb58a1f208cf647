"""Running a graph with each op's `perform`: the oracle, the debugger, and the constant folder."""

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
    """Compute one node's outputs, and check them against their types. An error names the node."""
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
    if isinstance(value, np.ndarray) and value.dtype == output.dtype:
        array = value
    else:
        array = dtypes.cast_value(value, output.dtype, f"output {output.index} of perform")
    if array.ndim != output.ndim:
        raise TypeError(f"perform gave shape {array.shape} for an output of {output.type}")
    return array


class Values(dict[Variable, Array]):
    """The values of variables. A constant needs no entry."""

    def __missing__(self, x: Variable) -> Array:
        assert isinstance(x, Constant)
        return x.data


class Interpreter:
    """Computes some variables with NumPy, node by node. Loops are stepped through by the host."""

    def __init__(self, results: Sequence[Variable]) -> None:
        self.results = results
        self.nodes = toposort(results, follow=ops.needs)
        self._loops = {
            node: HostLoop(ops.Loop.of(node), _interpreted).standing_for(node)
            for node in self.nodes
            if isinstance(node.op, ops.Scan)
        }
        last_use = {x: node for node in self.nodes for x in (*ops.needs(node), *node.outputs)}
        for x in results:
            last_use.pop(x, None)
        self._dying: dict[Apply, list[Variable]] = {node: [] for node in self.nodes}
        """The values that can be freed after each node."""
        for x, node in last_use.items():
            self._dying[node].append(x)

    def values(self, leaves: Mapping[Variable, Array], keep: bool = False) -> Values:
        """The values of the results, and with `keep` those of every intermediate variable too."""
        values = Values(leaves)
        for node in self.nodes:
            actual = self._loops.get(node, node)
            outputs = perform(actual, [values[x] for x in actual.inputs])
            values.update(zip(node.outputs, outputs, strict=True))
            if not keep:
                for x in self._dying[node]:
                    values.pop(x, None)
        return values

    def __call__(self, leaves: Mapping[Variable, Array]) -> list[Array]:
        values = self.values(leaves)
        return [values[x] for x in self.results]


def _interpreted(graph: Graph) -> Callable[[list[Array]], list[Array]]:
    run = Interpreter(graph.outputs)
    return lambda arguments: run(dict(zip(graph.inputs, arguments, strict=True)))


def evaluate(results: Sequence[Variable], leaves: Mapping[Variable, Array]) -> list[Array]:
    """Compute some variables once, from the values of their leaves."""
    return Interpreter(results)(leaves)


def _first_in_loop(loop: ops.Loop, leaves: Mapping[Variable, Array]) -> Apply | None:
    """The node of a body that is the first to give NaN or infinity."""
    values = [y for node in loop.body(ops.needs) for y in node.outputs]
    stacks = evaluate(loop.stacks(*values), leaves)
    steps = range(len(stacks[0]) if stacks else 0)
    for step in reversed(steps) if loop.reverse else steps:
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

    # Walk back along values that are not finite, to the node whose inputs all are, or to a leaf.
    culprit = None
    x = first_bad(finite)
    while x is not None and x.owner is not None:
        culprit = x.owner
        x = first_bad(ops.needs(culprit))
    if culprit is not None and x is None and isinstance(culprit.op, ops.Scan):
        culprit = _first_in_loop(ops.Loop.of(culprit), leaves) or culprit
    if culprit is not None:
        cause = "" if x is None else f", from {x}, which holds one"
        error = FloatingPointError(f"{culprit.op} gave NaN or infinity{cause}")
        locate(error, describe(culprit.op, culprit.inputs), culprit.origin)
        raise error
    if x is not None:
        raise FloatingPointError(f"{x} holds NaN or infinity")
