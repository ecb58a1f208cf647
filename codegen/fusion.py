"""Grouping statements into kernels.

A statement joins a kernel over as many elements if it reads that kernel's values only at its own
position, and no cycle forms. So a product's kernel gains the bias, the rounding, the counters and
the update that follow it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

from symfx.graph import Apply, TensorType, Variable

from .inlining import primitive, size
from .lowering import Lowering, Storage
from .statements import Statement, StatementKind

MAX_COST = 200
MAX_BUFFERS = 40


@dataclass(eq=False)
class Group:
    number: int
    size: int
    statements: list[Statement] = field(default_factory=list)
    nodes: set[Apply] = field(default_factory=set)
    reads: dict[Variable, bool] = field(default_factory=dict)
    """The buffers read, and whether only at the position being visited."""
    ancestors: int = 0
    """The groups that must run first, as a set of bits."""
    no_epilogue: bool = False
    followers: dict[Group, None] = field(default_factory=dict)

    def precedes(self, other: Group) -> bool:
        return bool(other.ancestors >> self.number & 1)


def new_buffer(like: Variable) -> Variable:
    return TensorType(like.dtype, like.static_shape)(like.name)


class Fusion:
    def __init__(
        self, storage: Storage, state: Container[Variable], no_epilogue: Callable[[Apply], bool]
    ) -> None:
        self.storage, self.state, self.no_epilogue = storage, state, no_epilogue
        self.groups: list[Group] = []
        self.writer: dict[Variable, Group] = {}
        self.readers: dict[Variable, list[Group]] = {}
        self.fusable: set[Variable] = set()  # complete at each position as soon as it is visited
        self.hosts: dict[Apply, Group] = {}  # that compute a scalar node with several outputs

    def new_group(self, size: int) -> Group:
        self.groups.append(Group(len(self.groups), size))
        return self.groups[-1]

    def add(self, statement: Statement, alone: bool = False) -> Group | None:
        if not size(statement.domain):
            return None
        trial = Lowering(self.storage, [size(statement.domain)])
        trial.add(statement)
        reads = trial.reads()
        if statement.kind is StatementKind.SCATTER:
            reads = dict.fromkeys(
                [*reads, *[statement.buffer] * (statement.buffer not in self.state)], False
            )
        elif (
            statement.kind is StatementKind.SIDE_REDUCTION
        ):  # in a loop, it follows the kernel that clears its totals
            reads |= {x: False for x in statement.written if x in self.writer}
        before = {self.writer[x] for x in reads if x in self.writer}
        own = [x for x, aligned in reads.items() if aligned and not alone]
        producers = [self.writer[x] for x in own if x in self.fusable]
        siblings = [group for x in own for group in self.readers.get(x, [])[-2:] if group.reads[x]]
        siblings += [
            self.hosts[n] for n in trial.nodes if n in self.hosts and size(statement.domain) == 1
        ]
        candidates = (
            g for kin in (producers, siblings) for g in sorted(kin, key=lambda g: -g.number)
        )
        group = next((g for g in candidates if self._can_join(g, trial, reads, before)), None)
        if group is None:
            group = self.new_group(size(statement.domain))

        group.statements.append(statement)
        group.nodes.update(trial.nodes)
        if group.size == 1 and trial.kernel.main_reduction is None:
            self.hosts.update((node, group) for node in trial.nodes if len(node.outputs) > 1)
        for x, aligned in reads.items():
            if x not in group.reads:
                self.readers.setdefault(x, []).append(group)
            group.reads[x] = group.reads.get(x, True) and aligned
        self.order(before - {group}, group)
        if (
            statement.buffer not in self.state and statement.kind is not StatementKind.GUARD
        ):  # readers want old state
            self.writer.update(dict.fromkeys(statement.written, group))
        if statement.kind is StatementKind.COMPUTE:
            group.no_epilogue = self.no_epilogue(statement.node)
            self.fusable.add(statement.buffer)
        return group

    def add_whole(
        self, statement: Statement, reads: Iterable[Variable], written: Iterable[Variable]
    ) -> Group:
        """A loop, or a user's kernel: nothing joins it."""
        group = self.new_group(0)
        group.statements, group.reads, group.no_epilogue = (
            [statement],
            dict.fromkeys(reads, False),
            True,
        )
        for x in group.reads:
            self.readers.setdefault(x, []).append(group)
        self.order({self.writer[x] for x in group.reads if x in self.writer}, group)
        self.writer.update(dict.fromkeys(written, group))
        return group

    def _can_join(
        self, group: Group, trial: Lowering, reads: dict[Variable, bool], before: set[Group]
    ) -> bool:
        inside = [x for x in reads if self.writer.get(x) is group]
        return (
            not group.no_epilogue
            and all(reads[x] and x in self.fusable for x in inside)
            and not any(map(group.precedes, before))
            and sum(primitive(node).cost for node in {*group.nodes, *trial.nodes}) <= MAX_COST
            and len({*group.reads, *reads}) + len(group.statements) < MAX_BUFFERS
        )

    def order(self, before: set[Group], group: Group) -> None:
        gained = 0
        for other in before:
            other.followers[group] = None
            gained |= other.ancestors | 1 << other.number
        pending = [group]
        while pending:
            if gained & ~(later := pending.pop()).ancestors:
                later.ancestors |= gained
                pending += later.followers
