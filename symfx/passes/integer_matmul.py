"""Computing products and sums on codes: the integers of fixed point, or the bits of narrow floats.

Widths and ranges stay run-time values. Assumptions let more operands qualify, and a guard tests
each: an argument that was a mask stays one, an int16 code meets no NaN, a block's scale is not
tiny, and a rescaled tensor spans no more than its instruction's float does.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from symfx import ops
from symfx.codegen import Guard, MatmulInstruction, StaticGraph
from symfx.graph import Apply, Constant, Variable, toposort
from symfx.graph.rewrite import remake
from symfx.ir.index import Summing, is_long
from symfx.passes.cse import cse
from symfx.passes.fixed_point_analysis import FixedPointType
from symfx.passes.narrow_operands import NarrowAnalysis, copied_like, copies_before, original_of
from symfx.util.dtypes import FLOATS, HALF, NO_CODE, POISON

NO_SHIFT = Constant(np.int32(0))


def lower_to_integers(
    graph: StaticGraph,
    narrow: NarrowAnalysis,
    instructions: Sequence[MatmulInstruction],
    exact: bool,
) -> StaticGraph:
    """Return the graph with codes, and with guards for all that they assume.

    Without `instructions`, only an `exact` graph changes: there no product rounds before its end.
    """
    lowering = IntegerLowering(narrow, instructions, exact)

    def visit(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        outputs = remake(node, inputs)
        made = outputs[0].owner
        assert made is not None
        narrow.visit(made)
        return [lowering.product(made)] if isinstance(node.op, ops.Dot) else outputs

    graph = graph.rewritten(visit)

    # Sums come second, since they may use the codes of any product, earlier or later.
    sums = {}
    for node in toposort(graph.roots):
        if isinstance(node.op, ops.Reduce) and node.op.kind == "sum":
            if (total := lowering.sum(node)) is not None:
                sums[node.outputs[0]] = total

    masks = [x for x in graph.arguments if x in lowering.masks]
    mask_guards = [Guard(ops.neq(x, 0) & ops.neq(x, 1), None, "masks") for x in masks]
    graph = replace(graph, guards=[*graph.guards, *lowering.guards, *mask_guards])
    return cse(graph.substituted(sums).rewritten(_thin_products))


class IntegerLowering:
    """Rewrites products and sums one by one, and remembers the codes and the assumptions."""

    def __init__(
        self, narrow: NarrowAnalysis, instructions: Sequence[MatmulInstruction], exact: bool
    ) -> None:
        self.narrow = narrow
        self.types = narrow.types
        self.for_codes = [own for own in instructions if own.largest_code]
        self.for_floats = [own for own in instructions if not own.largest_code]
        self.exact = exact
        self.codes: dict[tuple[Variable, str], Variable] = {}
        self.shifts: dict[Variable, Variable] = {}
        self.guards: list[Guard] = []
        self.masks: set[Variable] = set()

    def product(self, node: Apply) -> Variable:
        """What stands for the result of a `Dot`."""
        a, b = node.inputs
        (y,) = node.outputs
        terms = a.static_shape[-1]
        if y.dtype not in FLOATS or not terms or 0 in y.static_shape:
            return y
        left, right = self.types[a], self.types[b]
        if left is None or right is None:
            return _inexact_product(node) if self.exact else self._of_floats(node)
        largest_term = max(1, left.bound * right.bound)
        instruction = self.narrow.instruction_for(a, b, self.for_codes)
        op = instruction and self._code_dot(node, instruction, largest_term)
        if instruction and op:
            sums = op(self.encode(a, instruction.dtype), self.encode(b, instruction.dtype))
        elif not self.exact:
            return self._of_floats(node)
        elif terms * largest_term <= 2**53:
            sums = ops.Dot()(self.encode(a, "float64"), self.encode(b, "float64"))
        elif terms <= 2**20:
            limbs = [ops.limbs(self.encode(x, "float64")) for x in (a, b)]
            sums = ops.JoinLimbs(y.dtype)(*ops.limb_products(ops.Dot(), *limbs))
        else:
            return _inexact_product(node)
        return ops.Decode(y.dtype)(sums, (left * right).frac_bits)

    def _of_floats(self, node: Apply) -> Variable:
        """The product by an instruction for narrow floats, if one holds its operands."""
        a, b = node.inputs
        instruction = self.narrow.instruction_for(a, b, self.for_floats)
        if instruction is None or ops.Dot.is_thin(node):
            return node.outputs[0]
        if instruction.rescales:
            (a, a_shift), (b, b_shift) = (self._rescaled(x, instruction) for x in (a, b))
            return ops.Decode("float32")(_dot_of_bits(a, b, instruction), a_shift + b_shift)
        for x in (a, b):
            self.guards += self.narrow.guards_for(x, instruction)
        if instruction.dtype == HALF:
            a, b = (_bits(x, instruction, NO_SHIFT) for x in (a, b))
            return _dot_of_bits(a, b, instruction)
        product: Variable = ops.NarrowDot(instruction.name)(a, b)
        return product

    def _rescaled(self, x: Variable, instruction: MatmulInstruction) -> tuple[Variable, Variable]:
        """The bits of `x * 2**shift`, and that shift. A guard tests that no value loses a bit."""
        original = original_of(x)
        if original not in self.shifts:
            peak = ops.WholePeak(tuple(range(original.ndim)), finite=True)(original)
            shift = self.shifts[original] = ops.ShiftToTop(instruction.top)(peak)
            bits = _bits(original, instruction, shift)
            back = ops.Encode("float32")(bits, -shift)
            self.guards.append(Guard(ops.neq(back, original) & ~ops.isnan(original), None, "span"))
        return _bits(x, instruction, self.shifts[original]), self.shifts[original]

    def _code_dot(
        self, node: Apply, instruction: MatmulInstruction, largest_term: int
    ) -> ops.CodeDot | None:
        """The op that multiplies codes by an instruction, or None if that does not suit."""
        if ops.Dot.is_thin(node):
            return None
        terms = node.inputs[0].static_shape[-1]
        is_float32 = node.outputs[0].dtype == "float32"
        flush_every = instruction.largest_sum // largest_term
        sums_floats = instruction.sum_dtype == "float32"
        if sums_floats and (terms <= flush_every or (is_float32 and not self.exact)):
            return ops.CodeDot("float32", Summing(terms, instruction=instruction.name))
        if flush_every < instruction.least_flush_every and flush_every < terms:
            return None
        if sums_floats:  # Its second accumulator is a float32 too.
            fits = is_float32 and terms * largest_term < 2**35
            how = Summing(flush_every, instruction=instruction.name)
            return ops.CodeDot("float32", how) if fits else None
        is_padded = any(
            isinstance(copy.op, ops.Pad)
            and copy.inputs[0].static_shape != copy.outputs[0].static_shape
            for copy in copies_before(node.inputs[0])
        )
        dtype = "int32" if terms * largest_term < 2**31 else "int64"
        return ops.CodeDot(dtype, Summing(flush_every, is_padded, instruction.name))

    def sum(self, node: Apply) -> Variable | None:
        """The result of a sum from codes, or None to leave it.

        Float64 gives the same result. Codes save storing the floats, or a GPU's slow float64.
        """
        op = node.op
        assert isinstance(op, ops.Reduce)
        (x,), (y,) = node.inputs, node.outputs
        type, terms = self.types[x], op.terms(node)
        if type is None or not self.for_codes or not {x.dtype, y.dtype} <= set(FLOATS):
            return None
        dtype = self.for_codes[0].dtype
        has_codes = (original_of(x), dtype) in self.codes
        if dtype == "int16" and has_codes and is_long(terms):
            sum_dtype = "int32" if terms * type.bound < 2**31 else "int64"
            sums = self.encode(x, dtype).sum(op.axes, sum_dtype)
            return ops.Decode(y.dtype)(sums, type.frac_bits)
        if dtype == HALF and terms < 2**22 and terms * type.bound < POISON // 2:
            frac_bits = self._rely_on(x).frac_bits
            if has_codes:
                codes = ops.Encode("int64")(self.encode(x, HALF), Constant(np.int32(0)))
            else:
                codes = ops.Encode("int64")(x, frac_bits)
            return ops.Decode(y.dtype, poisoned=True)(codes.sum(op.axes), frac_bits)
        return None

    def encode(self, x: Variable, dtype: str) -> Variable:
        """The codes of `x`. They are made before any copy, so that products can share them."""
        original = original_of(x)
        if (original, dtype) not in self.codes:
            is_float = original.dtype in FLOATS
            value = original if is_float else original.astype("float32")
            codes = ops.Encode(dtype)(value, self._rely_on(original).frac_bits)
            self.codes[original, dtype] = codes
            if dtype == "int16" and is_float:
                self.guards.append(Guard(ops.eq(codes, NO_CODE), None, "codes"))
        return copied_like(x, self.codes[original, dtype])

    def _rely_on(self, x: Variable) -> FixedPointType:
        """The type of a value that is about to be encoded. Its masks will need guards."""
        type = self.types[x]
        assert type is not None
        self.masks |= type.masks
        return type


def _bits(x: Variable, instruction: MatmulInstruction, shift: Variable) -> Variable:
    """The bits of `x * 2**shift` in an instruction's float, which are made before any copy."""
    encode = ops.Encode(HALF if instruction.name == "float16" else instruction.name)
    return copied_like(x, encode(original_of(x), shift))


def _dot_of_bits(a: Variable, b: Variable, instruction: MatmulInstruction) -> Variable:
    how = Summing(a.static_shape[-1], instruction=instruction.name)
    product: Variable = ops.CodeDot(instruction.sum_dtype, how, are_whole=False)(a, b)
    return product


def _inexact_product(node: Apply) -> Variable:
    warnings.warn(
        f"the product created at {node.origin} cannot be exact, and runs in float64: an operand "
        "is not fixed point of at most 32 bits. Raw data needs Precision(inputs=...), and "
        "dropout may rescale only by a power of two",
        RuntimeWarning,
        stacklevel=1,
    )
    return in_float64(node, node.inputs)[0]


def in_float64(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """The visitor that gives NumPy exact products, as far as float64 holds them."""
    if not isinstance(node.op, ops.Contraction) or node.outputs[0].dtype != "float32":
        return remake(node, inputs)
    (y,) = remake(node, [x.astype("float64") for x in inputs[:2]] + inputs[2:])
    return [y.astype("float32")]


def _thin_products(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """The visitor that writes a product as a sum if it would waste a tile."""
    if type(node.op) is ops.Dot and ops.Dot.is_thin(node):
        return [ops.Dot.as_sum(*inputs)]
    return remake(node, inputs)
