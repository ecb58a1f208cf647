"""Ordering kernels. The graph is pure; only here does an update become a write in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import networkx as nx

from symfx.graph import Apply, TensorType, Variable
from symfx.specialise import Concrete

from .fusion import Fusion, Group, effects_of, new_buffer
from .inlining import choose_stored, size
from .kernel import Kernel
from .lowering import Effect, Storage, lower
from .ordering import choose_orders


@dataclass
class Schedule:
    kernels: list[Kernel]
    """In an order in which they can run one by one."""
    order: nx.DiGraph[Kernel]
    """Which must precede which. It may hold empty kernels, which `kernels` leaves out."""
    outputs: list[Variable]
    flag: Variable
    """An int32 that is 0, or the number of a guard that fired, counted from 1."""
    totals: list[Variable]
    """Buffers that tallies add to, and that must start each call at zero."""


def schedule(
    graph: Concrete, operand_cost: int, seals: Callable[[Apply], bool] = lambda node: False
) -> Schedule:
    """`seals` picks the nodes whose kernels are to do nothing else."""
    storage = Storage(choose_stored(graph.roots, operand_cost))
    outputs, flag = [new_buffer(x) for x in graph.outputs], TensorType("int32")("failed")
    effects = list(effects_of(graph, storage.stored, outputs, flag))
    choose_orders(effects, storage)
    fusion = Fusion(storage, graph.updates, seals)
    for effect in effects:
        fusion.add(effect)
    Updates(graph, fusion).place()

    needed = {
        x for x, groups in fusion.readers.items() for g in groups if fusion.writer.get(x) is not g
    }
    kernels = [lower(group.effects, storage, needed) for group in fusion.groups]
    for group, kernel in zip(fusion.groups, kernels, strict=True):
        kernel.ordered, kernel.sealed = graph.ordered, group.sealed
        if graph.guards and any(store.buffer in graph.updates for store in kernel.stores):
            kernel.gate = flag
    order: nx.DiGraph[Kernel] = nx.DiGraph()
    order.add_nodes_from(kernels)
    for group, kernel in zip(fusion.groups, kernels, strict=True):
        order.add_edges_from((kernel, kernels[later.number]) for later in group.followers)
    numbers = {kernel: number for number, kernel in enumerate(kernels)}
    serial = [k for k in nx.lexicographical_topological_sort(order, numbers.get) if k.values]
    totals = [x for effect in effects if effect.kind == "tally" for x in effect.written]
    return Schedule(serial, order, outputs, flag, totals)


class Updates:
    """Puts each write to the state after the guards, and after the other readers of the old value."""

    def __init__(self, graph: Concrete, fusion: Fusion) -> None:
        self.targets, self.fusion = graph.updates, fusion
        guards = {g for g in fusion.groups if any(effect.kind == "guard" for effect in g.effects)}
        self.checked = fusion.new_group(0)  # does nothing, but spares an edge from each guard
        fusion.order(guards, self.checked)
        self.writers: dict[Variable, list[Group]] = defaultdict(list)
        for group in fusion.groups:
            for effect in group.effects:
                self.writers[effect.buffer].append(group)

    def place(self) -> None:
        for group in list(self.fusion.groups):
            for effect in group.effects:
                if effect.buffer in self.targets and not self._early(effect.buffer, group):
                    self._late(effect, group)

    def _before(self, target: Variable, writer: Group) -> set[Group] | None:
        """What must precede `writer` if it overwrites `target`; None if that cannot be."""
        first = {self.checked, *self.fusion.readers.get(target, [])} - {writer}
        possible = writer.reads.get(target, True) and not any(map(writer.precedes, first))
        return first if possible else None

    def _late(self, effect: Effect, group: Group) -> None:
        """Write in place; or if that makes a cycle, as `a, b = b, a` does, through a temporary."""
        target, fusion = effect.buffer, self.fusion
        if (first := self._before(target, group)) is not None:
            fusion.order(first, group)
            return
        effect.buffer = new_buffer(target)
        fusion.writer[effect.buffer] = group
        copy = fusion.add(Effect("copy", effect.buffer, target), alone=True)
        assert copy is not None
        fusion.order({group, self.checked, *fusion.readers.get(target, [])}, copy)

    def _early(self, target: Variable, last: Group) -> bool:
        """Let a temporary on the way to the new value live in the target's own memory."""
        fusion = self.fusion
        for x, aligned in last.reads.items():
            alike = aligned and (x.dtype, size(x)) == (target.dtype, size(target))
            if not alike or x in fusion.storage.homes or x in self.targets or not self.writers[x]:
                continue
            writer, others = self.writers[x][0], set(fusion.readers[x]) - {last}
            first = self._before(target, writer)
            made = any(e.buffer is x and e.kind in ("compute", "copy") for e in writer.effects)
            if first is None or not made or writer is last or any(map(last.precedes, others)):
                continue
            fusion.storage.homes[x] = target
            fusion.order(first, writer)
            fusion.order(others, last)
            return True
        return False
