"""Combining the ranks' parts of a sum or a maximum, before anything rounds it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from symfx import ops
from symfx.formats import Fixed
from symfx.graph import Apply, Variable
from symfx.passes.fixed_point_analysis import FixedPointAnalysis, FixedPointType
from symfx.util.dtypes import FLOATS

SUM = ops.Exchange("sum")
MAX = ops.Exchange("max")


def all_reduce(
    node: Apply, parts: list[Variable], types: FixedPointAnalysis, exact: bool
) -> Sequence[Variable] | None:
    """The whole outputs of a node that reduces over the batch, from this rank's parts of its inputs.

    It returns None if the result has to be `exact`, and cannot be so when it is computed in parts.
    """
    op, y = node.op, node.outputs[0]
    if isinstance(op, ops.Contraction):
        return [_product(node, op, parts, types, exact)]
    if isinstance(op, ops.Overflow):
        over, half, peak = op(*parts, return_list=True)
        return [SUM(over), SUM(half), MAX(peak)]
    if isinstance(op, ops.Peak):
        return [MAX(op(*parts))]
    if not isinstance(op, ops.Reduce):
        return None
    if exact and op.kind in ("sum", "prod") and y.dtype in FLOATS:
        type = types[node.inputs[0]]
        if op.kind == "prod" or type is None or type.bound * op.terms(node) > 2**53:
            return None
    own = replace(op, dtype=op.accumulator)(*parts)
    return [ops.Exchange(op.kind)(own).astype(y.dtype)]


def _product(
    node: Apply, op: ops.Contraction, parts: list[Variable], types: FixedPointAnalysis, exact: bool
) -> Variable:
    """A product that sums over the batch. Whole shapes decide its form, so all ranks choose alike."""
    a, b, *shape = parts
    whole_a, whole_b = node.inputs[:2]
    (y,) = node.outputs
    if y.dtype not in FLOATS:
        return SUM(op(*parts))

    def in_float64(a: Variable, b: Variable) -> Variable:
        return op(a.astype("float64"), b.astype("float64"), *shape)

    left, right = types[whole_a], types[whole_b]
    if left and right:
        terms = math.prod(whole_b.static_shape[axis] for axis in op.summed(1, whole_b.ndim))
        largest_sum = terms * left.bound * right.bound
        frac_bits = (left * right).frac_bits
        if largest_sum < 2**31:
            codes = ops.Encode("float64")(in_float64(a, b), frac_bits)
            sums = SUM(ops.switch(ops.isnan(codes), 0, codes).astype("int32"))
            # An int32 has no NaN, so one in an operand spoils the whole result.
            is_spoilt = MAX(ops.isnan(a).any() | ops.isnan(b).any())
            return ops.switch(is_spoilt, math.nan, ops.Decode(y.dtype)(sums, frac_bits))
        if exact and largest_sum > 2**53 and terms <= 2**20:
            products = ops.limb_products(in_float64, _limbs(a, left), _limbs(b, right))
            sums = ops.JoinLimbs(y.dtype)(*map(SUM, products))
            return ops.Decode(y.dtype)(sums, frac_bits)
    return SUM(in_float64(a, b)).astype(y.dtype) if exact else SUM(op(*parts))


def _limbs(x: Variable, type: FixedPointType) -> list[Variable]:
    """The high and the low halves of the codes of `x`.

    Rounding them changes nothing. It tells the fixed-point analysis that they are whole numbers.
    """
    codes = ops.Encode("float64")(x.astype("float64"), type.frac_bits)
    return [ops.quantize(limb, Fixed(18, 0)) for limb in ops.limbs(codes)]
