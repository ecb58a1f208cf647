"""Inlining: which tensors get memory. Every other one is computed where it is read."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from symfx import ops
from symfx.graph import Apply, Variable, producer, toposort
from symfx.graph.rewrite import value_inputs
from symfx.ir.index import is_long
from symfx.util.dtypes import HALF
from symfx.util.traced import always_at_most

from .policy import FusionPolicy

MAX_COST = 120
"""The most that is inlined into one stored value, in the units of `Primitive.cost`."""
CHEAP = 24
"""What a scalar may cost and still be recomputed by each reader, outside its loops."""
HALVES_IN_A_LINE = 64
"""How many float16 codes fill a line of 128 bytes."""


def size(x: Variable) -> int:
    """The number of elements of a tensor."""
    return math.prod(x.static_shape)


def footprint(x: Variable) -> tuple[int, ...]:
    """The extents of a tensor in memory. Each row of a matrix for tensor cores starts on a line."""
    if x.ndim == 2 and x.dtype == HALF and isinstance(producer(x), ops.Encode):
        rows, columns = x.static_shape
        return rows, columns + -columns % HALVES_IN_A_LINE
    return x.static_shape


def primitive(node: Apply) -> ops.Primitive:
    """The op of a node. Only primitives reach the code generator."""
    assert isinstance(node.op, ops.Primitive)
    return node.op


def viewed(x: Variable) -> Variable:
    """The tensor of which `x` is a view, or else `x`."""
    while x.owner is not None and primitive(x.owner).is_view:
        x = x.owner.inputs[0]
    return x


def cost_of(nodes: Iterable[Apply]) -> int:
    """Roughly how many scalar operations it takes to compute one element of each node."""
    return sum(primitive(node).cost for node in nodes)


def choose_stored(results: Sequence[Variable], policy: FusionPolicy, fused: bool) -> set[Variable]:
    """Choose to store what would otherwise be computed more than once, or make a kernel too large.

    Without `fused`, only views are inlined.
    """
    nodes = toposort(results, follow=value_inputs)
    budgets, uses = _budgets(nodes, results, policy.operand_cost)
    roots = set(results)
    stored: set[Variable] = set()
    inlined: dict[Variable, frozenset[Apply]] = {}  # the nodes that a reader of each would compute
    for node in nodes:
        op = primitive(node)
        if isinstance(op, (ops.Step, ops.Carry, ops.Scan, ops.External)):
            stored.update(node.outputs)
            continue
        members = _inline_operands(node, inlined, stored)
        cost = cost_of(members)
        for y in node.outputs:
            budget = budgets.get(y, MAX_COST)
            if uses[y] > 1 and (y in roots or not _is_trivial(y, members, uses, policy)):
                budget = 0
            if size(y) == 1:
                budget = max(budget, CHEAP)
            is_too_dear = not op.is_view and (cost > budget or not fused)
            if is_too_dear or _must_be_stored(node):
                stored.add(y)
            else:
                inlined[y] = members
    return stored


def _budgets(
    nodes: Sequence[Apply], results: Sequence[Variable], operand_cost: int
) -> tuple[dict[Variable, int], Counter[Variable]]:
    """What each value may cost and still be inlined in any of its readers, and how many it has."""
    uses = Counter(results)
    budgets: dict[Variable, int] = {}
    for node in reversed(nodes):
        op = primitive(node)
        if isinstance(op, ops.Scan):
            uses.update(node.inputs)
            continue
        y = node.outputs[0]
        visits = size(node.inputs[0] if op.is_side_reduction else y) * op.terms(node)
        for x in dict.fromkeys(value_inputs(node)):
            uses[x] += uses[y] if op.is_view else 1
            limits = [budgets.get(x, MAX_COST)]
            if isinstance(op, ops.Contraction):
                limits.append(operand_cost)
            elif not always_at_most(visits, size(x)) and not isinstance(op, ops.Pad):
                limits.append(0)  # It is read several times.
            if x.loops != y.loops:  # It is read in every step of a loop.
                limits.append(0)
            if op.is_view:
                limits.append(budgets.get(y, MAX_COST))
            budgets[x] = min(limits)
    return budgets, uses


def _is_trivial(
    y: Variable, members: frozenset[Apply], uses: Counter[Variable], policy: FusionPolicy
) -> bool:
    """Whether the nodes that compute `y` take a few operations on one temporary that is stored anyway.

    Smaller tensors, such as a row's mean, do not count.
    """
    arithmetic = [node for node in members if not primitive(node).is_view]
    if policy.is_bound_by_memory:
        arithmetic = [node for node in arithmetic if size(node.outputs[0]) > 1]
    if cost_of(arithmetic) > policy.trivial_cost:
        return False
    read = {x for node in members for x in value_inputs(node) if x.owner not in members}
    large = [x for x in read if always_at_most(size(y), size(x))]
    if policy.is_bound_by_memory and not large:
        return all(primitive(node).terms(node) == 1 for node in arithmetic)
    if len(large) != 1 or not all(isinstance(node.op, ops.Pointwise) for node in arithmetic):
        return False
    (source,) = large
    if source.owner is None or np.dtype(source.dtype).itemsize > np.dtype(y.dtype).itemsize:
        return False
    return uses[source] > 1 or policy.no_epilogue(source.owner)


def _inline_operands(
    node: Apply, inlined: Mapping[Variable, frozenset[Apply]], stored: set[Variable]
) -> frozenset[Apply]:
    """Collect a node and what is inlined in it. While that is too much, store the largest operand."""
    operands = [x for x in value_inputs(node) if x in inlined]
    while True:
        operands = [x for x in operands if x not in stored]
        members = frozenset([node]).union(*(inlined[x] for x in operands))
        if not operands or cost_of(members) <= MAX_COST:
            return members
        stored.add(max(operands, key=lambda x: len(inlined[x])))


def _must_be_stored(node: Apply) -> bool:
    """Whether a node asks for memory, or is no plain expression that a reader could compute."""
    op = primitive(node)
    is_product = isinstance(op, (ops.Contraction, ops.OrderedProduct))
    is_main_reduction = is_product or is_long(op.terms(node))
    if is_main_reduction or op.is_side_reduction or op.scatters(node):
        return True
    return isinstance(op, ops.Contiguous)
