"""Finding the roles in a function's updates: momenta, and sums on their way into storage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Constant, Variable, operands, producer, toposort
from symfx.graph.rewrite import value_inputs
from symfx.graph.shared import SharedVariable
from symfx.precision.flow import Flow, behind_views, is_choice, is_view
from symfx.util.dtypes import FLOATS

SUMS = (ops.add, ops.sub)


class ParameterSum(NamedTuple):
    """A value on the way to a parameter's update, in which something is added to the parameter."""

    value: Variable
    is_reduced: bool
    """Whether a reduction, such as a norm, reads it."""
    is_outermost: bool


class Optimiser:
    """Finds the momenta of each parameter, by following sums through a function's updates."""

    def __init__(self, flow: Flow, updates: Mapping[SharedVariable, Variable]) -> None:
        self.flow = flow
        self.updates = updates
        self.linear: dict[Variable, set[Variable]] = defaultdict(set)
        """The shared tensors that are terms of each value. They may be scaled, clipped or chosen."""
        self.linear.update((x, {x}) for x in flow.state if x.ndim or x in updates)
        for node in flow.nodes:
            self.linear[node.outputs[0]] = self._linear_in(node)

    def _linear_in(self, node: Apply) -> set[Variable]:
        parts = [self.linear[x] for x in node.inputs]
        if node.op in SUMS or is_choice(node):
            return parts[-2] | parts[-1]
        if node.op == ops.mul:
            return parts[0] ^ parts[1]
        passes = is_view(node) or node.op in (ops.neg, ops.true_div, ops.sgn, ops.clip)
        return parts[0] if passes else set()

    def _is_driven(self, x: Variable) -> bool:
        """Whether `x` may depend on a gradient. A function that takes none gets them from others."""
        return x in self.flow.backward or not self.flow.requests

    def _sums(self, parameter: SharedVariable) -> Iterator[ParameterSum]:
        seen = set()
        stack = [ParameterSum(self.updates[parameter], is_reduced=False, is_outermost=True)]
        while stack:
            x, is_reduced, is_outermost = place = stack.pop()
            node = x.owner
            if node is None or place in seen or not self._is_driven(x):
                continue
            seen.add(place)
            if node.op in SUMS and parameter in self.linear[x]:
                yield place
                is_reduced = is_outermost = False
            if not isinstance(node.op, ops.Gradient):
                is_reduced |= isinstance(node.op, ops.Reduce)
                stack += [ParameterSum(y, is_reduced, is_outermost) for y in value_inputs(node)]

    def added_to(self, parameter: SharedVariable) -> set[Variable]:
        """The other state of its rank that the update adds to a parameter."""
        terms = (x for found in self._sums(parameter) for x in self.linear[found.value])
        return {x for x in terms if x is not parameter and x.ndim == parameter.ndim}

    def reduced_sums(self, parameter: SharedVariable) -> list[Variable]:
        """Each `W + d` that a constraint such as max-norm measures before it is stored.

        A gradient with weight decay, whose norm clipping measures, is not one of them.
        """
        return [
            x
            for x, is_reduced, is_outermost in self._sums(parameter)
            if is_reduced and (is_outermost or not self.decays(parameter, x))
        ]

    def is_momentum(self, x: SharedVariable) -> bool:
        """Whether a gradient is added to `x`, other than to accumulate it until it is cleared."""
        new = self.updates[x]
        adds = any(node.op in SUMS for node in self._way_from(x, new))
        is_bare_sum = producer(behind_views(new)) in SUMS and not self._factors(x, new)
        return adds and self._is_driven(new) and (is_bare_sum or self.decays(x, new))

    def decays(self, x: SharedVariable, value: Variable) -> bool:
        """Whether `x` is multiplied on its way to `value`, by something other than a flag."""
        return not all(map(_is_flag, self._factors(x, value)))

    def _factors(self, x: SharedVariable, value: Variable) -> list[Variable]:
        scalings = [n for n in self._way_from(x, value) if n.op in (ops.mul, ops.true_div)]
        return [y for node in scalings for y in node.inputs if x not in self.linear[y]]

    def _way_from(self, x: SharedVariable, value: Variable) -> list[Apply]:
        """The nodes through which `x` becomes a term of `value`."""

        def follow(node: Apply) -> list[Variable]:
            return [y for y in node.inputs if x in self.linear[y]]

        return toposort([value], follow=follow) if x in self.linear[value] else []


def _is_flag(x: Variable) -> bool:
    """Whether `x` is a boolean or an integer, perhaps as a float, or taken from 1."""
    while x.dtype in FLOATS:
        variables = [y for y in operands(x) if not isinstance(y, Constant)]
        if len(variables) != 1 or not (producer(x) == ops.sub or type(producer(x)) is ops.Cast):
            return False
        (x,) = variables
    return True


def new_values(update: Variable) -> list[Variable]:
    """The values that an update computes. A switch that keeps the old one, or clears it, adds none."""
    if update.owner is None or not is_choice(update.owner):
        return [update] if update.owner else []
    branches = [x for x in update.owner.inputs[1:] if behind_views(x).owner is not None]
    return [x for branch in dict.fromkeys(branches) for x in new_values(branch)]
