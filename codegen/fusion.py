"""Fusion: grouping statements into kernels.

A statement joins a kernel over as many elements if it reads that kernel's values only at its own
position, and no cycle forms. So a product's epilogue gains the bias, the rounding, the counters and
the update that follow it.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass, field

from symfx.graph import Apply, TensorType, Variable

from .inlining import cost_of, size
from .lowering import Lowering, Storage
from .policy import FusionPolicy
from .statements import Statement, StatementKind

MAX_COST = 200
"""The most that one kernel computes for each element, in the units of `Primitive.cost`."""
MAX_BUFFERS = 40
"""The most buffers that fusion lets one kernel read and write."""

Reads = dict[Variable, bool]
"""The buffers that are read, and whether each is *aligned*: read only at the position visited."""


@dataclass(eq=False)
class Group:
    """The statements that will become one kernel, which visits `size` elements."""

    number: int
    size: int
    statements: list[Statement] = field(default_factory=list)
    nodes: set[Apply] = field(default_factory=set)
    reads: Reads = field(default_factory=dict)
    ancestors: int = 0
    """The groups that must run first, as a set of bits."""
    followers: dict[Group, None] = field(default_factory=dict)
    """The groups that have been ordered directly after this one."""
    no_epilogue: bool = False
    """Whether no other statement may join."""

    def precedes(self, other: Group) -> bool:
        """Whether this group must run before another."""
        return bool((other.ancestors >> self.number) & 1)


def new_buffer(like: Variable) -> Variable:
    """Make a variable that stands for fresh memory, of another's dtype and shape."""
    return TensorType(like.dtype, like.static_shape)(like.name)


class Fusion:
    """The groups of one call or one loop's body, and the order among them.

    `state` holds the buffers that are updated in place. Every reader wants their old values, so a
    write to one is not ordered here: `UpdatePlacer` does that once all readers are known.
    """

    def __init__(self, storage: Storage, state: Container[Variable], policy: FusionPolicy) -> None:
        self.storage = storage
        self.state = state
        self.groups: list[Group] = []
        self.writer: dict[Variable, Group] = {}
        """The latest group to write each temporary."""
        self.readers: dict[Variable, list[Group]] = {}
        self._policy = policy
        self._fusable: set[Variable] = set()  # complete at each position as soon as it is visited
        self._scalar_groups: dict[Apply, Group] = {}  # for scalar nodes with several outputs
        self._scalar_trials: dict[Apply, Lowering] = {}  # so that each of those is lowered once

    def new_group(self, size: int) -> Group:
        """Append an empty group."""
        self.groups.append(Group(len(self.groups), size))
        return self.groups[-1]

    def add(self, statement: Statement, alone: bool = False) -> Group | None:
        """Put a statement in a group that suits it, or else a new one. An empty tensor needs none.

        With `alone`, it joins no group for the sake of what it reads.
        """
        count = size(statement.domain)
        if not count:
            return None
        trial = Lowering(self.storage, [count])  # Only its scalar code shows where it reads.
        node = statement.variable.owner
        if node in self._scalar_trials:
            trial.reuse(self._scalar_trials[node])
        trial.add(statement)
        if node is not None and len(node.outputs) > 1 and not statement.domain.ndim:
            self._scalar_trials[node] = trial
        reads = self._reads(statement, trial)
        before = self._writers_of(reads)

        for group in self._candidates(trial, {} if alone else reads, count):
            if self._can_join(group, trial, reads, before):
                break
        else:
            group = self.new_group(count)
        self._join(group, statement, trial, reads)
        self.order(before - {group}, group)
        return group

    def add_whole(
        self, statement: Statement, reads: Iterable[Variable], written: Iterable[Variable]
    ) -> Group:
        """Give a loop, or a user's kernel, a group that nothing joins."""
        group = self.new_group(0)
        group.statements.append(statement)
        group.no_epilogue = True
        self._note_reads(group, dict.fromkeys(reads, False))
        self.order(self._writers_of(group.reads), group)
        self.writer.update(dict.fromkeys(written, group))
        return group

    def order(self, before: set[Group], group: Group) -> None:
        """Make `group`, and so all that follows it, run after each of `before`."""
        gained = 0
        for other in before:
            other.followers[group] = None
            gained |= other.ancestors | (1 << other.number)
        pending = [group]
        while pending:
            later = pending.pop()
            if gained & ~later.ancestors:
                later.ancestors |= gained
                pending += later.followers

    def _reads(self, statement: Statement, trial: Lowering) -> Reads:
        """What a statement loads, and also the buffers that it changes but does not fill."""
        reads = trial.reads()
        if statement.kind is StatementKind.SCATTER:
            reads = dict.fromkeys(reads, False)
            if statement.buffer not in self.state:
                reads[statement.buffer] = False
        elif statement.kind is StatementKind.SIDE_REDUCTION:
            # In a loop, it follows the kernel that clears its totals.
            reads |= {x: False for x in statement.written if x in self.writer}
        return reads

    def _writers_of(self, reads: Reads) -> set[Group]:
        return {self.writer[x] for x in reads if x in self.writer}

    def _candidates(self, trial: Lowering, reads: Reads, count: int) -> list[Group]:
        """The groups to try: those that produce what is read, then those that read it too."""
        producers = []
        siblings = []
        for x, is_aligned in reads.items():
            if not is_aligned:
                continue
            if x in self._fusable:
                producers.append(self.writer[x])
            recent = self.readers.get(x, [])[-self._policy.recent_readers :]
            siblings += [group for group in recent if group.reads[x]]
        if self._policy.is_bound_by_memory and trial.kernel.side_reductions:
            # A count of a rounded view joins the kernel that rounds it, though neither is aligned.
            whole = [x for x in reads if size(x) == count]
            readers = [group for x in whole for group in self.readers.get(x, [])]
            siblings += [group for group in readers if _computes_any(group, trial.nodes, count)]
        if count == 1:
            shared = [node for node in trial.nodes if node in self._scalar_groups]
            siblings += [self._scalar_groups[node] for node in shared]
        return _latest_first(producers) + _latest_first(siblings)

    def _can_join(self, group: Group, trial: Lowering, reads: Reads, before: set[Group]) -> bool:
        """Whether joining is correct, forms no cycle, and leaves the kernel small enough."""
        inside = [x for x in reads if self.writer.get(x) is group]
        return (
            not group.no_epilogue
            and all(reads[x] and x in self._fusable for x in inside)
            and not any(map(group.precedes, before))
            and cost_of({*group.nodes, *trial.nodes}) <= MAX_COST
            and len({*group.reads, *reads}) + len(group.statements) < MAX_BUFFERS
        )

    def _join(self, group: Group, statement: Statement, trial: Lowering, reads: Reads) -> None:
        group.statements.append(statement)
        group.nodes.update(trial.nodes)
        if group.size == 1 and trial.kernel.main_reduction is None:
            for node in trial.nodes:
                if len(node.outputs) > 1:
                    self._scalar_groups[node] = group
        self._note_reads(group, reads)
        if statement.buffer not in self.state and statement.kind is not StatementKind.GUARD:
            self.writer.update(dict.fromkeys(statement.written, group))
        if statement.kind is StatementKind.COMPUTE:
            group.no_epilogue = self._policy.no_epilogue(statement.node)
            self._fusable.add(statement.buffer)

    def _note_reads(self, group: Group, reads: Reads) -> None:
        for x, is_aligned in reads.items():
            if x not in group.reads:
                self.readers.setdefault(x, []).append(group)
            group.reads[x] = group.reads.get(x, True) and is_aligned


def _computes_any(group: Group, nodes: Iterable[Apply], count: int) -> bool:
    """Whether a group fills a tensor of `count` elements, and needs one of some nodes for that."""
    fills = group.size == count and group.statements[0].kind is StatementKind.COMPUTE
    return fills and not group.nodes.isdisjoint(nodes)


def _latest_first(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: -group.number)
