"""Products and sums of values that lie on grids become products and sums of their codes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from symfx import ops
from symfx.codegen import Concrete, Guard
from symfx.graph import Apply, Constant, Variable, operands, producer, toposort
from symfx.graph.rewrite import merging, remake
from symfx.ir.index import Summing, is_long
from symfx.passes.fixed_point_analysis import Grid, Grids
from symfx.util.dtypes import FLOATS, HALF, NO_CODE, POISON


class Container(NamedTuple):
    """How a target multiplies codes."""

    largest: int  # code
    exact_sums: int  # the largest sum that its accumulator holds exactly
    least_span: int  # the fewest terms that it is worth, or possible, to add between two flushes


CONTAINERS = {
    "int16": Container(2**15 - 1, 2**31 - 1, 32),
    HALF: Container(2**11, 2**24 - 2**11, 16),
}


class Narrowing:
    """`container` is a key of CONTAINERS, or None. If `exact`, no product rounds before its end."""

    def __init__(self, grids: Grids, container: str | None, exact: bool) -> None:
        self.grids, self.container, self.exact = grids, container, exact
        self.codes: dict[tuple[Variable, str], Variable] = {}
        self.guards: list[Guard] = []
        self.masks: set[Variable] = set()

    def _grid(self, x: Variable) -> Grid:
        """Of a value that is about to be encoded."""
        grid = self.grids[x]
        assert grid is not None
        self.masks |= grid.masks
        return grid

    @staticmethod
    def _copies(x: Variable) -> list[Apply]:
        """The nodes that only move elements on the way to `x`, last first."""
        nodes = []
        while isinstance(op := producer(x), ops.Primitive) and x.owner is not None:
            whole = op.is_view and math.prod(operands(x)[0].extents) <= math.prod(x.extents)
            if not (whole or isinstance(op, (ops.Pad, ops.Contiguous))):
                break
            nodes.append(x.owner)
            x = operands(x)[0]
        return nodes

    def _source(self, x: Variable) -> Variable:
        return copies[-1].inputs[0] if (copies := self._copies(x)) else x

    def encode(self, x: Variable, dtype: str) -> Variable:
        """As early as possible, so that copies move codes, and products share them."""
        source = self._source(x)
        if (source, dtype) not in self.codes:
            value = source if source.dtype in FLOATS else source.astype("float32")
            self.codes[source, dtype] = ops.Encode(dtype)(value, self._grid(source).frac_bits)
            if dtype == "int16" and source.dtype in FLOATS:
                self.guards.append(Guard(ops.eq(self.codes[source, dtype], NO_CODE), None, "codes"))
        codes = self.codes[source, dtype]
        for node in reversed(self._copies(x)):
            (codes,) = remake(node, [codes, *node.inputs[1:]])
        return codes

    def product(self, node: Apply) -> Variable:
        (a, b), (y,) = node.inputs, node.outputs
        left, right, terms = self.grids[a], self.grids[b], a.extents[-1]
        if y.dtype not in FLOATS or not (terms and math.prod(y.extents)):
            return y
        if left is None or right is None:
            return self._in_float64(node) if self.exact else y
        largest, frac_bits = max(1, left.bound * right.bound), (left * right).frac_bits
        if (op := self._code_dot(node, max(left.bound, right.bound), largest)) and self.container:
            sums = op(self.encode(a, self.container), self.encode(b, self.container))
        elif not self.exact:
            return y
        elif terms * largest <= 2**53:
            sums = ops.Dot()(self.encode(a, "float64"), self.encode(b, "float64"))
        elif terms <= 2**20:
            limbs = (ops.limbs(self.encode(x, "float64")) for x in (a, b))
            sums = ops.JoinLimbs(y.dtype)(*ops.limb_products(ops.Dot(), *limbs))
        else:
            return self._in_float64(node)
        return ops.Decode(y.dtype)(sums, frac_bits)

    def _code_dot(self, node: Apply, bound: int, largest: int) -> ops.CodeDot | None:
        if self.container is None or ops.Dot.is_thin(node):
            return None
        limits, terms = CONTAINERS[self.container], node.inputs[0].extents[-1]
        single, span = node.outputs[0].dtype == "float32", limits.exact_sums // largest
        if bound > limits.largest:
            return None
        if self.container == HALF and (terms <= span or (single and not self.exact)):
            return ops.CodeDot("float32", Summing(terms))
        if span < min(terms, limits.least_span):
            return None
        if self.container == HALF:  # the carries are float32 too
            return (
                ops.CodeDot("float32", Summing(span))
                if single and terms * largest < 2**35
                else None
            )
        pads = [n for n in self._copies(node.inputs[0]) if isinstance(n.op, ops.Pad)]
        sparse = any(n.inputs[0].extents != n.outputs[0].extents for n in pads)
        return ops.CodeDot("int32" if terms * largest < 2**31 else "int64", Summing(span, sparse))

    def _in_float64(self, node: Apply) -> Variable:
        warnings.warn(
            f"the product created at {node.origin} cannot be exact, and runs in float64: an operand "
            "is not fixed point of at most 32 bits. Raw data needs Precision(inputs=...), and "
            "dropout may rescale only by a power of two",
            RuntimeWarning,
            stacklevel=1,
        )
        return in_float64(node, node.inputs)[0]

    def sum(self, node: Apply) -> Variable:
        """Float64 would give the same result. This saves storing floats, or a GPU's slow float64."""
        op, (x,), (y,) = node.op, node.inputs, node.outputs
        assert isinstance(op, ops.Reduce)
        grid, terms = self.grids[x], op.terms(node)
        if grid is None or self.container is None or not {x.dtype, y.dtype} <= set(FLOATS):
            return y
        has_codes = (self._source(x), self.container) in self.codes
        if self.container == "int16" and has_codes and is_long(terms):
            dtype = "int32" if terms * grid.bound < 2**31 else "int64"
            sums = self.encode(x, "int16").sum(op.axes, dtype)
            return ops.Decode(y.dtype)(sums, grid.frac_bits)
        if self.container == HALF and terms < 2**22 and terms * grid.bound < POISON // 2:
            frac_bits = self._grid(x).frac_bits
            source = (self.encode(x, HALF), Constant(np.int32(0))) if has_codes else (x, frac_bits)
            sums = ops.Encode("int64")(*source).sum(op.axes)
            return ops.Decode(y.dtype, poisoned=True)(sums, frac_bits)
        return y


def in_float64(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """The visitor that gives NumPy exact products, as far as float64 holds them."""
    if not isinstance(node.op, ops.Contraction) or node.outputs[0].dtype != "float32":
        return remake(node, inputs)
    (y,) = remake(node, [x.astype("float64") for x in inputs[:2]] + inputs[2:])
    return [y.astype("float32")]


def narrow(graph: Concrete, grids: Grids, container: str | None, exact: bool) -> Concrete:
    """The graph with codes, and with guards for all that they assume."""
    narrowing = Narrowing(grids, container, exact)

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        outputs = remake(node, inputs)
        made = outputs[0].owner
        assert made is not None
        grids.visit(made)
        return [narrowing.product(made)] if isinstance(node.op, ops.Dot) else outputs

    def sums(node: Apply) -> Variable:
        is_sum = isinstance(node.op, ops.Reduce) and node.op.kind == "sum"
        return narrowing.sum(node) if is_sum else node.outputs[0]

    graph = graph.rewritten(visit)
    # Sums come second, since they use the codes of any product, earlier or later.
    better = {n.outputs[0]: y for n in toposort(graph.roots) if (y := sums(n)) is not n.outputs[0]}
    masks = [x for x in graph.arguments if x in narrowing.masks]
    guards = [Guard(ops.neq(x, 0) & ops.neq(x, 1), None, "masks") for x in masks]
    graph = replace(graph, guards=[*graph.guards, *narrowing.guards, *guards])
    return graph.substituted(better).rewritten(_thin_products).rewritten(merging())


def _thin_products(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    if type(node.op) is ops.Dot and ops.Dot.is_thin(node):
        return [ops.Dot.as_sum(*inputs)]
    return remake(node, inputs)
