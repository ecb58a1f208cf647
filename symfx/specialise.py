"""The passes that run for each new set of shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from symfx import ops
from symfx.graph import (
    Apply,
    Constant,
    TensorType,
    Variable,
    describe,
    operands,
    producer,
    toposort,
)
from symfx.interpret import evaluate
from symfx.loops.motion import arrange
from symfx.origin import inheriting, locate
from symfx.rewrite import Graph, Substitution, Visitor, copy_node, merging, rebuild, remake
from symfx.state import SharedVariable

FOLDED = 64  # elements; a larger computation on constants is left to the kernels


class Guard(NamedTuple):
    """A boolean tensor that must be false everywhere, or the call commits nothing.

    It then fails; or if the guard protects an `assumption`, it runs again without that.
    """

    condition: Variable
    node: Apply | None  # the node that indexes; None for a value that is not finite
    assumption: str | None = None

    def error(self, suffix: str = "") -> Exception:
        if self.node is None:
            return FloatingPointError(f"a result is NaN or infinite{suffix}")
        assert isinstance(self.node.op, ops.Primitive)
        error = self.node.op.fault(suffix)
        locate(error, describe(self.node.op, self.node.inputs), self.node.origin)
        return error


@dataclass(frozen=True)
class Concrete:
    """A graph in which every shape is known. Its leaves stand for the keys' values."""

    arguments: Mapping[Variable, Variable]
    state: Mapping[Variable, SharedVariable]
    outputs: Sequence[Variable]
    updates: Mapping[Variable, Variable]
    guards: Sequence[Guard] = ()
    ordered: bool = False  # whether every target must add up float terms in the same order

    @property
    def roots(self) -> list[Variable]:
        return [*(guard.condition for guard in self.guards), *self.outputs, *self.updates.values()]

    def rewritten(self, visit: Visitor) -> Concrete:
        return self.mapped(rebuild(self.roots, visit))

    def substituted(self, better: Mapping[Variable, Variable]) -> Concrete:
        """With each key replaced by its value, in which earlier keys are replaced too."""
        new: Substitution = {}
        for old, value in better.items():
            new[old] = rebuild([value], replaced=new)[value]
        return self.mapped(rebuild(self.roots, replaced=new))

    def mapped(self, new: Mapping[Variable, Variable]) -> Concrete:
        return replace(
            self,
            outputs=[new.get(x, x) for x in self.outputs],
            updates={target: new.get(x, x) for target, x in self.updates.items()},
            guards=[g._replace(condition=new.get(g.condition, g.condition)) for g in self.guards],
        )

    def pruned(self) -> Concrete:
        """Without the leaves that only their shapes were needed of."""
        used = {*self.roots, *self.updates}
        used.update(x for node in toposort(self.roots) for x in node.inputs)
        return replace(
            self,
            arguments={x: source for x, source in self.arguments.items() if x in used},
            state={x: source for x, source in self.state.items() if x in used},
        )

    def as_graph(self) -> Graph:
        updates = {self.state[target]: value for target, value in self.updates.items()}
        return Graph(list(self.arguments), self.outputs, updates)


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
