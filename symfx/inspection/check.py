"""Comparing a function's kernels with NumPy, node by node."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Variable, describe, toposort
from symfx.graph.origin import locate
from symfx.graph.rewrite import Graph, rebuild
from symfx.graph.shared import restoring
from symfx.passes.options import Options
from symfx.runtime.program import Program
from symfx.util.dtypes import Array


class MismatchError(AssertionError):
    """A function's kernels disagree with NumPy."""


def _difference(found: Array, expected: Array) -> str | None:
    """Floats may differ in the last half of their digits, counted from the largest of them."""
    if found.shape != expected.shape:
        return f"the shape {found.shape}, not {expected.shape}"
    wrong = found != expected
    if found.dtype.kind == "f":
        largest = abs(expected[np.isfinite(expected)]).max(initial=np.finfo(found.dtype).tiny)
        wrong = ~np.isclose(found, expected, 0, largest * np.finfo(found.dtype).eps ** 0.5, True)
    for at in map(tuple, np.argwhere(wrong)[:1].tolist()):
        return f"{found[at]} at {at}, not {expected[at]} ({wrong.sum()} of {wrong.size} differ)"
    return None


def _inputs(node: Apply) -> Sequence[Variable]:
    """Without a choice's branches, of which one need not be valid."""
    return node.inputs[:1] if isinstance(node.op, ops.IfElse) else ops.needs(node)


def compare(program: Program, options: Options, arguments: Sequence[Array]) -> None:
    """NumPy repeats each node on the inputs that the kernels had, so errors do not add up."""
    graph, options = program.graph, options._replace(finite=None)
    nodes = toposort(graph.roots, follow=_inputs)
    read = (x for node in nodes for x in (*_inputs(node), *node.outputs))
    variables = list(dict.fromkeys([*read, *graph.results]))
    apart = Program(Graph(graph.inputs, variables), options)(arguments)
    values = dict(zip(variables, apart, strict=True))
    for node in (node for node in nodes if not isinstance(node.op, (ops.IfElse, ops.Accumulated))):
        new = rebuild(node.outputs, replaced={x: Constant(values[x]) for x in _inputs(node)})
        alone = Program(Graph([], [new.get(y, y) for y in node.outputs]), Options("numpy"))
        for y, expected in zip(node.outputs, alone([]), strict=True):
            if difference := _difference(values[y], expected):
                error = MismatchError(f"{node.op} gave {difference}")
                locate(error, describe(node.op, node.inputs), node.origin)
                raise error

    with restoring(graph.updates):
        results = [*program(arguments), *(x.get_value() for x in graph.updates)]
    names = [*(f"output {n}" for n in range(len(graph.outputs))), *map(str, graph.updates)]
    for name, y, found in zip(names, graph.results, results, strict=True):
        if difference := _difference(found, values[y]):
            raise MismatchError(
                f"each node is right on its own, but together they give {name} {difference}"
            )
