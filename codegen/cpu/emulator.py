"""Running kernels without compiling them, to the same bits.

NumPy does IEEE arithmetic as kernels do. It has other math functions and no fused multiply-add,
so those come from a few small kernels that serve every shape.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from symfx.graph import Variable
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
)
from symfx.ir.scalar import Argument, Bitcast, Const, Convert, Operation, Scalar, const
from symfx.util.dtypes import Array
from symfx.util.memory import address_of

from ..emitter import KernelSource, Parameter
from ..kernel import Kernel
from .emitter import CpuEmitter
from .loader import load_kernels
from .matmul import CpuMatmul
from .pool import ENTRY

PRODUCT = """\
for i in range(start, stop):
    for k in range(depth):
        for j in range(width):
            sums[i * width + j] = multiply_add(sums[i * width + j], a[i * depth + k], b[k * width + j])"""


@functools.cache
def _compiled(body: str, dtype: str, arrays: tuple[str, ...], numbers: tuple[str, ...]) -> Any:
    parameters = [Parameter(name, dtype, None) for name in arrays]  # type: ignore[arg-type]
    parameters += [Parameter(name, None, 0) for name in numbers]
    return ENTRY(
        *load_kernels([KernelSource(parameters, ["begin()", *body.splitlines()], 1, 0, "")])
    )


def _call(body: str, count: int, arrays: Mapping[str, Array], **numbers: int) -> None:
    """The first of `arrays` is written."""
    packed = [np.ascontiguousarray(array) for array in arrays.values()]
    slots = np.array([*map(address_of, packed), *numbers.values()], "int64")
    indices = np.arange(len(slots))
    entry = _compiled(body, packed[0].dtype.name, tuple(arrays), tuple(numbers))
    entry(0, count, 0, address_of(slots), address_of(indices))


def _libm(name: str, *operands: Array) -> Array:
    inputs = dict(zip("ab", np.broadcast_arrays(*operands), strict=False))
    result = np.empty(inputs["a"].shape, inputs["a"].dtype)
    body = f"for i in range(stop):\n    y[i] = {name}({', '.join(f'{x}[i]' for x in inputs)})"
    _call(body, result.size, {"y": result, **inputs})
    return result


def _multiply(a: Array, b: Array, depth: int, dtype: str) -> Array:
    """Of two stacks of matrices, adding the terms in passes of `depth` as a tile does."""
    if a.dtype.kind != "f":
        return (a.astype("int64") @ b.astype("int64")).astype(dtype)
    result = np.empty((*a.shape[:-1], b.shape[-1]), dtype)
    for at, base in itertools.product(np.ndindex(a.shape[:-2]), range(0, a.shape[-1], depth)):
        left, right = a[at][:, base : base + depth], b[at][base : base + depth]
        sums = np.zeros(result.shape[-2:], dtype)
        _call(
            PRODUCT,
            len(left),
            dict(sums=sums, a=left, b=right),
            depth=len(right),
            width=b.shape[-1],
        )
        result[at] = result[at] + sums if base else sums
    return result


def _operate(operation: Operation, operands: list[Array]) -> Any:
    """Apply an operation to the values of its operands."""
    if operation.opcode == "power_of_two":
        (exponent,) = operands
        return power_of_two(const(exponent, exponent.dtype.name), operation.dtype).evaluated()
    if operation.opcode in scalar.LIBM:
        return _libm(operation.opcode, *operands)
    return scalar.NUMPY[operation.opcode](*operands)


class Iterations:
    """The values of expressions for all iterations of some loops. Inner loops add axes in front."""

    def __init__(self, emulator: Emulator, known: dict[Scalar, Any], shape: Sequence[int]) -> None:
        self.emulator, self.known, self.shape = emulator, known, tuple(shape)

    def within(self, loops: Sequence[Scalar]) -> Iterations:
        known, shape = dict(self.known), self.shape
        for loop in reversed(loops):
            known[loop] = np.arange(extent(loop)).reshape(-1, *[1] * len(shape))
            shape = (extent(loop), *shape)
        return Iterations(self.emulator, known, shape)

    def at(self, values: Mapping[Scalar, Any]) -> Iterations:
        return Iterations(self.emulator, self.known | dict(values), self.shape)

    def full(self, value: Scalar) -> Array:
        return np.broadcast_to(self[value], self.shape)

    def __getitem__(self, root: Scalar) -> Array:
        pending = [root]
        while pending:
            if (value := pending.pop()) in self.known:
                continue
            args = () if isinstance(value, (Fold, Matmul)) else value.operands
            if missing := [arg for arg in args if arg not in self.known]:
                pending += [value, *missing]
            else:
                result = self._compute(value)
                self.known[value] = np.asarray(result).astype(value.dtype, copy=False)
        return self.known[root]

    def _compute(self, value: Scalar) -> Any:
        """The values of an expression whose operands are known. The caller converts their dtype."""
        known = self.known
        match value:
            case Operation():
                return _operate(value, [known[operand] for operand in value.operands])
            case Const() | Argument():
                return value.value
            case Affine():
                terms = (known[atom] * int(factor) for atom, factor in value.terms.items())
                return value.offset + sum(terms)
            case Load():
                return self.emulator.memory[value.buffer][known[value.address]]
            case Quotient():
                return known[value.dividend] // int(value.divisor)
            case Bounded() | Convert():
                return known[value.operand]
            case Bitcast():
                return known[value.operand].view(value.dtype)
            case Fold():
                return self._fold(value)
            case Matmul():
                return self._product(value)
        raise AssertionError(f"no loop has bound this {type(value).__name__}")

    def _fold(self, value: Fold) -> Array:
        term, kind, over = value.term, value.kind, value.loops
        total = np.broadcast_to(neutral(kind, value.dtype).evaluated(), self.shape)
        if kind == RECURRENCE:
            own = value.running_totals
            for position in np.ndindex(*map(extent, over)):
                now = dict(zip(over, map(np.asarray, position), strict=True))
                total = self.at(now | dict.fromkeys(own, total))[term]
            return total
        terms = self.within(over).full(term).reshape(-1, *self.shape)
        if kind in ("sum", "prod"):  # `accumulate` takes the terms one by one
            ufunc = np.add if kind == "sum" else np.multiply
            return ufunc.accumulate(np.concatenate([total[None], terms]), 0, value.dtype)[-1]
        best = terms.max(0) if kind == "max" else terms.min(0)
        first = np.take_along_axis(terms, (terms == best).argmax(0)[None], 0)[0]  # as 0 and -0 tie
        return np.where(best == best, first, best)

    def _product(self, value: Matmul) -> Array:
        inner = self.within(value.loops)
        a, b = (np.moveaxis(inner.full(x), 0, -1) for x in (value.lhs, value.rhs))
        return _multiply(
            a[..., 0, :], b[..., 0, :, :].swapaxes(-1, -2), self.emulator.depth, value.dtype
        )


class Emulator:
    """Of one kernel. `memory` has each buffer as a flat array."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.memory = kernel, dict[Variable, Array]()
        self.depth = CpuMatmul(CpuEmitter(kernel), 1).depth if kernel.is_matmul else 0

    @property
    def passes(self) -> int:
        """How often NumPy goes through the kernel's expressions."""
        in_order = (
            isinstance(self.kernel.main_reduction, Fold)
            and self.kernel.main_reduction.kind == RECURRENCE
        )
        return math.prod(map(extent, self.kernel.inner_loops if in_order else self.kernel.serial))

    def run(self, memory: dict[Variable, Array]) -> None:
        kernel, self.memory = self.kernel, memory
        if kernel.gate is not None and memory[kernel.gate][0]:
            return
        outer = Iterations(self, {}, ()).within(kernel.axes)
        for position in np.ndindex(*map(extent, kernel.serial)):
            iterations = outer.at(dict(zip(kernel.serial, map(np.asarray, position), strict=True)))
            stores = [
                (s, iterations.full(s.address), iterations.full(s.value)) for s in kernel.stores
            ]
            terms = [
                iterations.full(side_reduction.value) for side_reduction in kernel.side_reductions
            ]
            for store, address, value in stores:
                target = memory[store.buffer]
                target[address] = target[address] + value if store.add else value
            for side_reduction, term in zip(kernel.side_reductions, terms, strict=True):
                total = memory[side_reduction.buffer].view(
                    "int64" if side_reduction.counts else "int32"
                )
                total[0] = (
                    total[0] + term.sum() if side_reduction.counts else max(total[0], term.max())
                )
        self.memory = {}
