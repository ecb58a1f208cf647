"""Loop-invariant code motion: moving products out of loops, where they are much faster.

A value that is the same in every step lies outside its loop from the start. This pass also moves
what changes from step to step but needs no carry: it becomes one product over all steps.

*Sibling* scans share one `Step`, and so one body. The gradient, the counters and `trace` each make
one, to ask for the stacks that they need. This pass first joins them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from symfx import ops
from symfx.codegen import StaticGraph
from symfx.graph import Apply, Constant, Variable, operands, producer, toposort
from symfx.graph.origin import inheriting
from symfx.graph.rewrite import Substitution, rebuild, remake
from symfx.ops import Loop, stacks_of
from symfx.passes.cse import cse
from symfx.passes.simplify import Simplifier
from symfx.passes.vectorise import is_matrix_product, stacks_ahead, sum_over_steps

Readers = dict[Variable, list[Apply | None]]
"""The nodes that read each variable. None stands for the graph itself, which reads its roots."""

LoopRewrite = Callable[[Apply, Readers], Substitution]
"""Takes a `Scan` node, and returns better variables for some old ones; or none."""


def licm(graph: StaticGraph) -> StaticGraph:
    """Rearrange the loops of a graph. Afterwards each has a `Step` of its own."""
    if not ops.scans(graph.roots):
        return graph
    graph = cse(graph)  # Later, this could make two loops share a step again.
    border = _border(graph.roots)  # What follows the last loop is rebuilt only once.
    better = dict(zip(border, _rearranged(border), strict=True))
    graph = graph.mapped(rebuild(graph.roots, replaced=better))
    return graph.rewritten(Simplifier()).pruned()


def _border(roots: Sequence[Variable]) -> list[Variable]:
    """The variables through which the rest of a graph reads its loops and their direct readers."""
    nodes = toposort(roots)
    loops = {node for node in nodes if isinstance(node.op, ops.Scan)}
    last = [n for n in nodes if n in loops or any(x.owner in loops for x in n.inputs)]
    early = set(toposort(node.outputs[0] for node in last))
    read = [*roots, *(x for node in nodes if node not in early for x in node.inputs)]
    return [x for x in dict.fromkeys(read) if x.owner in early]


def _rearranged(roots: list[Variable]) -> list[Variable]:
    """Apply each phase of rewrites until none of them finds anything."""
    tidying = [_skip_empty, _join_siblings, _take_last, _drop_unread]
    moving = [_separate_siblings, _sum_after, _split, _hoist]
    for rewrites in (tidying, tidying + moving, [_store_transposes]):
        while better := _next_changes(roots, rewrites):
            roots = _substituted(roots, better)
    return roots


def _next_changes(roots: list[Variable], rewrites: Sequence[LoopRewrite]) -> Substitution:
    """What the first rewrite that finds anything does, to as many separate loops as it can.

    So the number of rounds does not grow with the number of loops.
    """
    readers: Readers = {x: [None] for x in roots}
    for node in toposort(roots):
        for x in node.inputs:
            readers.setdefault(x, []).append(node)
    scans = ops.scans(roots)
    for rewrite in rewrites:
        changes: Substitution = {}
        touched: set[Variable] = set()  # Siblings, and nested loops, take their turns.
        for node in scans:
            steps = {node.inputs[0], *node.outputs[0].loops}
            if not touched.isdisjoint(steps):
                continue
            with inheriting(node.origin, node.lineage):
                if better := rewrite(node, readers):
                    changes |= better
                    touched |= steps
        if changes:
            return changes
    return {}


def _substituted(roots: list[Variable], better: Substitution) -> list[Variable]:
    """Make substitutions, also within what is put in, since one loop may read another."""

    def best(x: Variable) -> Variable:
        while better.get(x, x) is not x:
            x = better[x]
        return x

    def follow(node: Apply) -> list[Variable]:
        return [best(x) for x in node.inputs]

    new: Substitution = {}
    roots = [best(x) for x in roots]
    for node in toposort(roots, follow=follow):
        with inheriting(node.origin, node.lineage):
            outputs = remake(node, [new.get(x, x) for x in follow(node)])
        new.update(zip(node.outputs, outputs, strict=True))
    return [new.get(x, x) for x in roots]


def _replaced(node: Apply, outputs: Sequence[Variable]) -> Substitution:
    return dict(zip(node.outputs, outputs, strict=True))


def _siblings(node: Apply, readers: Readers) -> list[Apply]:
    """The other scans on the same step."""
    step = node.inputs[0]
    others = [other for other in dict.fromkeys(readers[step]) if other and other is not node]
    return [other for other in others if isinstance(other.op, ops.Scan) and other.inputs[0] is step]


def _skip_empty(node: Apply, readers: Readers) -> Substitution:
    """A loop of no steps gives its initial state, and empty stacks."""
    loop = Loop.of(node)
    if ops.step_count(loop.step):
        return {}
    empty = [ops.zeros(stack.static_shape, stack.dtype) for _, stack in stacks_of(node)]
    return _replaced(node, [*loop.initial, *empty])


def _join_siblings(node: Apply, readers: Readers) -> Substitution:
    """Two siblings with the same carries become one loop, which collects for both."""
    loop = Loop.of(node)
    count = len(loop.carries)
    for sibling in _siblings(node, readers):
        if not _can_join(node, sibling):
            continue
        collected = list(dict.fromkeys([*loop.collected, *Loop.of(sibling).collected]))
        outputs = loop._replace(collected=collected).run()
        stacks = dict(zip(collected, outputs[count:], strict=True))
        better = {stack: stacks[x] for x, stack in (*stacks_of(node), *stacks_of(sibling))}
        for final in (*node.outputs[:count], *sibling.outputs[:count]):
            better[final] = outputs[final.index]
        return better
    return {}


def _can_join(node: Apply, sibling: Apply) -> bool:
    a, b = Loop.of(node), Loop.of(sibling)
    return (
        (a.initial, a.carries, a.nexts) == (b.initial, b.carries, b.nexts)
        and node.outputs[0].loops == sibling.outputs[0].loops
        and sibling not in toposort(node.inputs)
        and node not in toposort(sibling.inputs)
    )


def _take_last(node: Apply, readers: Readers) -> Substitution:
    """`states[-1]` is the final carry, and needs no stack."""
    loop = Loop.of(node)
    if loop.reverse:
        return {}
    better = {}
    for x, stack in stacks_of(node):
        for reader in readers.get(stack, ()):
            if reader is not None and x in loop.nexts and _takes_last_row(reader, x.ndim):
                better[reader.outputs[0]] = node.outputs[loop.nexts.index(x)]
    return better


def _takes_last_row(node: Apply, row_ndim: int) -> bool:
    takes_row = node.op == ops.Subtensor(("index", *["all"] * row_ndim), gathers=False)
    index = node.inputs[-1]
    return takes_row and isinstance(index, Constant) and bool(index.data == -1)


def _drop_unread(node: Apply, readers: Readers) -> Substitution:
    """Drop the stacks that nothing reads, and the carries that nothing depends on."""
    loop = Loop.of(node)
    stacks = [(x, stack) for x, stack in stacks_of(node) if stack in readers]
    collected = [x for x, _ in stacks]
    read = {i for i in range(len(loop.carries)) if node.outputs[i] in readers}
    kept = loop.live(ops.needs, read, collected)
    if len(kept) + len(stacks) == len(node.outputs):
        return {}
    smaller = Loop(
        loop.step,
        initial=[loop.initial[i] for i in kept],
        carries=[loop.carries[i] for i in kept],
        nexts=[loop.nexts[i] for i in kept],
        collected=collected,
    )
    old = [*(node.outputs[i] for i in kept), *(stack for _, stack in stacks)]
    return dict(zip(old, smaller.run(), strict=True))


def _separate_siblings(node: Apply, readers: Readers) -> Substitution:
    """A scan that could not be joined with its siblings gets a step, and so a body, of its own."""
    if not _siblings(node, readers):
        return {}
    loop = Loop.of(node)
    step = ops.Step(loop.reverse)(loop.length)
    return _replaced(node, loop.substituted({loop.step: step}).run())


def _sum_after(node: Apply, readers: Readers) -> Substitution:
    """A sum over the steps, such as a weight's gradient, becomes one product of two stacks."""
    loop = Loop.of(node)
    for i, (carry, new) in enumerate(zip(loop.carries, loop.nexts, strict=True)):
        # The scan binds the carry and its next value, and the sum reads the carry.
        has_other_readers = len(readers[carry]) + len(readers[new]) > 3
        if producer(new) != ops.accumulate or has_other_readers:
            continue
        terms = _terms(operands(new)[1])
        staying = [term for term in terms if sum_over_steps(loop, term) is None]
        if len(staying) == len(terms):
            continue
        nexts = list(loop.nexts)
        nexts[i] = ops.accumulate(carry, ops.add_all(*staying)) if staying else carry
        loop = loop._replace(nexts=nexts)
        outputs = list(loop.run())
        totals = filter(None, (sum_over_steps(loop, term) for term in terms))
        outputs[i] = ops.add_all(outputs[i] if staying else loop.initial[i], *totals)
        return _replaced(node, outputs)
    return {}


def _terms(total: Variable) -> list[Variable]:
    """The terms of a sum of tensors of one type."""
    terms, pending = [], [total]
    while pending:
        term = pending.pop()
        if producer(term) == ops.add and len({x.type for x in operands(term)}) == 1:
            pending += operands(term)
        else:
            terms.append(term)
    return terms


def _has_invariant_operand(loop: Loop, node: Apply) -> bool:
    """Whether a node is a product of which one matrix is the same in every step."""
    return is_matrix_product(node) and any(loop.step not in x.loops for x in node.inputs)


def _split(node: Apply, readers: Readers) -> Substitution:
    """Outputs with products that no carry needs get a second loop, from which those are hoisted."""
    loop = Loop.of(node)
    recurrent = set(loop.body(ops.needs, loop.nexts))

    def has_own_product(x: Variable) -> bool:
        own = (member for member in loop.body(ops.needs, [x]) if member not in recurrent)
        return any(_has_invariant_operand(loop, member) for member in own)

    late = {x: stack for x, stack in stacks_of(node) if has_own_product(x)}
    if not late or not loop.carries:
        return {}

    # The second loop reads what the first one computes from stacks.
    rows = loop.rows()
    computed = {y for member in recurrent for y in member.outputs if y not in rows}
    computed.update(loop.carries)
    rest = Loop(loop.step, carries=list(computed), collected=list(late)).body(ops.needs)
    read = dict.fromkeys(x for member in rest for x in ops.needs(member))
    passed = [x for x in read if x in computed]
    step = ops.Step(loop.reverse)(loop.length)
    changes = {x: ops.Row()(y, step) for x, y in zip(passed, loop.stacks(*passed), strict=True)}
    second = Loop(loop.step, collected=list(late)).substituted(changes | {loop.step: step})
    return dict(zip(late.values(), second.run(), strict=True))


def _hoist(node: Apply, readers: Readers) -> Substitution:
    """Products and stacks that depend on no carry are computed before the loop."""
    loop = Loop.of(node)
    ahead = stacks_ahead(loop)
    if better := {stack: ahead[x] for x, stack in stacks_of(node) if x in ahead}:
        return better
    products = [y for y in ahead if type(producer(y)) is ops.Dot]
    if not products:
        return {}
    rows = {y: ops.Row()(ahead[y], loop.step) for y in products}
    return _replaced(node, loop.substituted(rows).run())


def _store_transposes(node: Apply, readers: Readers) -> Substitution:
    """A transposed weight is copied before the loop, since a product loads its rows faster."""
    loop = Loop.of(node)
    for member in reversed(loop.body(ops.needs)):
        if not is_matrix_product(member):
            continue
        a, b = member.inputs
        if loop.step not in b.loops and producer(b) == ops.DimShuffle((1, 0)):
            with inheriting(member.origin, member.lineage):
                product = ops.Dot()(a, ops.Contiguous()(b))
            return _replaced(node, loop.substituted({member.outputs[0]: product}).run())
    return {}
