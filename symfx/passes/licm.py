"""Arranging loops once shapes are known: joining twins, and moving products out of bodies.

One product over all steps is much faster than one in each.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from symfx import ops
from symfx.graph import Apply, Constant, Variable, operands, producer, toposort
from symfx.graph.origin import inheriting
from symfx.graph.rewrite import Substitution, rebuild
from symfx.ops import Loop, stacks_of
from symfx.passes.vectorise import lifted, summed

Readers = dict[Variable, list[Apply | None]]
"""None stands for a root."""
Rule = Callable[[Apply, Readers], Substitution]


def arrange(roots: Sequence[Variable]) -> Substitution:
    """What stands for each root in an equal graph, in which each loop has a `Step` of its own."""
    nodes = toposort(roots)
    is_loop = {node for node in nodes if isinstance(node.op, ops.Scan)}
    last = (n for n in nodes if n in is_loop or any(x.owner in is_loop for x in n.inputs))
    early = set(toposort(node.outputs[0] for node in last))  # the rest is rebuilt only once
    read = [*roots, *(x for node in nodes if node not in early for x in node.inputs)]
    border = [x for x in dict.fromkeys(read) if x.owner in early]
    return rebuild(roots, replaced=dict(zip(border, _arranged(border), strict=True)))


def _arranged(roots: list[Variable]) -> list[Variable]:
    tidy = _skip_empty, _join_twins, _take_last, _drop_unread
    for rules in (tidy, (*tidy, _separate, _sum_after, _split, _hoist), (_store_transposes,)):
        while better := _first_change(roots, rules):
            new = rebuild(roots, replaced=better)
            roots = [new.get(x, x) for x in roots]
    return roots


def _first_change(roots: list[Variable], rules: Sequence[Rule]) -> Substitution:
    readers: Readers = {x: [None] for x in roots}
    for node in toposort(roots):
        for x in node.inputs:
            readers.setdefault(x, []).append(node)
    for rule, node in itertools.product(rules, ops.scans(roots)):
        with inheriting(node.origin):
            if better := rule(node, readers):
                return better
    return {}


def _replaced(node: Apply, outputs: Sequence[Variable]) -> Substitution:
    return dict(zip(node.outputs, outputs, strict=True))


def _twins(node: Apply, readers: Readers) -> list[Apply]:
    """The other loops on the same step."""
    others = dict.fromkeys(readers[node.inputs[0]])
    scans = (n for n in others if n is not None and isinstance(n.op, ops.Scan))
    return [n for n in scans if n is not node and n.inputs[0] is node.inputs[0]]


def _skip_empty(node: Apply, readers: Readers) -> Substitution:
    if ops.step_count((loop := Loop.of(node)).step):
        return {}
    empty = [ops.zeros(stack.extents, stack.dtype) for _, stack in stacks_of(node)]
    return _replaced(node, [*loop.initial, *empty])


def _join_twins(node: Apply, readers: Readers) -> Substitution:
    loop, n = Loop.of(node), len(Loop.of(node).carries)
    for twin in _twins(node, readers):
        other = Loop.of(twin)
        alike = other[:4] == loop[:4] and twin.outputs[0].loops == node.outputs[0].loops
        if alike and twin not in toposort(node.inputs) and node not in toposort(twin.inputs):
            collected = list(dict.fromkeys([*loop.collected, *other.collected]))
            outputs = loop._replace(collected=collected).run()
            stacks = dict(zip(collected, outputs[n:], strict=True))
            better = {y: stacks[x] for x, y in (*stacks_of(node), *stacks_of(twin))}
            return better | {y: outputs[y.index] for y in (*node.outputs[:n], *twin.outputs[:n])}
    return {}


def _take_last(node: Apply, readers: Readers) -> Substitution:
    """`states[-1]` needs no stack."""
    loop, better = Loop.of(node), {}
    for x, stack in stacks_of(node) if not loop.reverse else ():
        for reader in filter(None, readers.get(stack, ())):
            is_row = reader.op == ops.Subtensor(("index", *["all"] * x.ndim), False)
            index = reader.inputs[-1]
            if is_row and x in loop.nexts and isinstance(index, Constant) and index.data == -1:
                better[reader.outputs[0]] = node.outputs[loop.nexts.index(x)]
    return better


def _drop_unread(node: Apply, readers: Readers) -> Substitution:
    loop = Loop.of(node)
    stacks = [(x, stack) for x, stack in stacks_of(node) if stack in readers]
    read = {i for i in range(len(loop.carries)) if node.outputs[i] in readers}
    kept = loop.live(ops.needs, read, [x for x, _ in stacks])
    if len(kept) + len(stacks) == len(node.outputs):
        return {}
    initial, carries, nexts = ([part[i] for i in kept] for part in loop[1:4])
    outputs = Loop(loop.step, initial, carries, nexts, [x for x, _ in stacks]).run()
    old = [*(node.outputs[i] for i in kept), *(stack for _, stack in stacks)]
    return dict(zip(old, outputs, strict=True))


def _separate(node: Apply, readers: Readers) -> Substitution:
    if not _twins(node, readers):
        return {}
    loop = Loop.of(node)
    return _replaced(node, loop.substituted({loop.step: ops.Step(loop.reverse)(loop.length)}).run())


def _sum_after(node: Apply, readers: Readers) -> Substitution:
    """A weight's gradient becomes one product, of two stacks."""
    loop = Loop.of(node)
    for i, (carry, new) in enumerate(zip(loop.carries, loop.nexts, strict=True)):
        if producer(new) != ops.accumulate or len(readers[carry]) + len(readers[new]) > 3:
            continue
        terms = _terms(operands(new)[1])
        rest = [term for term in terms if summed(loop, term) is None]
        if len(rest) < len(terms):
            nexts = list(loop.nexts)
            nexts[i] = ops.accumulate(carry, ops.add_all(*rest)) if rest else carry
            loop = loop._replace(nexts=nexts)
            outputs = list(loop.run())
            totals = filter(None, (summed(loop, term) for term in terms))
            outputs[i] = ops.add_all(outputs[i] if rest else loop.initial[i], *totals)
            return _replaced(node, outputs)
    return {}


def _terms(total: Variable) -> list[Variable]:
    terms, pending = [], [total]
    while pending:
        term = pending.pop()
        if producer(term) == ops.add and len({x.type for x in operands(term)}) == 1:
            pending += operands(term)
        else:
            terms.append(term)
    return terms


def _shares_operand(loop: Loop, node: Apply) -> bool:
    """Whether the node is a product of which one matrix is the same in every step."""
    is_product = type(node.op) is ops.Dot and node.outputs[0].ndim == 2
    return is_product and any(loop.step not in x.loops for x in node.inputs)


def _split(node: Apply, readers: Readers) -> Substitution:
    """Outputs with products that no carry needs get a second loop, from which those are hoisted."""
    loop = Loop.of(node)
    early = set(loop.body(ops.needs, loop.nexts))
    late = {
        x: stack
        for x, stack in stacks_of(node)
        if any(n not in early and _shares_operand(loop, n) for n in loop.body(ops.needs, [x]))
    }
    if not late or not loop.carries:
        return {}
    rows, step = loop.rows(), ops.Step(loop.reverse)(loop.length)
    made = {*loop.carries, *(y for member in early for y in member.outputs if y not in rows)}
    second = Loop(loop.step, carries=list(made), collected=list(late))
    read = (x for member in second.body(ops.needs) for x in ops.needs(member))
    passed = [x for x in dict.fromkeys(read) if x in made]
    changes = {x: ops.Row()(y, step) for x, y in zip(passed, loop.stacks(*passed), strict=True)}
    second = Loop(loop.step, collected=list(late)).substituted(changes | {loop.step: step})
    return dict(zip(late.values(), second.run(), strict=True))


def _hoist(node: Apply, readers: Readers) -> Substitution:
    """Products and stacks that depend on no carry are computed before the loop."""
    loop = Loop.of(node)
    ahead = lifted(loop)
    if better := {stack: ahead[x] for x, stack in stacks_of(node) if x in ahead}:
        return better
    products = [y for y in ahead if type(producer(y)) is ops.Dot]
    changes = {y: ops.Row()(ahead[y], loop.step) for y in products}
    return _replaced(node, loop.substituted(changes).run()) if changes else {}


def _store_transposes(node: Apply, readers: Readers) -> Substitution:
    """Products load the rows of their right operand faster than its columns."""
    loop = Loop.of(node)
    changes = {
        member.outputs[0]: ops.Dot()(member.inputs[0], ops.Contiguous()(b))
        for member in loop.body(ops.needs)
        if _shares_operand(loop, member) and loop.step not in (b := member.inputs[1]).loops
        if producer(b) == ops.DimShuffle((1, 0))
    }
    return _replaced(node, loop.substituted(dict([changes.popitem()])).run()) if changes else {}
