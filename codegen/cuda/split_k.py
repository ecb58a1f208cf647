"""A long product with a small result is cut along its terms, so that it fills the GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from symfx import ops
from symfx.graph import Apply, Constant, Variable
from symfx.graph.rewrite import remake
from symfx.ir.extent import DynamicDim, ceil_div
from symfx.util.dtypes import POISON

from .blas import suits

LEAST_TERMS = 1024  # of a part
TILE = 64


def split_long_product(
    multiprocessors: int, node: Apply, inputs: list[Variable]
) -> Sequence[Variable]:
    op, y = node.op, node.outputs[0]
    if not isinstance(op, ops.Dot) or isinstance(k := op.terms(node), DynamicDim) or suits(node):
        return remake(node, inputs)
    *stack, m, n = y.static_shape
    wanted = multiprocessors // max(1, math.prod(stack) * ceil_div(m, TILE) * ceil_div(n, TILE))
    counts = [c for c in range(2, min(wanted, k // LEAST_TERMS) + 1) if k % (8 * c) == 0]
    exact = isinstance(op, ops.CodeDot) and (op.how.flush_every < k or k << 22 >= POISON)
    if not counts or exact or any(isinstance(extent, DynamicDim) for extent in y.static_shape):
        return remake(node, inputs)
    (a, b), parts = inputs, (counts[-1], k // counts[-1])
    partial = op(
        ops.reshape(a, [*stack, m, *parts]).swapaxes(-2, -3), ops.reshape(b, [*stack, *parts, n])
    )
    if not isinstance(op, ops.CodeDot):
        return [partial.sum(-3)]
    unit = Constant(np.int32(0))
    return [ops.Decode(y.dtype, poisoned=True)(ops.Encode("int64")(partial, unit).sum(-3), unit)]
