"""Telling a bias from the buffers that are also added to a product: statistics, masks and tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from symfx import ops
from symfx.graph import Apply, Variable
from symfx.graph.shared import SharedVariable
from symfx.precision.facts import Facts
from symfx.precision.flow import Flow, behind_views, is_float_state, is_view, state_behind

MASKING = -100
"""A value below this makes a softmax's result zero, and no bias is so large."""


class BufferAnalysis:
    """Says which state is a buffer: as training has shown, or else by the way in which it is used."""

    def __init__(self, flow: Flow, facts: Facts, varying: set[Variable]) -> None:
        self.flow = flow
        self.facts = facts
        self.varying = varying
        self.statistics = {x for node in flow.nodes for x in self._statistics_in(node)}
        self.statistics -= facts.trained

    def is_buffer(self, x: SharedVariable) -> bool:
        """Whether training leaves a variable as it is, as far as can be told."""
        return x in self.statistics or self.facts.is_untrained(x)

    def is_bias(self, x: SharedVariable, weights: Sequence[SharedVariable]) -> bool:
        """Whether `x` is a bias, given that it is added to the products with these weights."""
        facts = self.facts
        if x in facts.trained:
            return True
        if x in self.statistics or not weights:
            return False
        if facts.is_untrained(x) and facts.trained.issuperset(weights):
            return False
        # The layer is frozen, or nothing has trained yet.
        return not (x.get_value() < MASKING).any()

    def _statistics_in(self, node: Apply) -> Iterator[Variable]:
        """Yield the mean and the deviation, if a node begins `(h - mean) * gain / deviation`."""
        if node.op != ops.sub or node.inputs[0] not in self.varying:
            return
        if not is_float_state(mean := behind_views(node.inputs[1])):
            return
        for reader in self._readers(node.outputs[0]):
            if reader.op not in (ops.mul, ops.true_div):
                continue
            for factor in reader.inputs:
                if factor not in self.varying and factor in self.flow.parametric:
                    yield mean
                    yield from state_behind(factor) if reader.op == ops.true_div else ()

    def _readers(self, x: Variable) -> Iterator[Apply]:
        """Yield the nodes that read `x` or a view of it."""
        for node in self.flow.readers[x]:
            yield from self._readers(node.outputs[0]) if is_view(node) else [node]
