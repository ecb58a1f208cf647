"""The gradient of a loop: a loop in the other direction, over values that the first one stacks."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from symfx import ops
from symfx.graph import Apply, Variable, toposort
from symfx.graph.rewrite import leaves, rebuild
from symfx.util.dtypes import FLOATS

Terms = list[tuple[Variable, Variable]]
"""Pairs of a variable and something to add to its gradient."""
Backpropagate = Callable[[list[Apply], Terms, set[Variable]], dict[Variable, Variable]]


def spread(nodes: Sequence[Apply], active: set[Variable]) -> set[Variable]:
    """`active`, and the floats that `nodes` compute from it."""
    active = set(active)
    for node in nodes:
        in_loop = isinstance(node.op, ops.Scan) and not active.isdisjoint(ops.reads(node))
        for k, y in enumerate(node.outputs):
            reached = in_loop or any(node.inputs[i] in active for i in node.op.sources(node, k))
            active.update([y] if reached and y.dtype in FLOATS else [])
    return active


def pull_back(
    node: Apply,
    grads: Sequence[Variable | None],
    outside: Container[Variable],
    backpropagate: Backpropagate,
) -> Terms:
    """From the gradients of a loop's outputs, those of the variables in `outside` that it reads."""
    loop = ops.Loop.of(node)
    rows = loop.rows()
    body = [member for member in loop.body(ops.reads) if member.outputs[0] not in rows]
    captured = [x for x in loop.captured(ops.reads) if x in outside]
    starts = [c for c, x in zip(loop.carries, loop.initial, strict=True) if x in outside]
    active = _active(loop, body, {*captured, *starts, *(y for y in rows if rows[y] in outside)})
    stacks = zip(loop.collected, grads[len(loop.carries) :], strict=True)
    flowing = [(y, g) for y, g in stacks if g is not None and y in active]
    live = _live(loop, grads, [y for y, _ in flowing], active)

    window = Window(loop)
    carried = ops.Carries(window.step)
    carries = carried.variables
    seeds = [(loop.nexts[i], carried(grads[i] or ops.zeros_like(loop.initial[i]))) for i in live]
    found = backpropagate(body, seeds + [(y, window.row(g)) for y, g in flowing], active)
    nexts = [
        found.get(loop.carries[i]) or ops.zeros_like(g) for i, g in zip(live, carries, strict=True)
    ]
    summed, stacked = ([x for x in xs if x in found] for xs in (captured, rows))
    nexts += [ops.accumulate(carried(ops.zeros_like(x)), found[x]) for x in summed]
    results = _recalled(node, window, [*nexts, *(found[y] for y in stacked)])
    if not results:
        return []
    back = ops.Loop(
        window.step, carried.initial, carries, results[: len(nexts)], results[len(nexts) :]
    )
    outputs = iter(back.run())
    terms = [(loop.initial[i], window.at_start(next(outputs))) for i in live]
    terms += [(x, next(outputs)) for x in summed]
    return terms + [(rows[y], window.placed(next(outputs), rows[y])) for y in stacked]


def _active(loop: ops.Loop, body: list[Apply], sources: set[Variable]) -> set[Variable]:
    while True:
        active = spread(body, sources)
        fed = {c for c, new in zip(loop.carries, loop.nexts, strict=True) if new in active}
        if fed <= sources:
            return active
        sources = sources | fed


def _live(
    loop: ops.Loop, grads: Sequence[Variable | None], ends: list[Variable], active: set[Variable]
) -> list[int]:
    """The positions of the carries through which a gradient flows."""
    given = {i for i in range(len(loop.carries)) if grads[i] is not None}
    return [i for i in loop.live(ops.reads, given, ends) if loop.carries[i] in active]


class Window:
    """The steps that the backward loop visits: all that ran, or the last few."""

    def __init__(self, loop: ops.Loop) -> None:
        self.whole, self.stop = loop.until is None and loop.truncate is None, loop.length
        if loop.until is not None:
            self.stop = loop.stacks(loop.step)[0].shape[0]
        self.start = None if loop.truncate is None else ops.maximum(self.stop - loop.truncate, 0)
        count = self.stop if self.start is None else self.stop - self.start
        self.step: Variable = ops.Step(not loop.reverse)(count)

    def row(self, stack: Variable) -> Variable:
        return ops.Row()(stack if self.whole else stack[self.start : self.stop], self.step)

    def placed(self, stack: Variable, like: Variable) -> Variable:
        if self.whole:
            return stack
        return ops.set_subtensor(ops.zeros_like(like)[self.start : self.stop], stack)

    def at_start(self, g: Variable) -> Variable:
        return g if self.start is None else ops.gate(ops.eq(self.start, 0), g)


def _is_free(node: Apply) -> bool:
    """Whether to compute a value again rather than keep it: a view, or arithmetic on extents."""
    op = node.op
    if isinstance(op, ops.Pointwise):
        return not any(y.ndim or y.dtype in FLOATS for y in node.outputs)
    is_view = isinstance(op, ops.Primitive) and op.is_view
    return is_view or isinstance(op, (ops.ShapeOf, ops.Pack, ops.RunTime))


def _recalled(node: Apply, window: Window, roots: list[Variable]) -> list[Variable]:
    """`roots`, which read the forward body, on its stacks instead.

    If shapes may change between steps, only the carries are stacked, and the body runs again.
    """
    loop = ops.Loop.of(node)
    rows = loop.rows()
    kept = set(loop.carries)
    if not ops.is_irregular(loop):
        scope = node.outputs[0].loops | {loop.step}
        inner = [n for n in ops.scans(roots) if loop.step in n.outputs[0].loops]
        made = [*loop.body(ops.needs), *(n for n in inner if n.outputs[0].loops <= scope)]
        kept.update(y for member in made if not _is_free(member) for y in member.outputs)
    read = {x for member in toposort(roots) for x in member.inputs}
    new = {x: x for x in read.union(roots) if loop.step not in x.loops}
    new[loop.step] = window.step if window.start is None else window.step + window.start
    new.update((y, window.row(sequence)) for y, sequence in rows.items())
    saved = [x for x in leaves(roots, kept.union(new)) if x in kept]
    new.update(zip(saved, map(window.row, loop.stacks(*saved)), strict=True))
    rebuild(roots, replaced=new)
    return [new[x] for x in roots]
