"""The shapes that the variables of a graph had in one call, for the passes that come before shapes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from symfx import ops
from symfx.graph import Apply, Constant, TensorType, Variable, toposort
from symfx.graph.rewrite import Graph, remake
from symfx.graph.shared import SharedVariable
from symfx.passes.simplify import Simplifier
from symfx.util.dtypes import Array


def _may_be_a_shape(x: Variable) -> bool:
    return isinstance(x, Constant) or (x.ndim < 2 and "int" in x.dtype)


class CallShapes:
    """Infers types from the arguments of a call, as `specialise` does, but builds no whole graph.

    One stand-in serves all tensors of a type, so equal layers and later passes cost little.
    """

    def __init__(self, arguments: Mapping[Variable, Array]) -> None:
        self._arguments = arguments
        self._simplifier = Simplifier()
        self._shared: dict[object, Variable] = {}
        self._results: dict[object, Sequence[Variable]] = {}

    def types_in(self, graph: Graph) -> dict[Variable, TensorType]:
        """The type of each variable. An extent that depends on a computed value stays unknown."""
        stand_ins: dict[Variable, Variable] = {}

        def stand_in(x: Variable) -> Variable:
            if x not in stand_ins:
                stand_ins[x] = self._for_leaf(x)
            return stand_ins[x]

        def visit(roots: Sequence[Variable]) -> None:
            for node in toposort(roots, stand_ins):
                outputs = self._outputs(node, [stand_in(x) for x in node.inputs])
                stand_ins.update(zip(node.outputs, outputs, strict=True))

        for key, value in graph.givens:
            visit([value])
            stand_ins[key] = stand_in(value)
        visit(graph.roots)
        for x in (*graph.inputs, *graph.roots):
            stand_in(x)
        return {x: new.type for x, new in stand_ins.items()}

    def _for_leaf(self, x: Variable) -> Variable:
        if isinstance(x, Constant):
            return self._one_for_all(x)
        if isinstance(x, SharedVariable):
            return self._one_for_all(TensorType(x.dtype, x.buffer.shape)())
        if (array := self._arguments.get(x)) is None:
            return self._one_for_all(x)
        if not x.ndim and _may_be_a_shape(x):
            return self._one_for_all(Constant(array))
        return self._one_for_all(TensorType(x.dtype, array.shape)())

    def _one_for_all(self, x: Variable) -> Variable:
        if isinstance(x, Constant):
            return self._shared.setdefault(x.content, x)
        if x.owner and _may_be_a_shape(x):
            return x
        return self._shared.setdefault(x.type, x.type())

    def _outputs(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        is_known = all(None not in y.type.shape and y.ndim > 1 for y in node.outputs)
        if is_known or not isinstance(node.op, ops.Primitive):
            return [self._one_for_all(y.type()) for y in node.outputs]
        key = (node if type(node.op).__hash__ is None else node.op, *inputs)
        if key not in self._results:
            self._results[key] = [self._one_for_all(y) for y in self._inferred(node, inputs)]
        return self._results[key]

    def _inferred(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        try:
            outputs = remake(node, inputs)
            if any(None in x.type.shape for x in (*inputs, *outputs)):
                return outputs
            is_of_constants = all(isinstance(x, Constant) for x in inputs)
            if is_of_constants or _may_be_a_shape(outputs[0]):
                return self._simplifier(node, inputs)
            return outputs
        except (AssertionError, IndexError, TypeError, ValueError):
            # The op needs an extent that is not known, or lies in a branch that was not taken.
            return [y.type() for y in node.outputs]
