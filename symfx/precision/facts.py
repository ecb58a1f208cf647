"""What the functions of one `Precision` have shown about its shared variables.

A *parameter* is what training moves. Other state, such as statistics, masks and tables, is a
*buffer*. Only a function that trains can tell which is which, so the others rely on its findings.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from symfx import ops
from symfx.graph import Variable
from symfx.graph.rewrite import Graph, leaves, value_inputs
from symfx.precision.flow import (
    is_declared_buffer,
    is_declared_parameter,
    is_float_state,
    state_behind,
)
from symfx.util.dtypes import FLOATS


@dataclass(frozen=True)
class Facts:
    """The findings of all functions so far. They only grow, so their order does not matter."""

    trained: frozenset[Variable] = frozenset()
    """The shared variables that gradients are taken for, or that are declared to be parameters."""

    seen: frozenset[Variable] = frozenset()
    """Those that a training step reads, whether or not it moves them, and the declared buffers."""

    added: frozenset[tuple[Variable, Variable]] = frozenset()
    """Pairs of some state and a variable to which one function adds it, without updating it."""

    def is_untrained(self, x: Variable) -> bool:
        """Whether training is known to leave `x` as it is."""
        return x in self.seen and x not in self.trained

    def plus(
        self,
        trained: Iterable[Variable] = (),
        seen: Iterable[Variable] = (),
        added: Iterable[tuple[Variable, Variable]] = (),
    ) -> Facts:
        """These facts, and some more."""
        return Facts(self.trained.union(trained), self.seen.union(seen), self.added.union(added))

    def with_training_of(self, graph: Graph) -> Facts:
        """These facts, and what a graph shows. One that only returns gradients names no buffer."""
        moved = _moved_by_gradients(graph)
        wrt = [x for request in ops.requests_in(graph.toposort()) for x in request.wrt]
        trained = [x for x in wrt if is_float_state(x)]
        # BinaryConnect moves a weight by the gradient for a function of it.
        trained += [y for x in wrt if x.owner for y in state_behind(x) if y in moved]
        state = [x for x in leaves([*graph.roots, *graph.updates]) if is_float_state(x)]
        seen = filter(is_float_state, leaves(graph.roots)) if trained and moved else ()
        declared = filter(is_declared_parameter, state), filter(is_declared_buffer, state)
        return self.plus(trained, seen).plus(*declared)


def _moved_by_gradients(graph: Graph) -> set[Variable]:
    """The updated variables whose new values are computed from gradients.

    A test of a gradient, such as one that skips a step or changes a loss scale, does not count.
    """
    found: set[Variable] = set()
    for node in graph.toposort():
        if isinstance(node.op, ops.Gradient) or not found.isdisjoint(value_inputs(node)):
            found.update(y for y in node.outputs if y.dtype in FLOATS)
    return {x for x, new in graph.updates.items() if new in found}
