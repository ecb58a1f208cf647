"""Computing float16 tensors in float32, with the result of each op rounded to float16."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from symfx import ops
from symfx.formats import float_format
from symfx.graph import Apply, Constant, Variable
from symfx.graph.rewrite import Graph, leaves, rebuild, remake


def widen_float16(graph: Graph) -> Graph:
    """Leave float16 only in the leaves, the results and the operands of users' ops."""
    variables = [*graph.roots, *(x for node in graph.toposort() for x in node.inputs)]
    if not any(map(_is_half, variables)):
        return graph
    new = rebuild(graph.roots, _visit, {x: _loaded(x) for x in leaves(graph.roots)})
    return graph.mapped({x: _stored(new[x], x) for x in graph.roots})


def _visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    op = node.op
    if not isinstance(op, ops.Primitive):
        narrow = [_stored(new, old) for new, old in zip(inputs, node.inputs, strict=True)]
        return [_loaded(y) for y in remake(node, narrow)]
    if isinstance(op, ops.Half):
        return inputs
    if not any(map(_is_half, node.outputs)):
        return remake(node, inputs)
    if isinstance(op, (ops.Cast, ops.Reduce)):  # A float64 must be rounded only once.
        op = dataclasses.replace(op, dtype="float64" if inputs[0].dtype == "float64" else "float32")
    outputs = op.make_node(*inputs).outputs
    if op.is_view or isinstance(op, (ops.Carry, ops.Scan)):  # Their values are rounded already.
        return outputs
    pairs = zip(outputs, node.outputs, strict=True)
    return [_rounded(new) if _is_half(old) else new for new, old in pairs]


def _is_half(x: Variable) -> bool:
    return x.dtype == "float16"


def _loaded(x: Variable) -> Variable:
    """Widen `x` to float32 if it is float16."""
    if not _is_half(x):
        return x
    return Constant(x.data.astype("float32")) if isinstance(x, Constant) else ops.Half()(x)


def _stored(x: Variable, original: Variable) -> Variable:
    """Narrow `x` again if the variable that it stands for is float16."""
    return ops.Half()(x) if _is_half(original) else x


def _rounded(x: Variable) -> Variable:
    return ops.quantize(x, float_format("float16")).astype("float32")
