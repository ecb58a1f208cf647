"""Finding the products of a forward graph, and which of their operands are weights.

A *weight* is an operand that is made from state alone, however it is computed. A product that only
helps to compute one, as in `W + A @ B`, is an *inner* product, and is no layer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Variable, toposort
from symfx.graph.rewrite import value_inputs
from symfx.graph.shared import SharedVariable
from symfx.precision.facts import Facts
from symfx.precision.flow import (
    Flow,
    Provenance,
    Use,
    behind_views,
    factor_of,
    is_declared_buffer,
    is_lookup,
    state_behind,
)
from symfx.util.dtypes import FLOATS, Array


class Weight(NamedTuple):
    """An operand that is a weight, or one of several that are joined to make it."""

    source: Provenance
    """Where it is rounded. A parameter that is only viewed, masked or scaled is rounded before that."""

    variables: tuple[SharedVariable, ...]
    """What it is made from. It is named after the first."""

    @property
    def is_computed(self) -> bool:
        """Whether the value that is rounded is not the parameter itself."""
        return self.source.variable is not self.variables[0]


class WeightAnalysis:
    """Finds the weights of each product and each lookup.

    `may_be_data` says whether a shared variable is data rather than a weight, where it could be either.
    """

    def __init__(self, flow: Flow, facts: Facts, may_be_data: Callable[[Variable], bool]) -> None:
        self.flow = flow
        self.facts = facts
        self.may_be_data = may_be_data
        self.data: set[SharedVariable] = set()
        """The data sets, and the tables that training does not move."""
        self.inner: dict[Apply, Variable] = {}
        """The inner products, each with the weight that it helps to make."""
        self.weights: dict[Apply, dict[int, list[Weight]]] = {}
        """The other products and the lookups of weights, in order, with their weights by position."""
        self.varying: set[Variable] = set()
        """The values that depend on data, or on a layer's result."""

        self._stateful = flow.downstream(x for x in flow.leaves if not isinstance(x, Constant))
        known = -1
        while known != len(self.data):  # A data set shows more operands to be weights.
            known = len(self.data)
            self._find_inner_products()
            self._find_weights()

    def _data_sources(self) -> list[Variable]:
        """The tensor arguments, the states of loops and the data sets. A scalar is a setting."""
        leaves = self.flow.leaves
        arguments = [x for x in leaves if x.ndim and not isinstance(x, (Constant, SharedVariable))]
        declared = [node.outputs[0] for node in self.flow.nodes if isinstance(node.op, ops.AsData)]
        return [*arguments, *self.flow.carries, *self.data, *declared]

    def _is_product(self, node: Apply) -> bool:
        y = node.outputs[0]
        is_forward = y not in self.flow.backward and y.dtype in FLOATS
        return is_forward and (isinstance(node.op, ops.Contraction) or is_lookup(node))

    def _find_inner_products(self) -> None:
        from_data = self.flow.downstream(self._data_sources())
        self.inner = {}
        for node in filter(self._is_product, self.flow.nodes):
            fixed = [x for x in value_inputs(node) if x not in from_data]
            for weight in fixed if node.outputs[0] in from_data else ():
                for member in toposort([weight], follow=_within_a_layer):
                    if self._is_product(member) and self._may_be_inner(member):
                        self.inner.setdefault(member, weight)

    def _may_be_inner(self, node: Apply) -> bool:
        """Whether nothing that a node reads may be data, as random draws and stored indices may."""
        return all(x in self.flow.parametric or x not in self._stateful for x in value_inputs(node))

    def _find_weights(self) -> None:
        self.varying = set(self._data_sources())
        self.weights = {}
        for node in self.flow.nodes:
            if self._is_product(node) and node not in self.inner:
                weights = self._weights_of(node)
                if weights or not is_lookup(node):
                    self.weights[node] = weights
                self.varying.update(node.outputs)
            elif not self.varying.isdisjoint(value_inputs(node)):
                self.varying.update(node.outputs)

    def _weights_of(self, node: Apply) -> dict[int, list[Weight]]:
        positions = [0] if is_lookup(node) else [0, 1]
        found = {i: own for i in positions if (own := self._candidates((node, i)))}
        if len(found) < len(positions):
            return found

        # Every operand is made from state, so one may be data.
        behind = {i: [x for weight in own for x in weight.variables] for i, own in found.items()}
        data = [i for i in found if all(map(self.may_be_data, behind[i]))]
        masked = [i for i in found if node.inputs[i] in self.varying]
        if len(data) == 1 and masked in ([], data):
            self.data.update(behind[data[0]])
            del found[data[0]]
        elif len(found) == 2 and len(masked) == 1:  # Its mask is the data, and it is a gain.
            del found[masked[0]]
        elif len(found) == 2 and found[0][0].is_computed:  # Data usually comes first.
            self.data.update(behind[0] if self.facts.trained.isdisjoint(behind[0]) else ())
            del found[0]
        return found

    def _candidates(self, edge: Use) -> list[Weight]:
        """The weights that an operand is, unless the other operand shows it to be data."""
        parts = self.flow.parameters(edge)
        if parts and all(self._is_plain(step) for part in parts for step in part.scalings):
            variables = [state_behind(part.variable) for part in parts]
            if any(x in self.data or is_declared_buffer(x) for (x,) in variables):
                return []
            return [Weight(part, tuple(own)) for part, own in zip(parts, variables, strict=True)]

        source = self.flow.source(edge)
        if source.variable in self.varying or source.variable not in self.flow.parametric:
            return []
        for step in source.scalings:
            node, position = step
            if node.outputs[0] not in self.varying:
                source = source.after(step)
            elif node.inputs[position].ndim < node.outputs[0].ndim:
                return []  # It is a gain on the data.
        made_of = [x for x in state_behind(source.variable) if not is_declared_buffer(x)]
        return [Weight(source, tuple(sorted(made_of, key=self._rank)))] if made_of else []

    def _is_plain(self, scaling: Use) -> bool:
        """Whether a factor is a mask, or a number that cannot be a parameter."""
        factor = behind_views(factor_of(scaling))
        if isinstance(factor, Constant):
            return factor.data.size == 1 or _is_mask(factor.data)
        return factor.ndim > 0 or all(map(self.facts.is_untrained, state_behind(factor)))

    @staticmethod
    def _rank(x: SharedVariable) -> tuple[int, bool]:
        """Order a weight's variables: the largest first, and a mask after its equals.

        This does not ask which are trained, so that a program which only predicts finds the same.
        """
        value = x.get_value()
        return -value.size, _is_mask(value)


def _is_mask(values: Array) -> bool:
    return bool(values.any() and np.isin(values, (0, 1)).all())


def _within_a_layer(node: Apply) -> list[Variable]:
    """A node's inputs, unless it is a nonlinearity: what lies behind that is a network of its own."""
    is_nonlinearity = node.op in (ops.rectify, ops.tanh, ops.sigmoid)
    return [] if is_nonlinearity or isinstance(node.op, ops.Softmax) else value_inputs(node)
