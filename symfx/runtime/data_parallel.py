"""Running a rank's share of a graph: in rounds, after each of which the ranks exchange tensors.

Each round is an ordinary plan, so the targets know nothing of MPI. A plain network has one round.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from symfx import ops
from symfx.codegen import Kernel, KernelRecord, StaticGraph
from symfx.graph import Apply, Variable, toposort
from symfx.graph.rewrite import leaves, rebuild
from symfx.graph.shared import SharedVariable, Transient
from symfx.parallel.ranks import Message, travels_alone
from symfx.passes.log import PassLog
from symfx.passes.pipeline import divide_among_ranks
from symfx.passes.specialise import Specialised
from symfx.runtime.plan import Known, Plan, make_plan, source_of
from symfx.util.dtypes import Array


class Transfer(NamedTuple):
    """The variables that hold an `Exchange` node's input and its output. Only a gather needs two."""

    kind: str
    sent: SharedVariable
    received: SharedVariable

    def message(self) -> Message:
        sent = _on_host(self.sent)
        return Message(
            self.kind, sent, sent if self.received is self.sent else _on_host(self.received)
        )


class Round(NamedTuple):
    """A plan, and the exchanges that follow it."""

    plan: Plan
    transfers: list[Transfer]

    small_bytes: int
    """The size of those transfers that travel together."""

    def messages(self, known: Known) -> list[Message]:
        """Run the plan, and return what it has made to be sent."""
        self.plan(known)
        return [transfer.message() for transfer in self.transfers]


class DataParallelPlan(Plan):
    """Runs this rank's rounds, and then the `final` plan, which gives the outputs and the updates.

    What passes between them lies in shared variables of the plan's own, and so stays on the device.
    No rank starts the final plan unless all can.
    """

    def __init__(self, specialised: Specialised, known: Known, log: PassLog) -> None:
        super().__init__(specialised, log)
        assert specialised.options.ranks is not None
        self.ranks = specialised.options.ranks
        self._has_compared_state = False
        self._share = share = divide_among_ranks(specialised, log)
        self._types = specialised.types({})
        for node in toposort(share.roots):
            self._types.visit(node)
        self._held: dict[Variable, SharedVariable] = {}
        """Where later plans find what the rounds so far have received or kept."""

        groups = _exchanges_by_round(share)
        ends = [[node.inputs[0] for node in group] for group in groups]
        received = {node.outputs[0] for group in groups for node in group}
        kept = _kept([*ends, share.roots], received)
        self.rounds = [self._round(group, kept[i], known) for i, group in enumerate(groups)]
        self.final = self._plan(known, share.outputs, share.as_graph().updates, is_final=True)

    def _round(self, exchanges: list[Apply], kept: list[Variable], known: Known) -> Round:
        outgoing = {node: _holder(node.inputs[0]) for node in exchanges}
        keeping = {x: _holder(x) for x in kept}
        writes = {holder: node.inputs[0] for node, holder in outgoing.items()}
        writes |= {holder: x for x, holder in keeping.items()}
        plan = self._plan(known, [], writes, is_final=False)

        transfers = []
        for node, sent in outgoing.items():
            assert isinstance(node.op, ops.Exchange)
            (y,) = node.outputs
            self._held[y] = _holder(y) if node.op.kind == "gather" else sent
            transfers.append(Transfer(node.op.kind, sent, self._held[y]))
        self._held |= keeping
        arrays = [(transfer.kind, _on_host(transfer.sent)) for transfer in transfers]
        small_bytes = sum(array.nbytes for kind, array in arrays if not travels_alone(kind, array))
        return Round(plan, transfers, small_bytes)

    def _plan(
        self,
        known: Known,
        outputs: Sequence[Variable],
        writes: Mapping[SharedVariable, Variable],
        is_final: bool,
    ) -> Plan:
        """The plan that computes some values of the share, from its leaves and from what is held."""
        roots = [*outputs, *writes.values()]
        stand_ins = {source: x for x, source in self._share.state.items()}
        stand_ins |= {x: x.type(x.name) for x in writes if x not in stand_ins}
        read = {x: x.type(x.name) for x in leaves(roots, self._held) if x in self._held}
        state = {x: source for source, x in stand_ins.items()}
        state |= {new: self._held[x] for x, new in read.items()}
        updates = {stand_ins[target]: value for target, value in writes.items()}
        leaf_types = {new: type for x, new in read.items() if (type := self._types[x])}
        graph = StaticGraph(self._share.arguments, state, outputs, updates)
        graph = graph.mapped(rebuild(roots, replaced=read))

        widths_and_ranges = [
            x for type in leaf_types.values() for pair in type.moving for x in pair
        ]
        options = self.specialised.options
        if not is_final:
            options = options.for_inner_use()
        specialised = Specialised(graph.pruned(widths_and_ranges), options, leaf_types=leaf_types)
        return make_plan(specialised, known, is_last=True, log=PassLog())

    def run(self, arguments: list[Array]) -> list[Array]:
        known = dict(zip(self.graph.arguments.values(), map(np.asarray, arguments), strict=True))
        self.ranks.check_same(known, "each must be called with the whole batch, not with its part")
        if not self._has_compared_state:
            state = {x: _on_host(x) for x in self.graph.state.values()}
            self.ranks.check_same(state, "give every rank the same seeds, and the same files")
            self._has_compared_state = True
        self.check_masks(arguments)
        for round in self.rounds:
            messages = self.ranks.exchange(
                functools.partial(round.messages, known), round.small_bytes
            )
            for transfer, message in zip(round.transfers, messages, strict=True):
                if message.received is not transfer.received.buffer:
                    transfer.received.set_value(message.received)
        return self.final(known)

    @property
    def _plans(self) -> list[Plan]:
        return [*(round.plan for round in self.rounds), self.final]

    def source(self, first: int = 0) -> str:
        return source_of(self._plans, first)

    def listing(self) -> list[tuple[list[Kernel], str]]:
        return [launch for plan in self._plans for launch in plan.listing()]

    def records(self) -> list[KernelRecord]:
        return [record for plan in self._plans for record in plan.records()]


def _exchanges_by_round(graph: StaticGraph) -> list[list[Apply]]:
    """The `Exchange` nodes, in as few groups as their order allows."""
    rounds_before: dict[Variable, int] = defaultdict(int)
    groups: dict[int, list[Apply]] = defaultdict(list)
    for node in toposort(graph.roots):
        count = max((rounds_before[x] for x in node.inputs), default=0)
        if isinstance(node.op, ops.Exchange):
            groups[count].append(node)
            count += 1
        rounds_before.update(dict.fromkeys(node.outputs, count))
    return [groups[number] for number in range(len(groups))]


def _kept(ends: Sequence[list[Variable]], received: set[Variable]) -> list[list[Variable]]:
    """The products and loops that each plan leaves for later ones. The rest is computed again."""
    makers: dict[Variable, int] = {}
    kept: list[dict[Variable, None]] = [{} for _ in ends]
    for number, roots in enumerate(ends):
        at_hand = received.union(makers)
        for x in leaves(roots, at_hand):
            if x in makers:
                kept[makers[x]][x] = None
        for node in toposort(roots, at_hand):
            if isinstance(node.op, (ops.Contraction, ops.Scan)) and not node.outputs[0].loops:
                makers.update(dict.fromkeys(node.outputs, number))
    return [list(own) for own in kept]


def _holder(x: Variable) -> SharedVariable:
    return Transient(x.type, np.zeros(x.static_shape, x.dtype), x.name, borrow=False)


def _on_host(x: SharedVariable) -> Array:
    """The variable's own memory if that is the host's, and otherwise a copy."""
    return x.buffer if isinstance(x.buffer, np.ndarray) else x.get_value()
