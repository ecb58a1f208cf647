"""Scheduling: from a static graph to kernels in order.

The graph is pure. Only here does an update become a write in place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx

from symfx import ops
from symfx.graph import TensorType, Variable, producer, toposort
from symfx.util.settings import config
from symfx.util.traced import recording

from .fusion import Fusion, Group, new_buffer
from .inlining import choose_stored, size, viewed
from .kernel import Kernel
from .lowering import Storage, copied_by, lower
from .ordering import choose_orders
from .policy import FusionPolicy
from .statements import Statement, StatementKind, StatementList, scatter_in_place
from .static_graph import StaticGraph
from .verify import verify_kernel


@dataclass(eq=False)
class Region:
    """Kernels and inner regions, to be run `count` times: a call, or the body of a loop."""

    items: list[Kernel | Region]
    """The kernels and regions, in an order in which they can run one by one."""
    order: nx.DiGraph[Kernel | Region]
    """Which must precede which. It may hold empty kernels, which `items` leaves out."""
    count: int

    @property
    def kernels(self) -> list[Kernel]:
        """Every kernel, once, those of inner regions included."""
        return [kernel for item in self.items for kernel in kernels_of(item)]


def kernels_of(item: Kernel | Region) -> list[Kernel]:
    """The kernels that an item of a region consists of."""
    return item.kernels if isinstance(item, Region) else [item]


class _LoopBody(NamedTuple):
    fusion: Fusion
    steps: int


class Schedule:
    """Fuses a static graph into kernels, and orders them so that updates can be in place."""

    def __init__(self, graph: StaticGraph, policy: FusionPolicy) -> None:
        self.outputs = [new_buffer(x) for x in graph.outputs]
        """The buffers that receive the graph's outputs."""
        self.flag = TensorType("int32")("failed")
        """An int32 that is 0, or the number of a guard that fired, counted from 1."""
        graph, in_place = scatter_in_place(graph)
        self._graph = graph
        self._policy = policy
        self._bodies: dict[Group, _LoopBody] = {}

        # 1. Inline: choose the tensors that get memory.
        stored = choose_stored(graph.roots, policy, graph.fused)
        self._storage = Storage(stored)
        # 2. List the statements that fill that memory.
        self._statements = StatementList(graph, stored, in_place, self.outputs, self.flag)
        self._may_fail = _kinds_that_may_fail(self._statements)
        # 3. Choose the order of each temporary's axes.
        for node in filter(policy.no_epilogue, toposort(graph.roots)):  # The library needs C order.
            self._storage.orders |= {x: tuple(range(x.ndim)) for x in map(viewed, node.inputs)}
        choose_orders(self._statements.all, self._storage)
        # 4. Fuse the statements into groups. An output that is stored anyway needs no copy.
        self._results = self._take_copies_out()
        fusion = self._fuse(None, graph.updates)
        self._storage.homes |= self._results
        # 5. Order each update after the guards, and after the readers of the old value.
        self._order_updates(fusion)
        # 6. Lower each group to a kernel.
        self.region = self._lower(fusion, count=1, repeats=1)
        self.kernels = self.region.kernels

        if config.verify_kernels:
            with recording(None):
                for kernel in self.kernels:
                    verify_kernel(kernel)

    @property
    def totals(self) -> list[Variable]:
        """The buffers that side reductions add to, and that must start each call at zero."""
        totals = []
        for statement in self._statements.within[None]:
            if statement.kind is StatementKind.SIDE_REDUCTION:
                totals += statement.written
        return totals

    def _take_copies_out(self) -> dict[Variable, Variable]:
        """Find the temporaries that outputs only copy, each with the output in which it can live."""
        homes: dict[Variable, Variable] = {}
        outputs = {x for x in self.outputs if x.ndim and size(x)}
        kept = []
        for statement in self._statements.within[None]:
            source = copied_by(statement, self._storage) if statement.buffer in outputs else None
            if source is None or source in homes:
                kept.append(statement)
            else:
                homes[source] = statement.buffer
        self._statements.within[None] = kept
        return homes

    def _fuse(self, step: Variable | None, state: Container[Variable]) -> Fusion:
        """Group the statements of a call, or of the body of the loop that has this step."""
        fusion = Fusion(self._storage, state, self._policy)
        for statement in self._statements.within[step]:
            if statement.kind is StatementKind.LOOP:
                self._fuse_loop(statement, fusion)
            elif statement.kind is StatementKind.CALL:
                fusion.add_whole(statement, statement.node.inputs, statement.node.outputs)
            else:
                fusion.add(statement, alone=not self._graph.fused)
        return fusion

    def _fuse_loop(self, statement: Statement, outer: Fusion) -> None:
        """Fuse a loop's body like a call whose state is the step and the carries."""
        loop = ops.Loop.of(statement.node)
        state = [loop.step, *loop.carries]
        body = self._fuse(loop.step, state)
        stacks = statement.node.outputs[len(loop.carries) :]
        group = outer.add_whole(statement, reads=[*body.readers, *state], written=[*state, *stacks])
        self._bodies[group] = _LoopBody(body, ops.step_count(loop.step) or 0)

    def _order_updates(self, call: Fusion) -> None:
        for body in self._bodies.values():  # No carry outlives a failed call, so none need wait.
            UpdatePlacer(body.fusion, wait_for=()).place()
        UpdatePlacer(call, wait_for=self._may_fail).place()

    def _lower(self, fusion: Fusion, count: int, repeats: int) -> Region:
        """Lower groups that run `count` times in a row, and `repeats` times in the whole call."""
        needed = {
            x for x, readers in fusion.readers.items() if set(readers) != {fusion.writer.get(x)}
        }
        needed.update(self._results)
        items: list[Kernel | Region] = []
        for group in fusion.groups:
            if group in self._bodies:
                body = self._bodies[group]
                items.append(self._lower(body.fusion, body.steps, repeats * body.steps))
            else:
                items.append(self._lower_group(group, needed, repeats))

        order: nx.DiGraph[Kernel | Region] = nx.DiGraph()
        order.add_nodes_from(items)
        for group, item in zip(fusion.groups, items, strict=True):
            order.add_edges_from((item, items[later.number]) for later in group.followers)
        numbers = {item: number for number, item in enumerate(items)}
        serial = nx.lexicographical_topological_sort(order, numbers.get)
        to_run = [item for item in serial if isinstance(item, Region) or not item.is_empty]
        return Region(to_run, order, count)

    def _lower_group(self, group: Group, needed: Container[Variable], repeats: int) -> Kernel:
        kernel = lower(group.statements, self._storage, needed)
        kernel.ordered = self._graph.ordered
        kernel.no_epilogue = group.no_epilogue
        kernel.repeats = repeats
        writes_state = any(store.buffer in self._graph.updates for store in kernel.stores)
        if writes_state and self._may_fail:
            kernel.gate = self.flag
        return kernel


def _kinds_that_may_fail(statements: StatementList) -> set[StatementKind]:
    """The kinds of statement by which this graph may raise the flag. Loops count if a body may."""
    kinds: set[StatementKind] = set()
    for step, own in statements.within.items():
        for statement in own:
            if statement.kind in (StatementKind.GUARD, StatementKind.CALL):
                kinds.add(statement.kind)
                if step is not None:
                    kinds.add(StatementKind.LOOP)
    return kinds


class UpdatePlacer:
    """Puts each write to the state after the guards, and after the other readers of the old value.

    `wait_for` holds the kinds of statement in which a guard may fire.
    """

    def __init__(self, fusion: Fusion, wait_for: Container[StatementKind]) -> None:
        self._fusion = fusion
        self._writers: dict[Variable, list[Group]] = defaultdict(list)
        guards = set()
        for group in fusion.groups:
            for statement in group.statements:
                self._writers[statement.buffer].append(group)
                if statement.kind in wait_for:
                    guards.add(group)
        # This group does nothing, but it spares an edge from each guard to each update.
        self._checked = fusion.new_group(0)
        fusion.order(guards, self._checked)

    def place(self) -> None:
        """Order every update, with a copy through a temporary where it cannot be in place."""
        for group in list(self._fusion.groups):
            for statement in group.statements:
                is_update = statement.buffer in self._fusion.state
                if is_update and not self._overwrite_early(statement.buffer, group):
                    self._overwrite_late(statement, group)

    def _predecessors(self, target: Variable, writer: Group) -> set[Group] | None:
        """What must precede `writer` if it overwrites `target`; or None if that cannot be."""
        first = {self._checked, *self._fusion.readers.get(target, [])} - {writer}
        reads_other_positions = not writer.reads.get(target, True)
        if reads_other_positions or any(map(writer.precedes, first)):
            return None
        return first

    def _overwrite_late(self, statement: Statement, group: Group) -> None:
        """Write in place; or if that makes a cycle, as `a, b = b, a` does, through a temporary."""
        fusion = self._fusion
        target = statement.buffer
        first = self._predecessors(target, group)
        if first is not None:
            fusion.order(first, group)
            return
        temporary = statement.buffer = new_buffer(target)
        fusion.writer[temporary] = group
        copy = fusion.add(Statement(StatementKind.COPY, temporary, target), alone=True)
        assert copy is not None
        fusion.order({group, self._checked, *fusion.readers.get(target, [])}, copy)

    def _overwrite_early(self, target: Variable, last: Group) -> bool:
        """Try to let a temporary on the way to the new value live in the target's own memory.

        `last` is the group that turns the temporary into the new value.
        """
        fusion = self._fusion
        for x, is_aligned in last.reads.items():
            if not is_aligned or not self._could_live_in(x, target):
                continue
            writer = self._writers[x][0]
            other_readers = set(fusion.readers[x]) - {last}
            if writer is last or not _fills(writer, x) or any(map(last.precedes, other_readers)):
                continue
            first = self._predecessors(target, writer)
            if first is not None:
                fusion.storage.homes[x] = target
                fusion.order(first, writer)
                fusion.order(other_readers, last)
                return True
        return False

    def _could_live_in(self, x: Variable, target: Variable) -> bool:
        """Whether `x` is a temporary of these groups, has no home yet, and fits the target."""
        return (
            x.dtype == target.dtype
            and size(x) == size(target)
            and bool(self._writers[x])
            and x not in self._fusion.storage.homes
            and x not in self._fusion.state
            and not isinstance(producer(x), (ops.Step, ops.Carry))
        )


def _fills(group: Group, buffer: Variable) -> bool:
    """Whether a group stores every element of a buffer, each where it is visiting."""
    kinds = (StatementKind.COMPUTE, StatementKind.COPY)
    return any(each.buffer is buffer and each.kind in kinds for each in group.statements)
