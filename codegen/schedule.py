"""Ordering kernels. The graph is pure; only here does an update become a write in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass

import networkx as nx

from symfx import ops
from symfx.graph import Apply, TensorType, Variable, producer
from symfx.util.settings import config

from .fusion import Fusion, Group, new_buffer
from .inlining import choose_stored, size
from .kernel import Kernel
from .lowering import Storage, lower
from .ordering import choose_orders
from .statements import Statement, StatementKind, StatementList, scatter_in_place
from .static_graph import StaticGraph
from .verify import verify_kernel


@dataclass(eq=False)
class Region:
    """Kernels and inner blocks, to be run `count` times: a call, or the body of a loop."""

    items: list[Kernel | Region]
    """In an order in which they can run one by one."""
    order: nx.DiGraph[Kernel | Region]
    """Which must precede which. It may hold empty kernels, which `items` leaves out."""
    count: int

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for item in self.items for kernel in kernels_of(item)]


def kernels_of(item: Kernel | Region) -> list[Kernel]:
    return item.kernels if isinstance(item, Region) else [item]


class Schedule:
    """`no_epilogue` picks the nodes whose kernels are to do nothing else."""

    def __init__(
        self,
        graph: StaticGraph,
        operand_cost: int,
        no_epilogue: Callable[[Apply], bool] = lambda _: False,
    ) -> None:
        self.outputs = [new_buffer(x) for x in graph.outputs]
        self.flag = TensorType("int32")("failed")
        """An int32 that is 0, or the number of a guard that fired, counted from 1."""
        graph, in_place = scatter_in_place(graph)
        self._graph, self._no_epilogue = graph, no_epilogue
        self._storage = Storage(choose_stored(graph.roots, operand_cost, graph.fused))
        self._statements = statements = StatementList(
            graph, self._storage.stored, in_place, self.outputs, self.flag
        )
        self.totals = [
            x
            for e in statements.within[None]
            if e.kind is StatementKind.SIDE_REDUCTION
            for x in e.written
        ]
        """Buffers that tallies add to, and that must start each call at zero."""
        self._checks = {e.kind for e in statements.all} & {
            StatementKind.GUARD,
            StatementKind.CALL,
        }  # statements that may fail
        inner = (e for step, own in statements.within.items() if step is not None for e in own)
        self._checks |= {
            StatementKind.LOOP for statement in inner if statement.kind in self._checks
        }
        choose_orders(statements.all, self._storage)
        self._bodies: dict[Group, tuple[Fusion, int]] = {}
        self.region = self._lower(self._fuse(None, graph.updates), 1, 1)
        self.kernels = self.region.kernels
        if config.verify_kernels:
            for kernel in self.kernels:
                verify_kernel(kernel)

    def _fuse(self, step: Variable | None, state: Container[Variable]) -> Fusion:
        """The statements of a call, or of one step of a loop, whose state is its carries."""
        fusion = Fusion(self._storage, state, self._no_epilogue)
        for statement in self._statements.within[step]:
            if statement.kind is StatementKind.LOOP:
                loop = ops.Loop.of(statement.node)
                own = [loop.step, *loop.carries]
                body = self._fuse(loop.step, own)
                stacks = statement.node.outputs[len(loop.carries) :]
                group = fusion.add_whole(statement, [*body.readers, *own], [*own, *stacks])
                self._bodies[group] = body, int(ops.step_count(loop.step) or 0)
            elif statement.kind is StatementKind.CALL:
                fusion.add_whole(statement, statement.node.inputs, statement.node.outputs)
            else:
                fusion.add(statement, alone=not self._graph.fused)
        UpdatePlacer(fusion, self._checks if step is None else set()).place()
        return fusion

    def _lower(self, fusion: Fusion, count: int, repeats: int) -> Region:
        graph, items = self._graph, list[Kernel | Region]()
        needed = {x for x, own in fusion.readers.items() if set(own) != {fusion.writer.get(x)}}
        for group in fusion.groups:
            if group in self._bodies:
                body, steps = self._bodies[group]
                items.append(self._lower(body, steps, repeats * steps))
                continue
            items.append(kernel := lower(group.statements, self._storage, needed))
            kernel.ordered, kernel.no_epilogue, kernel.repeats = (
                graph.ordered,
                group.no_epilogue,
                repeats,
            )
            if self._checks and any(store.buffer in graph.updates for store in kernel.stores):
                kernel.gate = self.flag
        order: nx.DiGraph[Kernel | Region] = nx.DiGraph()
        order.add_nodes_from(items)
        for group, item in zip(fusion.groups, items, strict=True):
            order.add_edges_from((item, items[later.number]) for later in group.followers)
        numbers = {item: number for number, item in enumerate(items)}
        serial = nx.lexicographical_topological_sort(order, numbers.get)
        return Region(
            [x for x in serial if isinstance(x, Region) or x.values or x.call], order, count
        )


class UpdatePlacer:
    """Puts each write to the state after the guards, and after the other readers of the old value."""

    def __init__(self, fusion: Fusion, checks: set[StatementKind]) -> None:
        """`checks` are the kinds of statement in which a guard may fire."""
        self.targets, self.fusion = fusion.state, fusion
        guards = {
            g for g in fusion.groups if any(statement.kind in checks for statement in g.statements)
        }
        self.checked = fusion.new_group(0)  # does nothing, but spares an edge from each guard
        fusion.order(guards, self.checked)
        self.writers: dict[Variable, list[Group]] = defaultdict(list)
        for group in fusion.groups:
            for statement in group.statements:
                self.writers[statement.buffer].append(group)

    def place(self) -> None:
        for group in list(self.fusion.groups):
            for statement in group.statements:
                if statement.buffer in self.targets and not self._early(statement.buffer, group):
                    self._late(statement, group)

    def _before(self, target: Variable, writer: Group) -> set[Group] | None:
        """What must precede `writer` if it overwrites `target`; None if that cannot be."""
        first = {self.checked, *self.fusion.readers.get(target, [])} - {writer}
        possible = writer.reads.get(target, True) and not any(map(writer.precedes, first))
        return first if possible else None

    def _late(self, statement: Statement, group: Group) -> None:
        """Write in place; or if that makes a cycle, as `a, b = b, a` does, through a temporary."""
        target, fusion = statement.buffer, self.fusion
        if (first := self._before(target, group)) is not None:
            fusion.order(first, group)
            return
        statement.buffer = new_buffer(target)
        fusion.writer[statement.buffer] = group
        copy = fusion.add(Statement(StatementKind.COPY, statement.buffer, target), alone=True)
        assert copy is not None
        fusion.order({group, self.checked, *fusion.readers.get(target, [])}, copy)

    def _early(self, target: Variable, last: Group) -> bool:
        """Let a temporary on the way to the new value live in the target's own memory."""
        fusion = self.fusion
        for x, aligned in last.reads.items():
            alike = aligned and (x.dtype, size(x)) == (target.dtype, size(target))
            if not alike or x in fusion.storage.homes or x in self.targets or not self.writers[x]:
                continue
            if isinstance(producer(x), (ops.Step, ops.Carry)):
                continue
            writer, others = self.writers[x][0], set(fusion.readers[x]) - {last}
            first = self._before(target, writer)
            made = any(
                e.buffer is x and e.kind in (StatementKind.COMPUTE, StatementKind.COPY)
                for e in writer.statements
            )
            if first is None or not made or writer is last or any(map(last.precedes, others)):
                continue
            fusion.storage.homes[x] = target
            fusion.order(first, writer)
            fusion.order(others, last)
            return True
        return False
