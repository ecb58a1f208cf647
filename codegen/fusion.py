"""Grouping effects into kernels.

An effect joins a kernel over as many elements if it reads that kernel's values only at its own
position, and no cycle forms. So a product's kernel gains the bias, the rounding, the counters and
the update that follow it.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

from symfx.graph import Apply, TensorType, Variable
from symfx.rewrite import toposort, value_inputs
from symfx.specialise import Concrete

from .inlining import primitive, size
from .lowering import Effect, Lowering, Storage

MAX_COST = 200
MAX_BUFFERS = 40


@dataclass(eq=False)
class Group:
    number: int
    size: int
    effects: list[Effect] = field(default_factory=list)
    nodes: set[Apply] = field(default_factory=set)
    reads: dict[Variable, bool] = field(default_factory=dict)
    """The buffers read, and whether only at the position being visited."""
    ancestors: int = 0
    """The groups that must run first, as a set of bits."""
    sealed: bool = False
    followers: dict[Group, None] = field(default_factory=dict)

    def precedes(self, other: Group) -> bool:
        return bool(other.ancestors >> self.number & 1)


def effects_of(
    graph: Concrete, stored: Container[Variable], outputs: list[Variable], flag: Variable
) -> Iterator[Effect]:
    """Everything that a call has to do, each effect after those that it reads."""
    ends = [
        Effect("guard", guard.condition, flag, code) for code, guard in enumerate(graph.guards, 1)
    ]
    ends += [Effect("copy", *pair) for pair in zip(graph.outputs, outputs, strict=True)]
    ends += [Effect("copy", value, target) for target, value in graph.updates.items()]
    done: set[Variable] = set()
    for end in ends:
        for node in toposort([end.variable], done, value_inputs):
            done.update(node.outputs)
            y = node.outputs[0]
            if primitive(node).tallies:
                yield Effect("tally", y, y)
            elif primitive(node).scatters(node):
                yield Effect("copy", node.inputs[0], y)
                yield Effect("scatter", y, y)
            else:
                yield from (Effect("compute", y, y) for y in node.outputs if y in stored)
        yield end


def new_buffer(like: Variable) -> Variable:
    return TensorType(like.dtype, like.extents)(like.name)


class Fusion:
    def __init__(
        self, storage: Storage, state: Container[Variable], seals: Callable[[Apply], bool]
    ) -> None:
        self.storage, self.state, self.seals = storage, state, seals
        self.groups: list[Group] = []
        self.writer: dict[Variable, Group] = {}
        self.readers: dict[Variable, list[Group]] = {}
        self.fusable: set[Variable] = set()  # complete at each position as soon as it is visited
        self.hosts: dict[Apply, Group] = {}  # that compute a scalar node with several outputs

    def new_group(self, size: int) -> Group:
        self.groups.append(Group(len(self.groups), size))
        return self.groups[-1]

    def add(self, effect: Effect, alone: bool = False) -> Group | None:
        if not size(effect.domain):
            return None
        trial = Lowering(self.storage, [size(effect.domain)])
        trial.add(effect)
        reads = trial.reads()
        if effect.kind == "scatter":
            reads = dict.fromkeys([*reads, effect.buffer], False)
        before = {self.writer[x] for x in reads if x in self.writer}
        own = [x for x, aligned in reads.items() if aligned and not alone]
        producers = [self.writer[x] for x in own if x in self.fusable]
        siblings = [group for x in own for group in self.readers.get(x, [])[-2:] if group.reads[x]]
        siblings += [
            self.hosts[n] for n in trial.nodes if n in self.hosts and size(effect.domain) == 1
        ]
        candidates = (
            g for kin in (producers, siblings) for g in sorted(kin, key=lambda g: -g.number)
        )
        group = next((g for g in candidates if self._can_join(g, trial, reads, before)), None)
        if group is None:
            group = self.new_group(size(effect.domain))

        group.effects.append(effect)
        group.nodes.update(trial.nodes)
        if group.size == 1 and trial.kernel.anchor is None:
            self.hosts.update((node, group) for node in trial.nodes if len(node.outputs) > 1)
        for x, aligned in reads.items():
            if x not in group.reads:
                self.readers.setdefault(x, []).append(group)
            group.reads[x] = group.reads.get(x, True) and aligned
        self.order(before - {group}, group)
        if effect.buffer not in self.state and effect.kind != "guard":  # readers want old state
            self.writer.update(dict.fromkeys(effect.written, group))
        if effect.kind == "compute":
            group.sealed = self.seals(effect.node)
            self.fusable.add(effect.buffer)
        return group

    def _can_join(
        self, group: Group, trial: Lowering, reads: dict[Variable, bool], before: set[Group]
    ) -> bool:
        inside = [x for x in reads if self.writer.get(x) is group]
        return (
            not group.sealed
            and all(reads[x] and x in self.fusable for x in inside)
            and not any(map(group.precedes, before))
            and sum(primitive(node).cost for node in {*group.nodes, *trial.nodes}) <= MAX_COST
            and len({*group.reads, *reads}) + len(group.effects) < MAX_BUFFERS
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
