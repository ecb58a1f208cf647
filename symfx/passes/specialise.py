"""The passes that run for each new set of shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from symfx import ops
from symfx.codegen import Concrete, Guard
from symfx.graph import (
    Apply,
    Constant,
    TensorType,
    Variable,
    operands,
    producer,
    toposort,
)
from symfx.graph.origin import inheriting
from symfx.graph.rewrite import Graph, Substitution, Visitor, copy_node, merging, rebuild, remake
from symfx.graph.shared import SharedVariable
from symfx.passes.interpreter import evaluate
from symfx.passes.licm import arrange

FOLDED = 64  # elements; a larger computation on constants is left to the kernels


def specialise(
    graph: Graph, shapes: Mapping[Variable, Sequence[int]], values: Mapping[Variable, Constant]
) -> tuple[Concrete, list[SharedVariable]]:
    """Rebuild through `make_node` with the leaves' shapes, and the values that shapes depend on.

    An update that changes its variable's shape becomes a further output. Those variables are
    returned too.
    """
    stand_ins = {x: TensorType(x.dtype, shape)(x.name) for x, shape in shapes.items()}
    new: Substitution = {**stand_ins, **values}
    graph = _choose_branches(graph, values)
    graph = graph.mapped(rebuild(graph.roots, _settling(expand=False), new))
    if ops.scans(graph.roots):
        graph = graph.rewritten(merging())  # now, or two loops could come to share a step later
        graph = graph.mapped(arrange(graph.roots))
        graph = graph.rewritten(_settling(expand=False))
    outputs, updates, resized = list(graph.outputs), {}, []
    for target, value in graph.updates.items():
        if not target.type.admits(value.extents):
            raise TypeError(f"{target} is {target.type}, so its update cannot be {value.type}")
        if value.extents != stand_ins[target].extents:
            outputs.append(value)
            resized.append(target)
        elif value is not stand_ins[target]:
            updates[stand_ins[target]] = value
    arguments = {new: old for old, new in stand_ins.items() if not isinstance(old, SharedVariable)}
    state = {new: old for old, new in stand_ins.items() if isinstance(old, SharedVariable)}
    return Concrete(arguments, state, outputs, updates).pruned(), resized


def _choose_branches(graph: Graph, values: Mapping[Variable, Constant]) -> Graph:
    """Before any shape is checked, since the other branch need not be valid."""

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if isinstance(node.op, ops.IfElse) and inputs[0] in values:
            return [inputs[1 if values[inputs[0]].data else 2]]
        return remake(node, inputs)

    return graph.mapped(rebuild(graph.roots, visit, {n: n for n in values})) if values else graph


def expand(graph: Concrete, finite: Sequence[Variable] = ()) -> Concrete:
    """Break composite ops up, and guard each index and each tensor of `finite`."""
    finite = [ops.Half()(x) if x.dtype == "float16" else x for x in finite]
    guards = [Guard(ops.isnan(x) | ops.isinf(x), None) for x in finite]
    for node in toposort(graph.roots):
        assert isinstance(node.op, ops.Primitive)
        with inheriting(node.origin):
            guards += [Guard(fault, node) for fault in node.op.faults(node)]
    graph = replace(graph, guards=guards).rewritten(_settling(expand=True)).rewritten(merging())
    distinct = {guard.condition: guard for guard in reversed(graph.guards)}
    return replace(graph, guards=list(distinct.values())[::-1])


def _settling(expand: bool) -> Visitor:
    """A visitor that simplifies, folds constants and perhaps expands, until nothing changes."""
    settled: Substitution = {}
    constant: dict[Variable, bool] = {}  # computed from constants alone: whether one is varying
    large: set[Variable] = set()

    def fold(x: Variable) -> Variable:
        if producer(x) is None:
            return x
        if isinstance(producer(x), ops.Pack):
            return ops.as_shape([fold(item) for item in operands(x)])
        return Constant(evaluate([x], {})[0], x.name, varying=constant[x])

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        op = node.op
        assert isinstance(op, ops.Primitive)
        for i in op.shape_inputs:
            if inputs[i] in large:
                inputs[i] = fold(inputs[i])
        stale = any(None in output.type.shape for output in node.outputs)
        outputs = (copy_node if stale else remake)(node, inputs)
        made = outputs[0].owner
        assert made is not None
        for rule in (op.simplify, op.expand) if expand else (op.simplify,):
            if (result := rule(made)) is not None:
                settled.update((x, x) for x in inputs)
                return [rebuild([result], visit, settled).get(result, result)]
        if all(isinstance(x, Constant) or x in constant for x in inputs) and not outputs[0].loops:
            varying = any(x.varying if isinstance(x, Constant) else constant[x] for x in inputs)
            constant.update(dict.fromkeys(outputs, varying))
            if any(x in large or math.prod(x.extents) > FOLDED for x in inputs):
                large.update(outputs)
            else:
                outputs = [x if x.ndim else fold(x) for x in outputs]
        settled.update((x, x) for x in outputs)
        return outputs

    return visit
