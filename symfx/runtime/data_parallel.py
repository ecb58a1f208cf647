"""Running a rank's share of a graph: in stages, between which the ranks exchange tensors."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from symfx import ops
from symfx.codegen import Concrete
from symfx.graph import Apply, Variable, toposort
from symfx.graph.rewrite import leaves, rebuild
from symfx.graph.shared import SharedVariable, Transient
from symfx.parallel.ranks import Message, Ranks, travels_alone
from symfx.passes.partition import partition
from symfx.runtime.plan import Plan, make_plan
from symfx.util.dtypes import Array


class Stage(NamedTuple):
    plan: Plan
    exchanges: list[tuple[str, SharedVariable, SharedVariable]]  # as in a `Message`
    room: int


def _rounds(graph: Concrete) -> list[list[Apply]]:
    """The exchanges, in as few groups as their order allows."""
    level: dict[Variable, int] = defaultdict(int)
    rounds: dict[int, list[Apply]] = defaultdict(list)
    for node in toposort(graph.roots):
        before = max((level[x] for x in node.inputs), default=0)
        exchanges = isinstance(node.op, ops.Exchange)
        level.update(dict.fromkeys(node.outputs, before + exchanges))
        if exchanges:
            rounds[before].append(node)
    return [rounds[number] for number in range(len(rounds))]


def _kept(ends: Sequence[list[Variable]], received: set[Variable]) -> list[list[Variable]]:
    """The products and loops that each stage leaves for later ones. The rest is computed again."""
    makers: dict[Variable, int] = {}
    kept: list[dict[Variable, None]] = [{} for _ in ends]
    for number, roots in enumerate(ends):
        stop = received.union(makers)
        for x in (x for x in leaves(roots, stop) if x in makers):
            kept[makers[x]][x] = None
        for node in toposort(roots, stop):
            if isinstance(node.op, (ops.Contraction, ops.Scan)) and not node.outputs[0].loops:
                makers.update(dict.fromkeys(node.outputs, number))
    return list(map(list, kept))


def _holder(x: Variable) -> SharedVariable:
    return Transient(x.type, np.zeros(x.extents, x.dtype), x.name, borrow=False)


def _array(x: SharedVariable) -> Array:
    """Its own memory, if that is the host's."""
    return x.buffer if isinstance(x.buffer, np.ndarray) else x.get_value()


class DividedPlan(Plan):
    """What passes between stages lies in shared variables of the plan's own, and so on the device.

    Only the last stage updates anything else, and no rank starts it unless all can.
    """

    @staticmethod
    def of(ranks: Ranks, plan: Plan, known: Mapping[Variable, Array], last: bool) -> Plan:
        divides = any(isinstance(node.op, ops.Divide) for node in toposort(plan.graph.roots))
        return DividedPlan(ranks, plan, known) if divides else make_plan(plan, known, last)

    def __init__(self, ranks: Ranks, plan: Plan, known: Mapping[Variable, Array]) -> None:
        vars(self).update(vars(plan))
        self.ranks, self.compared = ranks, False
        graph = partition(plan.graph, self.grids({}), ranks, self.options.exact)
        self.stages["partition"] = graph
        self._grids = self.grids({})
        for node in toposort(graph.roots):
            self._grids.visit(node)
        rounds = _rounds(graph)
        sent = [[node.inputs[0] for node in nodes] for nodes in rounds]
        kept = _kept([*sent, graph.roots], {n.outputs[0] for nodes in rounds for n in nodes})

        self._held: dict[Variable, SharedVariable] = {}
        self.early: list[Stage] = []
        for nodes, values in zip(rounds, kept, strict=False):
            writes = {_holder(x): x for x in (*(node.inputs[0] for node in nodes), *values)}
            stage, holders, exchanges = self._stage(known, [], writes, False), iter(writes), []
            for node, holder in zip(nodes, holders, strict=False):
                assert isinstance(node.op, ops.Exchange)
                (y,), kind = node.outputs, node.op.kind
                self._held[y] = _holder(y) if kind == "gather" else holder
                exchanges.append((kind, holder, self._held[y]))
            self._held.update(zip(values, holders, strict=True))
            arrays = ((kind, _array(holder)) for kind, holder, _ in exchanges)
            room = sum(a.nbytes for kind, a in arrays if not travels_alone(kind, a))
            self.early.append(Stage(stage, exchanges, room))
        self.final = self._stage(known, graph.outputs, graph.as_graph().updates, True)

    def _stage(
        self,
        known: Mapping[Variable, Array],
        outputs: Sequence[Variable],
        writes: Mapping[SharedVariable, Variable],
        last: bool,
    ) -> Plan:
        share, roots = self.stages["partition"], [*outputs, *writes.values()]
        stand_ins = {source: x for x, source in share.state.items()}
        stand_ins |= {x: x.type(x.name) for x in writes if x not in stand_ins}
        read = {x: x.type(x.name) for x in leaves(roots, self._held) if x in self._held}
        state = {x: source for source, x in stand_ins.items()}
        state |= {new: self._held[x] for x, new in read.items()}
        updates = {stand_ins[target]: value for target, value in writes.items()}
        grids = {new: grid for x, new in read.items() if (grid := self._grids[x])}
        graph = Concrete(share.arguments, state, outputs, updates).mapped(
            rebuild(roots, replaced=read)
        )
        scales = [x for grid in grids.values() for pair in grid.moving for x in pair]
        options = self.options if last else self.options._replace(finite=None)
        return make_plan(Plan(graph.pruned(scales), [], options, known, grids), known, True)

    def run(self, arguments: list[Array]) -> list[Array]:
        known = dict(zip(self.graph.arguments.values(), arguments, strict=True))
        self.ranks.check_same(known, "each must be called with the whole batch, not with its part")
        if not self.compared:
            state = {x: _array(x) for x in self.graph.state.values()}
            self.ranks.check_same(state, "give every rank the same seeds, and the same files")
            self.compared = True
        self.check_masks(arguments)
        for stage in self.early:
            messages = self.ranks.exchange(functools.partial(_messages, stage, known), stage.room)
            for (_, _, holder), message in zip(stage.exchanges, messages, strict=True):
                if message.received is not holder.buffer:
                    holder.set_value(message.received)
        return self.final(known)

    def source(self) -> str:
        return "\n".join(plan.source() for plan in (*(x.plan for x in self.early), self.final))


def _messages(stage: Stage, known: Mapping[Variable, Array]) -> list[Message]:
    stage.plan(known)
    messages = []
    for kind, sent, received in stage.exchanges:
        array = _array(sent)
        messages.append(Message(kind, array, array if received is sent else _array(received)))
    return messages
