"""Finding the roles in a function's updates: momenta, and sums on their way into storage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from symfx import ops
from symfx.graph import Apply, Variable
from symfx.graph.rewrite import value_inputs
from symfx.graph.shared import SharedVariable
from symfx.precision.flow import Flow, is_float_state, is_view


class Optimiser:
    """Finds the momenta of each parameter, by following sums through a function's updates."""

    def __init__(self, flow: Flow, updates: Mapping[SharedVariable, Variable]) -> None:
        self.flow, self.updates = flow, updates
        self.linear: dict[Variable, set[Variable]] = defaultdict(set)
        """The updated variables that each value is linear in."""
        self.linear.update((x, {x}) for x in updates if is_float_state(x))
        for node in flow.nodes:
            self.linear[node.outputs[0]] = self._linear_in(node)

    def _linear_in(self, node: Apply) -> set[Variable]:
        parts = [self.linear[x] for x in node.inputs]
        if node.op in (ops.add, ops.sub):
            return parts[0] | parts[1]
        if node.op == ops.mul:
            return parts[0] ^ parts[1]
        return parts[0] if is_view(node) or node.op in (ops.neg, ops.true_div) else set()

    def _sums(self, parameter: SharedVariable) -> list[tuple[Apply, bool]]:
        """The nodes of its update that add something to a parameter, outermost first, and whether
        each is the sum that a reduction reads."""
        found, seen = [], set()
        stack = [(self.updates[parameter], False)]
        while stack:
            x, reduced = state = stack.pop()
            node = x.owner
            if node is None or state in seen or x not in self.flow.backward:
                continue
            seen.add(state)
            if node.op in (ops.add, ops.sub) and parameter in self.linear[x]:
                found.append((node, reduced))
                reduced = False
            if not isinstance(node.op, ops.Gradient):
                reduced |= isinstance(node.op, ops.Reduce)
                stack += [(y, reduced) for y in value_inputs(node)]
        return found

    def momenta(self, parameter: SharedVariable) -> list[SharedVariable]:
        """State that depends on a gradient, is linear in itself, and is added to the parameter."""
        added = set().union(*(self.linear[node.outputs[0]] for node, _ in self._sums(parameter)))
        return [
            x
            for x, new in self.updates.items()
            if x in added
            and x is not parameter
            and x in self.linear[new]
            and new in self.flow.backward
            and x.ndim == parameter.ndim
        ]

    def reduced_sums(self, parameter: SharedVariable) -> list[Variable]:
        """Each `W + d` that a constraint such as max-norm measures before it is stored."""
        return [node.outputs[0] for node, reduced in self._sums(parameter) if reduced]
