"""Combining the ranks' parts of a sum, before anything rounds it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from symfx import ops
from symfx.formats import Fixed
from symfx.graph import Apply, Variable
from symfx.passes.fixed_point_analysis import Grid, Grids
from symfx.util.dtypes import FLOATS

SUM, MAX = ops.Exchange("sum"), ops.Exchange("max")


def combined(
    node: Apply, parts: list[Variable], grids: Grids, exact: bool
) -> Sequence[Variable] | None:
    """The outputs, from this rank's parts of the inputs. None if they cannot be `exact` so."""
    op, y = node.op, node.outputs[0]
    if isinstance(op, ops.Contraction):
        return [_product(node, op, parts, grids, exact)]
    if isinstance(op, ops.Overflow):
        over, half, peak = op(*parts)
        return [SUM(over), SUM(half), MAX(peak)]
    if isinstance(op, ops.Peak):
        return [MAX(op(*parts))]
    assert isinstance(op, ops.Reduce)
    if exact and op.kind in ("sum", "prod") and y.dtype in FLOATS:
        grid = grids[node.inputs[0]]
        if op.kind == "prod" or grid is None or grid.bound * op.terms(node) > 2**53:
            return None
    return [ops.Exchange(op.kind)(replace(op, dtype=op.accumulator)(*parts)).astype(y.dtype)]


def _product(
    node: Apply, op: ops.Contraction, parts: list[Variable], grids: Grids, exact: bool
) -> Variable:
    """Only whole shapes decide the form of the sums, so that all ranks choose alike."""
    (a, b, *shape), (y,), whole = parts, node.outputs, node.inputs[1]
    left, right = grids[node.inputs[0]], grids[whole]
    terms = math.prod(whole.extents[axis] for axis in op.summed(1, whole.ndim))

    def wide(a: Variable, b: Variable) -> Variable:
        return op(a.astype("float64"), b.astype("float64"), *shape)

    if left and right and y.dtype in FLOATS:
        largest, frac_bits = terms * left.bound * right.bound, (left * right).frac_bits
        if largest < 2**31:  # an int32 has no NaN, so one in an operand spoils the whole result
            codes = ops.Encode("float64")(wide(a, b), frac_bits)
            sums = SUM(ops.switch(ops.isnan(codes), 0, codes).astype("int32"))
            spoilt = MAX(ops.isnan(a).any() | ops.isnan(b).any())
            return ops.switch(spoilt, math.nan, ops.Decode(y.dtype)(sums, frac_bits))
        if exact and largest > 2**53 and terms <= 2**20:
            products = ops.limb_products(wide, _limbs(a, left), _limbs(b, right))
            return ops.Decode(y.dtype)(ops.JoinLimbs(y.dtype)(*map(SUM, products)), frac_bits)
    return SUM(wide(a, b)).astype(y.dtype) if exact and y.dtype in FLOATS else SUM(op(*parts))


def _limbs(x: Variable, grid: Grid) -> list[Variable]:
    """The rounding changes nothing. It tells the format analysis that they are whole numbers."""
    codes = ops.Encode("float64")(x.astype("float64"), grid.frac_bits)
    return [ops.quantize(limb, Fixed(18, 0)) for limb in ops.limbs(codes)]
