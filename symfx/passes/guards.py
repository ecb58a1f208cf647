"""Guards: the tests that stop a call before it updates anything. Kernels check nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from symfx import ops
from symfx.codegen import Guard, StaticGraph
from symfx.graph import Variable, toposort
from symfx.graph.origin import inheriting
from symfx.graph.rewrite import leaves


def add_guards(graph: StaticGraph, finite: Sequence[Variable]) -> StaticGraph:
    """Guard each tensor of `finite` against NaN and infinity, and each op against its faults."""
    guards = []
    for x in finite:
        value = ops.Half()(x) if x.dtype == "float16" else x
        guards.append(Guard(ops.isnan(value) | ops.isinf(value), None))
    for node in toposort(graph.roots):
        assert isinstance(node.op, ops.Primitive)
        with inheriting(node.origin, node.lineage):
            guards += [Guard(fault, node) for fault in node.op.faults(node)]
    return replace(graph, guards=guards)


def take_host_guards(graph: StaticGraph) -> tuple[StaticGraph, list[Guard]]:
    """Take out the guards that the host can test cheaply, from the arguments alone.

    A device that runs behind the host would report a bad argument only in a later call.
    """
    on_host = [guard for guard in graph.guards if _suits_host(guard, graph)]
    others = [guard for guard in graph.guards if guard not in on_host]
    return replace(graph, guards=others), on_host


def _suits_host(guard: Guard, graph: StaticGraph) -> bool:
    tests_a_result = guard.node is None and guard.assumption is None
    if tests_a_result or guard.condition.loops:
        return False
    if any(x in graph.state for x in leaves([guard.condition])):
        return False
    costly = (ops.Contraction, ops.Scan, ops.External)
    return not any(isinstance(node.op, costly) for node in toposort([guard.condition]))
