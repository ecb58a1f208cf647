"""Walking and rebuilding graphs. Nothing here recurses on depth, or changes a node."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self, TypeVar

from symfx.graph.basic import Apply, Constant, Variable, describe, toposort
from symfx.graph.origin import Lineage, inheriting, locate
from symfx.graph.shared import SharedVariable

Substitution = dict[Variable, Variable]
"""For each old variable, the new one that stands for it."""

Visitor = Callable[[Apply, list[Variable]], Sequence[Variable]]
"""Given a node and its rebuilt inputs, returns what stands for its outputs."""


@dataclass(frozen=True)
class Graph:
    """What a function computes. `givens` are substitutions that have yet to be made."""

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    updates: Mapping[SharedVariable, Variable] = field(default_factory=dict)
    givens: Sequence[tuple[Variable, Variable]] = ()
    conditions: Sequence[Variable] = ()
    """The conditions of branches, which the passes carry along for the overflow counters."""

    @property
    def results(self) -> list[Variable]:
        """The outputs, and then the new values of the updates."""
        return [*self.outputs, *self.updates.values()]

    @property
    def roots(self) -> list[Variable]:
        """The variables from which all of the graph can be reached."""
        given = [variable for pair in self.givens for variable in pair]
        return [*self.results, *given, *self.conditions]

    def toposort(self) -> list[Apply]:
        """The nodes, each after those that it reads."""
        return toposort(self.roots)

    @property
    def apply_nodes(self) -> list[Apply]:
        """The nodes, under Theano's name."""
        return self.toposort()

    def mapped(self, new: Mapping[Variable, Variable]) -> Graph:
        """Replace the roots by what stands for them in `new`."""
        return Graph(
            self.inputs,
            [new.get(output, output) for output in self.outputs],
            {target: new.get(value, value) for target, value in self.updates.items()},
            [(new.get(key, key), new.get(value, value)) for key, value in self.givens],
            [new.get(condition, condition) for condition in self.conditions],
        )

    def rewritten(self, visit: Visitor) -> Graph:
        """Rebuild the graph through a visitor."""
        return self.mapped(rebuild(self.roots, visit))


class Rewritable(Protocol):
    """A graph, before or after its shapes are known."""

    def rewritten(self, visit: Visitor) -> Self: ...


AnyGraph = TypeVar("AnyGraph", bound=Rewritable)


def leaves(roots: Sequence[Variable], stop: Container[Variable] = ()) -> list[Variable]:
    """The inputs, constants and shared variables behind `roots`, and the stops that were met."""
    read = [variable for node in toposort(roots, stop) for variable in node.inputs]
    return [v for v in dict.fromkeys([*read, *roots]) if v.owner is None or v in stop]


def value_inputs(node: Apply) -> list[Variable]:
    """The inputs on whose values, rather than shapes, some output depends."""
    used = {i for k in range(len(node.outputs)) for i in node.op.sources(node, k)}
    return [node.inputs[i] for i in sorted(used)]


def shown_inputs(node: Apply) -> Sequence[Variable]:
    """The inputs that listings and the viewer show."""
    return node.op.shown_inputs(node)


def remake(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """The outputs of `node` on other inputs: the visitor that changes nothing else."""
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return node.outputs
    return copy_node(node, inputs)


def copy_node(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """The outputs of a new node like `node`, even if the inputs are the same. They keep their names."""
    copy = node.op.remake(node, inputs)
    copy.lineage = Lineage(node.lineage, "copy")
    for new, old in zip(copy.outputs, node.outputs, strict=True):
        new.name = old.name
    return copy.outputs


def rebuild(
    roots: Iterable[Variable],
    visit: Visitor = remake,
    replaced: Substitution | None = None,
    follow: Callable[[Apply], Sequence[Variable]] = lambda node: node.inputs,
) -> Substitution:
    """Visit the nodes behind `roots` in order, and map each variable to what stands for it.

    `replaced` holds substitutions made beforehand, and is extended in place.
    New nodes, and errors, point to the line that created the visited node.
    """
    new = {} if replaced is None else replaced
    for node in toposort(roots, new, follow):
        inputs = [new.get(variable, variable) for variable in node.inputs]
        try:
            with inheriting(node.origin, node.lineage):
                outputs = visit(node, inputs)
        except Exception as error:
            locate(error, describe(node.op, inputs), node.origin)
            raise
        for old, output in zip(node.outputs, outputs, strict=True):
            new.setdefault(old, output)
    return new


def merging(keep: Collection[Variable] = ()) -> Visitor:
    """A visitor that gives equal computations one node. Those of `keep` stay on their own."""
    constants: dict[object, Variable] = {}
    nodes: dict[object, Sequence[Variable]] = {}

    def canonical(x: Variable) -> Variable:
        if not isinstance(x, Constant) or x in keep:
            return x
        return constants.setdefault(x.content, x)

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        inputs = [canonical(x) for x in inputs]
        if any(output in keep for output in node.outputs) or type(node.op).__hash__ is None:
            return remake(node, inputs)
        key = (node.op, *inputs)
        if key not in nodes:
            nodes[key] = remake(node, inputs)
        return nodes[key]

    return visit
