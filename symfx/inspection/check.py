"""Comparing a function's kernels with NumPy, node by node."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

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
    """Describe the first element that differs, or return None.

    Floats may differ in the last half of their digits, counted from the largest of them.
    """
    if found.shape != expected.shape:
        return f"the shape {found.shape}, not {expected.shape}"
    if found.dtype.kind == "f":
        limits = np.finfo(found.dtype)
        largest = abs(expected[np.isfinite(expected)]).max(initial=limits.tiny)
        tolerance = largest * limits.eps**0.5
        wrong = ~np.isclose(found, expected, rtol=0, atol=tolerance, equal_nan=True)
    else:
        wrong = found != expected
    if not wrong.any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    return f"{found[at]} at {at}, not {expected[at]} ({wrong.sum()} of {wrong.size} differ)"


def _inputs(node: Apply) -> Sequence[Variable]:
    """The inputs that a node needs, without the branches of an `ifelse`: one may be invalid."""
    return node.inputs[:1] if isinstance(node.op, ops.IfElse) else ops.needs(node)


def compare(program: Program, options: Options, arguments: Sequence[Array]) -> None:
    """Raise MismatchError at the first node whose kernel disagrees with NumPy.

    NumPy repeats each node on the inputs that the kernels had, so errors do not add up. Last, the
    fused program's results are compared with those of the separate nodes.
    """
    graph = program.graph
    nodes = toposort(graph.roots, follow=_inputs)
    read = (x for node in nodes for x in (*_inputs(node), *node.outputs))
    variables = list(dict.fromkeys([*read, *graph.results]))
    unfused = Program(Graph(graph.inputs, variables), options.for_inner_use())
    values = dict(zip(variables, unfused(arguments), strict=True))
    for node in nodes:
        if not isinstance(node.op, (ops.IfElse, ops.Accumulated)):
            _compare_node(node, values)

    with restoring(graph.updates):
        results = [*program(arguments), *(x.get_value() for x in graph.updates)]
    names = [*(f"output {n}" for n in range(len(graph.outputs))), *map(str, graph.updates)]
    for name, y, found in zip(names, graph.results, results, strict=True):
        if difference := _difference(found, values[y]):
            raise MismatchError(
                f"each node is right on its own, but together they give {name} {difference}"
            )


def _compare_node(node: Apply, values: Mapping[Variable, Array]) -> None:
    new = rebuild(node.outputs, replaced={x: Constant(values[x]) for x in _inputs(node)})
    alone = Program(Graph([], [new.get(y, y) for y in node.outputs]), Options("numpy"))
    for y, expected in zip(node.outputs, alone([]), strict=True):
        if difference := _difference(values[y], expected):
            error = MismatchError(f"{node.op} gave {difference}")
            locate(error, describe(node.op, node.inputs), node.origin)
            raise error
