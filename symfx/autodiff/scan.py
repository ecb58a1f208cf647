"""The gradient of a loop: a loop in the other direction, over values that the first one stacks."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

from symfx import ops
from symfx.graph import Apply, Variable, toposort
from symfx.graph.rewrite import leaves, rebuild
from symfx.util.dtypes import FLOATS

Terms = list[tuple[Variable, Variable]]
"""Pairs of a variable and something to add to its gradient."""

Gradients = dict[Variable, Variable]

Backpropagate = Callable[[list[Apply], Terms, set[Variable]], Gradients]
"""Takes some nodes, the terms to start from and the active variables, and gives their gradients."""


def active_after(nodes: Sequence[Apply], active: set[Variable]) -> set[Variable]:
    """The `active` variables, together with the floats that `nodes` compute from them."""
    active = set(active)
    for node in nodes:
        enters_loop = isinstance(node.op, ops.Scan) and not active.isdisjoint(ops.reads(node))
        for y in node.outputs:
            sources = [node.inputs[i] for i in node.op.sources(node, y.index)]
            if y.dtype in FLOATS and (enters_loop or not active.isdisjoint(sources)):
                active.add(y)
    return active


def pull_back_loop(
    node: Apply,
    grads: Sequence[Variable | None],
    outside: Container[Variable],
    backpropagate: Backpropagate,
) -> Terms:
    """Turn the gradients of a loop's outputs into those of the variables in `outside` that it reads.

    The backward loop carries the gradients of the carries, sums those of what the body captures,
    and stacks those of the sequences' rows.
    """
    loop = ops.Loop.of(node)
    rows = loop.rows()
    body = [member for member in loop.body(ops.reads) if member.outputs[0] not in rows]
    captured = [x for x in loop.captured(ops.reads) if x in outside]
    starts = [carry for carry, x in zip(loop.carries, loop.initial, strict=True) if x in outside]
    active = _active_in(loop, body, {*captured, *starts, *(y for y in rows if rows[y] in outside)})
    stacks = zip(loop.collected, grads[len(loop.carries) :], strict=True)
    flowing = [(y, g) for y, g in stacks if g is not None and y in active]
    live = _live_carries(loop, grads, [y for y, _ in flowing], active)

    window = Window(loop)
    carried = ops.Carries(window.step)
    arriving = {i: carried(grads[i] or ops.zeros_like(loop.initial[i])) for i in live}
    seeds = [(loop.nexts[i], g) for i, g in arriving.items()]
    seeds += [(y, window.row(g)) for y, g in flowing]
    found = backpropagate(body, seeds, active)

    summed = [x for x in captured if x in found]
    stacked = [y for y in rows if y in found]
    nexts = [found.get(loop.carries[i]) or ops.zeros_like(g) for i, g in arriving.items()]
    nexts += [ops.accumulate(carried(ops.zeros_like(x)), found[x]) for x in summed]
    results = _on_stacks(node, window, [*nexts, *(found[y] for y in stacked)])
    if not results:
        return []
    backward = ops.Loop(
        window.step,
        initial=carried.initial,
        carries=carried.variables,
        nexts=results[: len(nexts)],
        collected=results[len(nexts) :],
    )
    outputs = iter(backward.run())
    terms = [(loop.initial[i], window.at_start(next(outputs))) for i in live]
    terms += [(x, next(outputs)) for x in summed]
    terms += [(rows[y], window.placed(next(outputs), rows[y])) for y in stacked]
    return terms


def _active_in(loop: ops.Loop, body: list[Apply], sources: set[Variable]) -> set[Variable]:
    """The variables of a body that depend on `sources`, in this step or through an earlier one."""
    while True:
        active = active_after(body, sources)
        fed = {carry for carry, new in zip(loop.carries, loop.nexts, strict=True) if new in active}
        if fed <= sources:
            return active
        sources = sources | fed


def _live_carries(
    loop: ops.Loop, grads: Sequence[Variable | None], ends: list[Variable], active: set[Variable]
) -> list[int]:
    """The positions of the carries through which a gradient flows."""
    given = {i for i in range(len(loop.carries)) if grads[i] is not None}
    return [i for i in loop.live(ops.reads, given, ends) if loop.carries[i] in active]


class Window:
    """The steps that the backward loop visits: all that ran, or the last few if it is truncated."""

    def __init__(self, loop: ops.Loop) -> None:
        self.is_whole = loop.until is None and loop.truncate is None
        self.stop = loop.length if loop.until is None else loop.stacks(loop.step)[0].shape[0]
        self.start = None if loop.truncate is None else ops.maximum(self.stop - loop.truncate, 0)
        count = self.stop if self.start is None else self.stop - self.start
        self.step = ops.Step(not loop.reverse)(count)

    def row(self, stack: Variable) -> Variable:
        """The row of a forward stack that belongs to the backward loop's current step."""
        return ops.Row()(stack if self.is_whole else stack[self.start : self.stop], self.step)

    def placed(self, stack: Variable, like: Variable) -> Variable:
        """Put the backward loop's rows where they belong in a sequence, with zeros elsewhere."""
        if self.is_whole:
            return stack
        return ops.set_subtensor(ops.zeros_like(like)[self.start : self.stop], stack)

    def at_start(self, gradient: Variable) -> Variable:
        """The initial state's gradient, which is zero unless the window reaches the first step."""
        return gradient if self.start is None else ops.gate(ops.eq(self.start, 0), gradient)


def _is_free(node: Apply) -> bool:
    """Whether to compute a value again rather than keep it: a view, or arithmetic on extents."""
    op = node.op
    if isinstance(op, ops.Pointwise):
        return not any(y.ndim or y.dtype in FLOATS for y in node.outputs)
    is_view = isinstance(op, ops.Primitive) and op.is_view
    return is_view or isinstance(op, (ops.ShapeOf, ops.Pack, ops.RunTime))


def _on_stacks(node: Apply, window: Window, roots: list[Variable]) -> list[Variable]:
    """Rebuild `roots`, which read the forward body, so that they read its stacks instead.

    If shapes may change between steps, only the carries are stacked, and the body runs again.
    """
    loop = ops.Loop.of(node)
    rows = loop.rows()
    kept = set(loop.carries)
    members = toposort(roots, ops.Outside(loop.step))
    if not ops.is_irregular(loop):
        scope = node.outputs[0].loops | {loop.step}
        inner = [member for member in members if isinstance(member.op, ops.Scan)]
        made = [*loop.body(ops.needs), *(n for n in inner if n.outputs[0].loops <= scope)]
        kept.update(y for member in made if not _is_free(member) for y in member.outputs)
    read = {x for member in members for x in member.inputs}
    new = {x: x for x in read.union(roots) if loop.step not in x.loops}
    new[loop.step] = window.step if window.start is None else window.step + window.start
    new.update((y, window.row(sequence)) for y, sequence in rows.items())
    saved = [x for x in leaves(roots, kept.union(new)) if x in kept]
    new.update(zip(saved, map(window.row, loop.stacks(*saved)), strict=True))
    rebuild(roots, replaced=new)
    return [new[x] for x in roots]
