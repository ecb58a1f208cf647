"""Ordering kernels. The graph is pure; only here does an update become a write in place."""

from __future__ import annotations

from dataclasses import dataclass

import networkx as nx

from symfx.graph import TensorType, Variable
from symfx.specialise import Concrete

from .fusion import Fusion, Group, effects_of, new_buffer
from .inlining import choose_stored
from .kernel import Kernel
from .lowering import Effect, Storage, lower
from .ordering import choose_orders


@dataclass
class Schedule:
    kernels: list[Kernel]
    """In an order in which they can run one by one."""
    waves: list[list[Kernel]]
    """The same kernels, in as few sets of independent ones as possible."""
    outputs: list[Variable]
    flag: Variable
    """An int32 that is 0, or the number of a guard that fired, counted from 1."""
    totals: list[Variable]
    """Buffers that tallies add to, and that must start each call at zero."""


def schedule(graph: Concrete, operand_cost: int) -> Schedule:
    storage = Storage(choose_stored(graph.roots, operand_cost))
    outputs, flag = [new_buffer(x) for x in graph.outputs], TensorType("int32")("failed")
    effects = list(effects_of(graph, storage.stored, outputs, flag))
    choose_orders(effects, storage)
    fusion = Fusion(storage, graph.updates)
    for effect in effects:
        fusion.add(effect)
    order: nx.DiGraph[Group] = nx.DiGraph()
    order.add_nodes_from(fusion.groups)
    order.add_edges_from(fusion.edges)
    _place_updates(graph, fusion, order)

    needed = {
        x for x, groups in fusion.readers.items() for g in groups if fusion.writer.get(x) is not g
    }
    kernels = {}
    for group in fusion.groups:
        kernel = kernels[group] = lower(group.effects, storage, needed)
        if graph.guards and any(store.buffer in graph.updates for store in kernel.stores):
            kernel.gate = flag

    def number(group: Group) -> int:
        return group.number

    def useful(groups: list[Group]) -> list[Kernel]:
        return [kernels[group] for group in groups if kernels[group].values]

    serial = useful(list(nx.lexicographical_topological_sort(order, key=number)))
    waves = [useful(sorted(wave, key=number)) for wave in nx.topological_generations(order)]
    totals = [x for effect in effects if effect.kind == "tally" for x in effect.written]
    return Schedule(serial, [wave for wave in waves if wave], outputs, flag, totals)


def _place_updates(graph: Concrete, fusion: Fusion, order: nx.DiGraph[Group]) -> None:
    """Put each update after the guards and the other readers of the old value.

    Where that is impossible, as in `a, b = b, a`, the new value goes through a temporary.
    """
    guards = [g for g in fusion.groups if any(effect.kind == "guard" for effect in g.effects)]
    for group in list(fusion.groups):
        updates = [effect for effect in group.effects if effect.buffer in graph.updates]
        later = nx.descendants(order, group) if updates else set()
        for effect in updates:
            target, writer = effect.buffer, group
            first = [*guards, *fusion.readers.get(target, [])]
            if group in guards or not group.reads.get(target, True) or later.intersection(first):
                effect.buffer = new_buffer(target)
                fusion.writer[effect.buffer] = group
                copy = fusion.add(Effect("copy", effect.buffer, target), alone=True)
                assert copy is not None
                writer, first = copy, [group, *first]
            order.add_edges_from((other, writer) for other in first if other is not writer)
