"""A graph whose shapes are all known: what planning makes, and what the targets compile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Variable, describe, toposort
from symfx.graph.origin import locate
from symfx.graph.rewrite import Graph, Substitution, Visitor, rebuild
from symfx.graph.shared import SharedVariable


class Guard(NamedTuple):
    """A boolean tensor that must be false everywhere, or the call commits nothing.

    It then fails; or if the guard protects an `assumption`, it runs again without that.
    """

    condition: Variable
    node: Apply | None
    """The node that would be at fault, or None if the guard looks for a value that is not finite."""
    assumption: str | None = None

    def error(self, suffix: str = "") -> Exception:
        """Make the exception that tells the user of the failure, with `suffix` in its message."""
        if self.node is None:
            return FloatingPointError(f"a result is NaN or infinite{suffix}")
        assert isinstance(self.node.op, ops.Primitive)
        error = self.node.op.fault(suffix)
        locate(error, describe(self.node.op, self.node.inputs), self.node.origin)
        return error


@dataclass(frozen=True)
class StaticGraph:
    """A graph in which every shape is known."""

    arguments: Mapping[Variable, Variable]
    """For each leaf that a call provides, the variable whose value it stands for."""
    state: Mapping[Variable, SharedVariable]
    """For each leaf that lasts between calls, the shared variable that holds its value."""
    outputs: Sequence[Variable]
    updates: Mapping[Variable, Variable]
    """The new values of leaves of `state`."""
    guards: Sequence[Guard] = ()
    ordered: bool = False
    """Whether every target must add up float terms in the same order."""
    fused: bool = True
    """Whether several ops may share a kernel."""
    outputs_on_device: bool = False
    """Whether a GPU keeps the outputs, instead of copying them to the host."""

    @property
    def roots(self) -> list[Variable]:
        """Everything that a call computes: the guards' conditions, the outputs, then the updates."""
        return [*(guard.condition for guard in self.guards), *self.outputs, *self.updates.values()]

    def rewritten(self, visit: Visitor) -> StaticGraph:
        """Rebuild the graph, with what `visit` returns for each node."""
        return self.mapped(rebuild(self.roots, visit))

    def substituted(self, better: Mapping[Variable, Variable]) -> StaticGraph:
        """Replace each key by its value, in which earlier keys are replaced too."""
        new: Substitution = {}
        for old, value in better.items():
            new[old] = rebuild([value], replaced=new)[value]
        return self.mapped(rebuild(self.roots, replaced=new))

    def mapped(self, new: Mapping[Variable, Variable]) -> StaticGraph:
        """Replace the roots that are keys of `new`, and rebuild nothing."""
        guards = [
            guard._replace(condition=new.get(guard.condition, guard.condition))
            for guard in self.guards
        ]
        return replace(
            self,
            outputs=[new.get(x, x) for x in self.outputs],
            updates={target: new.get(x, x) for target, x in self.updates.items()},
            guards=guards,
        )

    def pruned(self, keep: Sequence[Variable] = ()) -> StaticGraph:
        """Drop the updates that change nothing, and the leaves of which only the shape mattered."""
        updates = {target: x for target, x in self.updates.items() if x is not target}
        roots = replace(self, updates=updates).roots
        used = {*roots, *updates, *keep}
        used.update(x for node in toposort(roots) for x in node.inputs)
        return replace(
            self,
            updates=updates,
            arguments={x: source for x, source in self.arguments.items() if x in used},
            state={x: source for x, source in self.state.items() if x in used},
        )

    def as_graph(self) -> Graph:
        """Make a plain graph without the guards, whose updates are of the shared variables."""
        updates = {self.state[target]: value for target, value in self.updates.items()}
        return Graph(list(self.arguments), self.outputs, updates)
