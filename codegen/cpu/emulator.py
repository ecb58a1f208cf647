"""Running kernels without compiling them, to the same bits.

NumPy does IEEE arithmetic as kernels do. It has other math functions and no fused multiply-add,
so those come from a few small kernels that serve every shape.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from symfx.graph import TensorType, Variable
from symfx.ir import scalar
from symfx.ir.elementary import power_of_two
from symfx.ir.index import (
    RECURRENCE,
    Affine,
    Bounded,
    Fold,
    Load,
    Matmul,
    Quotient,
    extent,
    neutral,
    trip_count,
)
from symfx.ir.scalar import Argument, Bitcast, Const, Convert, Operation, Scalar, const
from symfx.util.dtypes import Array
from symfx.util.memory import address_of
from symfx.util.traced import current

from ..emitter import ZERO, CodeWriter, KernelSource
from ..kernel import Kernel
from ..syntax import Assign, Call, Name, Parameter, VectorFor
from .blocking import depth_of
from .emitter import START, STOP
from .host import register_lanes
from .loader import load_kernels
from .pool import ENTRY


def passes_of(kernel: Kernel) -> int:
    """How often NumPy goes through a kernel's expressions."""
    fold = kernel.main_reduction
    if isinstance(fold, Fold) and fold.kind == RECURRENCE:
        return trip_count(fold.loops)
    return trip_count(kernel.serial)


class Emulator:
    """Runs one kernel with NumPy, all of its independent iterations at once."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._depth = current(depth_of(kernel)) if kernel.is_matmul else 0

    def run(self, memory: Mapping[Variable, Array]) -> None:
        """Run the kernel on `memory`, which has each buffer as a flat array."""
        kernel = self.kernel
        if kernel.gate is not None and memory[kernel.gate][0]:
            return
        independent = Iterations(memory, self._depth, known={}, shape=()).within(kernel.axes)
        for counters in _one_by_one(kernel.serial):
            self._epilogue(independent.given(counters), memory)

    def _epilogue(self, iterations: Iterations, memory: Mapping[Variable, Array]) -> None:
        """Compute every value, and only then store and count them."""
        kernel = self.kernel
        stores = [
            (store, iterations.full(store.address), iterations.full(store.value))
            for store in kernel.stores
        ]
        terms = [iterations.full(reduction.value) for reduction in kernel.side_reductions]
        for store, address, value in stores:
            target = memory[store.buffer]
            target[address] = target[address] + value if store.add else value
        for reduction, term in zip(kernel.side_reductions, terms, strict=True):
            total = memory[reduction.buffer].view(reduction.total_dtype)
            total[0] = total[0] + term.sum() if reduction.is_count else max(total[0], term.max())


@dataclass
class Iterations:
    """The values of expressions in all iterations of some loops, as arrays that broadcast to `shape`.

    Inner loops add axes in front, so the values from outer ones still broadcast.
    """

    memory: Mapping[Variable, Array]
    depth: int
    """The terms in one pass of the compiled product, which decide how its sums are rounded."""
    known: dict[Scalar, Array]
    shape: tuple[int, ...]

    def within(self, loops: Sequence[Scalar]) -> Iterations:
        """Enter further loops."""
        known = dict(self.known)
        shape = self.shape
        for loop in reversed(loops):
            known[loop] = np.arange(extent(loop)).reshape(-1, *(1 for _ in shape))
            shape = (extent(loop), *shape)
        return Iterations(self.memory, self.depth, known, shape)

    def given(self, values: dict[Scalar, Array]) -> Iterations:
        """Bind further free variables."""
        return Iterations(self.memory, self.depth, self.known | values, self.shape)

    def full(self, value: Scalar) -> Array:
        """The values of an expression, with an element for every iteration."""
        return np.broadcast_to(self[value], self.shape)

    def __getitem__(self, root: Scalar) -> Array:
        pending = [root]
        while pending:
            value = pending.pop()
            if value in self.known:
                continue
            # A reduction computes its operands itself, within its loops.
            operands = () if isinstance(value, (Fold, Matmul)) else value.operands
            missing = [operand for operand in operands if operand not in self.known]
            if missing:
                pending += [value, *missing]
            else:
                self.known[value] = np.asarray(self._compute(value)).astype(value.dtype, copy=False)
        return self.known[root]

    def _compute(self, value: Scalar) -> ArrayLike:
        """The values of an expression whose operands are known. The caller converts their dtype."""
        known = self.known
        match value:
            case Operation():
                return _operate(value, [known[operand] for operand in value.operands])
            case Const() | Argument():
                return value.value
            case Affine():
                terms = (known[atom] * int(factor) for atom, factor in value.terms.items())
                return int(value.offset) + sum(terms)
            case Load():
                return self.memory[value.buffer][known[value.address]]
            case Quotient():
                return known[value.dividend] // int(value.divisor)
            case Bounded() | Convert():
                return known[value.operand]
            case Bitcast():
                return known[value.operand].view(value.dtype)
            case Fold():
                return self._fold(value)
            case Matmul():
                return self._matmul(value)
        raise AssertionError(f"no loop has bound this {type(value).__name__}")

    def _fold(self, fold: Fold) -> Array:
        """Reduce the terms one by one, as a kernel with `ordered` does."""
        total: Array = np.broadcast_to(neutral(fold.kind, fold.dtype).evaluated(), self.shape)
        if fold.kind == RECURRENCE:
            placeholders = fold.running_totals
            for counters in _one_by_one(fold.loops):
                total = self.given(counters | dict.fromkeys(placeholders, total))[fold.term]
            return total

        terms = self.within(fold.loops).full(fold.term).reshape(-1, *self.shape)
        if fold.kind in ("sum", "prod"):  # Unlike `reduce`, `accumulate` keeps their order.
            ufunc = np.add if fold.kind == "sum" else np.multiply
            totals = ufunc.accumulate(np.concatenate([total[None], terms]), 0, fold.dtype)
            return np.asarray(totals[-1])
        # A kernel keeps the first of equal extremes, which matters since 0 and -0 are equal.
        best = terms.max(0) if fold.kind == "max" else terms.min(0)
        first = np.take_along_axis(terms, (terms == best).argmax(0)[None], 0)[0]
        return np.asarray(np.where(best == best, first, best))  # A NaN equals none of the terms.

    def _matmul(self, matmul: Matmul) -> Array:
        inner = self.within(matmul.loops)
        # Both have the axes (*stack, row, column, term), and are constant along one of them.
        lhs = np.moveaxis(inner.full(matmul.lhs), 0, -1)
        rhs = np.moveaxis(inner.full(matmul.rhs), 0, -1)
        a, b = lhs[..., 0, :], rhs[..., 0, :, :].swapaxes(-1, -2)
        if matmul.instruction == "bfloat16":  # It takes the later term of each pair first.
            order = np.minimum(np.arange(a.shape[-1]) ^ 1, a.shape[-1] - 1)
            a, b = a[..., order], b[..., order, :]
        return _multiply(a, b, self.depth, matmul.dtype)


def _one_by_one(loops: Sequence[Scalar]) -> Iterator[dict[Scalar, Array]]:
    """Yield the counters of nested loops, for each iteration in order."""
    for position in np.ndindex(*map(extent, loops)):
        yield dict(zip(loops, map(np.asarray, position), strict=True))


def _operate(operation: Operation, operands: list[Array]) -> Array:
    """Apply an operation to the values of its operands."""
    if operation.opcode == "power_of_two":
        (exponent,) = operands
        return power_of_two(const(exponent, exponent.dtype.name), operation.dtype).evaluated()
    if operation.opcode in scalar.LIBM:
        return _libm(operation.opcode, *operands)
    return np.asarray(scalar.NUMPY[operation.opcode](*operands))


def _libm(name: str, *operands: Array) -> Array:
    """Apply a function of the math library that compiled kernels call."""
    inputs = np.broadcast_arrays(*operands)
    result = np.empty(inputs[0].shape, inputs[0].dtype)
    _call(_libm_kernel(name, len(inputs), result.dtype.name), result.size, [result, *inputs])
    return result


def _multiply(a: Array, b: Array, depth: int, dtype: str) -> Array:
    """Multiply two stacks of matrices, adding the terms in passes of `depth` as a tile does."""
    if a.dtype.kind != "f":
        return np.asarray(a.astype("int64") @ b.astype("int64")).astype(dtype)
    *stack, rows, terms = a.shape
    columns = b.shape[-1]
    result = np.empty((*stack, rows, columns), dtype)
    for at in np.ndindex(*stack):
        for base in range(0, terms, depth):
            left = a[at][:, base : base + depth]
            right = b[at][base : base + depth]
            sums = np.zeros((rows, columns), dtype)
            _call(_product_kernel(dtype), rows, [sums, left, right], len(right), columns)
            result[at] = result[at] + sums if base else sums
    return result


def _call(entry: Callable[..., None], units: int, arrays: Sequence[Array], *numbers: int) -> None:
    """Run a small kernel. It writes the first of `arrays`, which must be contiguous."""
    packed = [np.ascontiguousarray(array) for array in arrays]
    slots = np.array([*map(address_of, packed), *numbers], "int64")
    indices = np.arange(len(slots))
    entry(0, units, 0, address_of(slots), address_of(indices))


def _arrays(code: CodeWriter, names: str, dtype: str) -> list[Name]:
    """Give a small kernel a parameter for an array of each name."""
    any_buffer = TensorType(dtype, [None])()
    code.parameters += [Parameter(name, dtype, any_buffer) for name in names]
    return [Name(name, dtype) for name in names]


def _compiled(code: CodeWriter) -> Callable[..., None]:
    source = KernelSource(code.parameters, code.scopes[0].body, units=1, scratch=0, label="")
    (address,) = load_kernels([source])
    return ENTRY(address)


@functools.cache
def _libm_kernel(name: str, arity: int, dtype: str) -> Callable[..., None]:
    code = CodeWriter()
    y, *inputs = _arrays(code, "yab"[: 1 + arity], dtype)
    with code.loop("i", STOP, START) as i:
        code.add(Assign(y[i], Call(name, tuple(x[i] for x in inputs), dtype)))
    return _compiled(code)


@functools.cache
def _product_kernel(dtype: str) -> Callable[..., None]:
    code = CodeWriter()
    y, a, b = _arrays(code, "yab", dtype)
    depth, width = code.argument("depth"), code.argument("width")
    j = Name("j", "int64")
    with code.loop("i", STOP, START) as i, code.loop("k", depth) as k:
        total = y[i * width + j]
        step = Assign(
            total, Call("multiply_add", (total, a[i * depth + k], b[k * width + j]), dtype)
        )
        code.add(VectorFor(j, ZERO, width, register_lanes(), has_rest=True, body=[step]))
    return _compiled(code)
