"""Split-K: a long product with a small result is cut along its terms, so that it fills the GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Variable
from symfx.graph.rewrite import remake
from symfx.ir.extent import ceil_div, is_dynamic
from symfx.util.dtypes import POISON

from .blas import suits
from .emitter import floor_power_of_two

LEAST_TERMS = 1024
"""The fewest terms of a part."""
CHUNK = 8
"""A part has a multiple of this many terms, so that it starts on a whole chunk."""
TILE = 64
"""The side of the tile that a block is assumed to compute."""
BLOCKS_EACH = 8
"""How many such tiles a multiprocessor gets at most."""
LARGEST_TERM = 2**22
"""The largest product of two codes on tensor cores."""


def split_long_product(
    multiprocessors: int, node: Apply, inputs: list[Variable]
) -> Sequence[Variable]:
    """Rewrite a product as the sum of a stack of shorter ones, if that is worth it."""
    count = _count_of_parts(node, multiprocessors)
    if count == 1:
        return remake(node, inputs)
    a, b = inputs
    y = node.outputs[0]
    *stack, rows, columns = y.static_shape
    terms = node.inputs[0].static_shape[-1]
    is_even = not is_dynamic(terms) and terms % (CHUNK * count) == 0
    # What is left over is a product of its own, and has at least a chunk of terms.
    each = terms // count if is_even else (terms - CHUNK) // (CHUNK * count) * CHUNK
    end = count * each
    left, right = (a, b) if is_even else _some_terms(a, b, 0, end)
    left = ops.reshape(left, [*stack, rows, count, each]).swapaxes(-2, -3)
    parts = node.op(left, ops.reshape(right, [*stack, count, each, columns]))
    rest = [] if is_even else [node.op(*_some_terms(a, b, end, terms - end))]
    if not isinstance(node.op, ops.CodeDot) or not node.op.are_whole:
        return [sum(rest, start=parts.sum(-3))]
    # Sums of codes are added as integers, so that they stay exact.
    unit = Constant(np.int32(0))
    parts, *rest = (ops.Encode("int64")(x, unit) for x in (parts, *rest))
    return [ops.Decode(y.dtype, poisoned=True)(sum(rest, start=parts.sum(-3)), unit)]


def _some_terms(a: Variable, b: Variable, start: int, length: int) -> tuple[Variable, Variable]:
    """The views of a product's operands that hold `length` of its terms."""
    key = ops.as_shape([1, length]), ops.extent_constant(start)
    stack = ("all",) * (a.ndim - 2)
    left = ops.Subtensor((*stack, "all", "slice"), gathers=False)(a, *key)
    return left, ops.Subtensor((*stack, "slice", "all"), gathers=False)(b, *key)


def _count_of_parts(node: Apply, multiprocessors: int) -> int:
    """Choose how many parts to cut a node into. It is 1 for one that is to stay as it is."""
    op = node.op
    if not isinstance(op, ops.Dot):
        return 1
    terms = op.terms(node)
    if terms < 2 * LEAST_TERMS or suits(node):
        return 1
    shape = node.outputs[0].static_shape
    if isinstance(op, ops.CodeDot) and op.are_whole:
        # The sum of each part must be exact, and their total must not be taken for a NaN.
        if op.how.flush_every < terms or terms * LARGEST_TERM >= POISON:
            return 1
    *stack, rows, columns = shape
    blocks = math.prod(stack) * ceil_div(rows, TILE) * ceil_div(columns, TILE)
    if blocks >= 2 * multiprocessors:
        return 1
    most = min(BLOCKS_EACH * multiprocessors // max(1, blocks), terms // LEAST_TERMS)
    if any(map(is_dynamic, (terms, *shape))):  # Few counts then need kernels of their own.
        return floor_power_of_two(most)
    divisors = (n for n in range(most // 2 + 1, most + 1) if terms % (CHUNK * n) == 0)
    return max(divisors, default=most)
