"""The pass that computes float16 tensors in float32, and rounds the result of each op."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from symfx import ops
from symfx.formats import float_format
from symfx.graph import Apply, Constant, Variable
from symfx.graph.rewrite import Graph, leaves, rebuild, remake


def _is_half(x: Variable) -> bool:
    return x.dtype == "float16"


def _loaded(x: Variable) -> Variable:
    if not _is_half(x):
        return x
    return Constant(x.data.astype("float32")) if isinstance(x, Constant) else ops.Half()(x)


def _stored(x: Variable, like: Variable) -> Variable:
    return ops.Half()(x) if _is_half(like) else x


def _rounded(x: Variable) -> Variable:
    return ops.quantize(x, float_format("float16")).astype("float32")


def _visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    op = node.op
    if not isinstance(op, ops.Primitive):
        return list(map(_loaded, remake(node, list(map(_stored, inputs, node.inputs)))))
    if isinstance(op, ops.Half):
        return inputs
    if not any(map(_is_half, node.outputs)):
        return remake(node, inputs)
    if isinstance(op, (ops.Cast, ops.Reduce)):
        op = dataclasses.replace(op, dtype="float64" if inputs[0].dtype == "float64" else "float32")
    outputs = op.make_node(*inputs).outputs
    if op.is_view or isinstance(op, (ops.Carry, ops.Scan)):
        return outputs
    return [
        _rounded(y) if _is_half(old) else y for y, old in zip(outputs, node.outputs, strict=True)
    ]


def widen(graph: Graph) -> Graph:
    """Only leaves, results and the operands of users' ops stay float16."""
    variables = [*graph.roots, *(x for node in graph.toposort() for x in node.inputs)]
    if not any(map(_is_half, variables)):
        return graph
    new = rebuild(graph.roots, _visit, {x: _loaded(x) for x in leaves(graph.roots)})
    return graph.mapped({x: _stored(new[x], x) for x in graph.roots})
