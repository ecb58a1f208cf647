"""Simplifying a graph whose shapes are known: each op's own rules, and constant folding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from symfx import ops
from symfx.codegen import StaticGraph
from symfx.graph import Apply, Constant, Variable, operands, producer
from symfx.graph.rewrite import Substitution, copy_node, rebuild, remake
from symfx.passes.cse import cse
from symfx.passes.interpreter import evaluate
from symfx.passes.traced_constants import traced_value

LARGEST_FOLDED = 64
"""A computation on constants of more elements than this is left to the kernels."""


def expand(graph: StaticGraph) -> StaticGraph:
    """Break the composite ops up, such as softmax and convolution, into those that have kernels."""
    graph = cse(graph.rewritten(Simplifier(expands=True)))
    # Of the guards that have now become equal, the first names the node at fault.
    distinct = {guard.condition: guard for guard in reversed(graph.guards)}
    return replace(graph, guards=list(distinct.values())[::-1])


class Simplifier:
    """A visitor that applies each op's `simplify`, and perhaps its `expand`, until nothing changes.

    It folds the scalars that are computed from constants, which is how shapes become known.
    """

    def __init__(self, expands: bool = False) -> None:
        self._expands = expands
        self._settled: Substitution = {}
        self._from_constants: dict[Variable, bool] = {}
        """The values that are computed from constants alone, and whether one of those varies."""
        self._large: set[Variable] = set()
        """Those of them that are too much work to fold, unless a shape needs them."""
        self._traced: set[Variable] = set()
        """Those of the latter that are computed from traced extents."""

    def __call__(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        op = node.op
        assert isinstance(op, ops.Primitive)
        for position in op.shape_inputs:
            if inputs[position] in self._large:
                inputs[position] = self._folded(inputs[position])
        lacks_shape = any(None in output.type.shape for output in node.outputs)
        outputs = copy_node(node, inputs) if lacks_shape else remake(node, inputs)
        made = outputs[0].owner
        assert made is not None

        simpler = op.simplify(made)
        if simpler is None and self._expands:
            simpler = op.expand(made)
        if simpler is not None:
            self._settled.update((x, x) for x in inputs)
            return [rebuild([simpler], self, self._settled).get(simpler, simpler)]

        # A product with a narrow accumulator has no value until a later pass gives it its loop.
        can_fold = not outputs[0].loops and not isinstance(op, ops.Accumulated)
        if can_fold and all(map(self._is_constant, inputs)):
            outputs = self._fold_scalars(inputs, outputs)
        self._settled.update((y, y) for y in outputs)
        return outputs

    def _is_constant(self, x: Variable) -> bool:
        return isinstance(x, Constant) or x in self._from_constants

    def _varies(self, x: Variable) -> bool:
        return x.varying if isinstance(x, Constant) else self._from_constants[x]

    def _fold_scalars(
        self, inputs: list[Variable], outputs: Sequence[Variable]
    ) -> Sequence[Variable]:
        self._from_constants.update(dict.fromkeys(outputs, any(map(self._varies, inputs))))
        if any(isinstance(x, ops.TracedExtent) or x in self._traced for x in inputs):
            self._large.update(outputs)
            self._traced.update(outputs)
            pairs = zip(outputs, map(traced_value, outputs), strict=True)
            return [y if n is None else ops.extent_constant(n) for y, n in pairs]
        if any(x in self._large or math.prod(x.static_shape) > LARGEST_FOLDED for x in inputs):
            self._large.update(outputs)
            return outputs
        return [y if y.ndim else self._folded(y) for y in outputs]

    def _folded(self, x: Variable) -> Variable:
        if producer(x) is None:
            return x
        if isinstance(producer(x), ops.Pack):  # Each extent of a shape stays a scalar of its own.
            return ops.as_shape([self._folded(item) for item in operands(x)])
        (value,) = evaluate([x], {})
        return Constant(value, x.name, varying=self._from_constants[x])
