"""Specialising a graph to one set of shapes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from symfx import ops
from symfx.codegen import StaticGraph
from symfx.graph import Apply, Constant, TensorType, Variable
from symfx.graph.rewrite import Graph, Substitution, rebuild, remake
from symfx.graph.shared import SharedVariable, Width
from symfx.passes.fixed_point_analysis import FixedPointAnalysis, FixedPointType
from symfx.passes.options import Options
from symfx.passes.simplify import Simplifier
from symfx.util.dtypes import FLOATS, Array


def specialise(
    graph: Graph, shapes: Mapping[Variable, Sequence[int]], extents: Mapping[Variable, Constant]
) -> tuple[StaticGraph, list[SharedVariable]]:
    """Rebuild through `make_node`, with the leaves' shapes and the values that shapes depend on.

    An update that changes its variable's shape becomes a further output. Those variables are
    returned too.
    """
    stand_ins = {x: TensorType(x.dtype, shape)(x.name) for x, shape in shapes.items()}
    new: Substitution = {**stand_ins, **extents}
    graph = _choose_branches(graph, extents)
    graph = graph.mapped(rebuild(graph.roots, Simplifier(), new))

    outputs = list(graph.outputs)
    updates = {}
    resized = []
    for target, value in graph.updates.items():
        if not target.type.admits(value.static_shape):
            raise TypeError(f"{target} is {target.type}, so its update cannot be {value.type}")
        if value.static_shape == stand_ins[target].static_shape:
            updates[stand_ins[target]] = value
        else:
            outputs.append(value)
            resized.append(target)
    arguments = {new: old for old, new in stand_ins.items() if not isinstance(old, SharedVariable)}
    state = {new: old for old, new in stand_ins.items() if isinstance(old, SharedVariable)}
    return StaticGraph(arguments, state, outputs, updates).pruned(), resized


def _choose_branches(graph: Graph, extents: Mapping[Variable, Constant]) -> Graph:
    """Resolve each `ifelse`. This comes first, since the shapes of the other branch may be invalid."""
    if not extents:
        return graph

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if isinstance(node.op, ops.IfElse) and inputs[0] in extents:
            condition, yes, no = inputs
            return [yes if extents[condition].data else no]
        return remake(node, inputs)

    return graph.mapped(rebuild(graph.roots, visit, {n: n for n in extents}))


@dataclass(frozen=True)
class Specialised:
    """A graph for one set of shapes, with all that a plan needs to know about it."""

    graph: StaticGraph
    options: Options

    resized: Sequence[SharedVariable] = ()
    """The shared variables that take the last outputs, which have other shapes than they have."""

    masks: Collection[Variable] = ()
    """The arguments that an integer accumulator needs to hold only zeros and ones."""

    leaf_types: Mapping[Variable, FixedPointType] = field(default_factory=dict)
    """The types of those leaves that an earlier part of the computation has filled."""

    unlowered: StaticGraph | None = None
    """If the graph has narrow accumulators: how it was while each product was still one node."""

    @functools.cached_property
    def finite(self) -> list[Variable]:
        """The results that must not hold NaN or infinity."""
        graph, targets = self.graph, self.options.finite
        if targets is None:
            return []
        updates = [x for target, x in graph.updates.items() if graph.state[target] in targets]
        return [x for x in (*graph.outputs, *updates) if x.dtype in FLOATS]

    def types(self, arguments: Mapping[Variable, Array]) -> FixedPointAnalysis:
        """A new fixed-point analysis, for the current widths.

        `arguments` has values for the original graph's inputs. Where one holds only zeros and ones,
        the analysis may assume that it always does.
        """
        graph = self.graph

        @functools.cache
        def holds_mask(x: Variable) -> bool:
            if x.ndim == 0 or x not in graph.arguments or graph.arguments[x] not in arguments:
                return False
            return is_mask(arguments[graph.arguments[x]])

        widths = {x: source.bits for x, source in graph.state.items() if isinstance(source, Width)}
        return FixedPointAnalysis(widths, holds_mask, self.leaf_types)


def is_mask(array: Array) -> bool:
    """Whether an array holds only zeros and ones."""
    array = np.asarray(array)  # It may be on a GPU.
    return bool(((array == 0) | (array == 1)).all())
