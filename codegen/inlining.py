"""Which tensors get memory. Every other one is computed where it is read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from symfx import ops
from symfx.graph import Apply, Variable, producer, toposort
from symfx.graph.rewrite import value_inputs
from symfx.ir.index import is_long
from symfx.util.dtypes import HALF

MAX_COST = 120
"""The most that is inlined into one stored value, in the units of `Primitive.cost`."""
CHEAP = 24
"""What a scalar may cost and still be recomputed by each reader, outside its loops."""


def size(x: Variable) -> int:
    return math.prod(x.static_shape)


def footprint(x: Variable) -> tuple[int, ...]:
    """The extents in memory. Each row of a matrix for tensor cores starts on a line of 128 bytes."""
    if x.ndim == 2 and x.dtype == HALF and isinstance(producer(x), ops.Encode):
        return x.static_shape[0], x.static_shape[1] + -x.static_shape[1] % 64
    return x.static_shape


def primitive(node: Apply) -> ops.Primitive:
    assert isinstance(node.op, ops.Primitive)
    return node.op


def is_anchor(node: Apply) -> bool:
    """Whether a kernel has to be built around the node."""
    return isinstance(node.op, ops.Contraction) or is_long(primitive(node).terms(node))


def choose_stored(results: Sequence[Variable], operand_cost: int, fused: bool) -> set[Variable]:
    """Store what would otherwise be computed more than once, or make a kernel too large.

    `operand_cost` is what the target will recompute while it loads an operand of a product.
    """
    nodes = toposort(results, follow=value_inputs)
    uses = Counter(results)
    allowance: dict[Variable, int] = {}  # for values that are read again and again
    for node in reversed(nodes):
        op, y = primitive(node), node.outputs[0]
        if isinstance(op, ops.Scan):
            uses.update(node.inputs)
            continue
        visits = size(node.inputs[0] if op.is_side_reduction else y) * op.terms(node)
        for x in dict.fromkeys(value_inputs(node)):
            uses[x] += uses[y] if op.is_view else 1
            limits = [allowance.get(x, MAX_COST)]
            if isinstance(op, ops.Contraction):
                limits.append(operand_cost)
            elif visits > size(x) and not isinstance(op, ops.Pad):
                limits.append(0)
            if x.loops != y.loops:
                limits.append(0)
            if op.is_view:
                limits.append(allowance.get(y, MAX_COST))
            allowance[x] = min(limits)

    stored: set[Variable] = set()
    inlined: dict[Variable, frozenset[Apply]] = {}
    for node in nodes:
        op = primitive(node)
        if isinstance(op, (ops.Step, ops.Carry, ops.Scan, ops.External)):
            stored.update(node.outputs)
            continue
        parts = [x for x in value_inputs(node) if x in inlined]
        while True:
            members = frozenset([node]).union(*(inlined[x] for x in parts if x not in stored))
            cost = sum(primitive(member).cost for member in members)
            rest = [x for x in parts if x not in stored]
            if cost <= MAX_COST or not rest:
                break
            stored.add(max(rest, key=lambda x: len(inlined[x])))
        for y in node.outputs:
            limit = 0 if uses[y] > 1 else allowance.get(y, MAX_COST)
            if size(y) == 1:
                limit = max(limit, CHEAP)
            needs_kernel = is_anchor(node) or op.is_side_reduction or op.scatters(node)
            apart = not op.is_view and (cost > limit or not fused)
            if needs_kernel or apart or isinstance(op, ops.Contiguous):
                stored.add(y)
            else:
                inlined[y] = members
    return stored
