"""What the GPU's templates share. A kernel's function does the work of one block of threads."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from symfx.graph import Variable
from symfx.ir.extent import is_dynamic
from symfx.ir.index import Affine, Load, Quotient, extent, trip_count
from symfx.ir.scalar import Operation, Scalar, find
from symfx.util.dtypes import in_memory

from ..emitter import Emitter, KernelSource, from_memory
from ..kernel import Kernel
from ..memory import padded
from ..printer import text_of
from ..syntax import Name, Verbatim

THREADS = 256
"""The threads of every block, so that any kernels can share a launch."""
WARP = 32
WARPS = THREADS // WARP
LANES = 4
"""How many adjacent elements a thread loads and stores at once."""
TYPICAL = 256
"""Stands for a varying extent wherever a choice would change the source."""


def typical(axes: Sequence[Scalar]) -> int:
    """The number of iterations of nested loops, with `TYPICAL` for each extent that varies."""
    return math.prod(TYPICAL if is_dynamic(n) else n for n in map(extent, axes))


def floor_power_of_two(n: int) -> int:
    """The largest power of two that is at most `n`, and at least 1."""
    return 1 << (max(1, n).bit_length() - 1)


def is_adjacent(address: Scalar, loop: Scalar, count: int) -> bool:
    """Whether each aligned run of `count` iterations visits an aligned run of addresses."""

    def is_steady(value: Scalar) -> bool:
        """Whether a value stays the same throughout each such run."""
        if loop not in value.free:
            return True
        if isinstance(value, Quotient) and value.divisor % count == 0:
            if is_adjacent(value.dividend, loop, count):
                return True
        return value is not loop and all(map(is_steady, value.operands))

    if not isinstance(address, Affine):
        return False
    others = address.terms
    if others.pop(loop, 0) != 1 or address.offset % count:
        return False
    return all(factor % count == 0 and is_steady(atom) for atom, factor in others.items())


def lane_names(name: str, count: int = LANES) -> list[str]:
    """The variables that hold the lanes of a vector."""
    return [f"{name}_{lane}" for lane in range(count)]


def verbatim(text: str, dtype: str = "int64") -> Name:
    """An expression that a template has written as Numba source."""
    return Name(text, dtype)


class CudaEmitter(Emitter):
    """Writes one kernel as a Numba device function, which each thread of a block runs."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        self.shared_bytes = 0
        self.line("thread = int64(cuda.threadIdx.x)")

    def function_of(self, operation: Operation) -> str:
        """A product of floats is a call, since as an operator it could be fused into a sum."""
        is_product = operation.opcode == "mul" and operation.is_float
        return "lone_mul" if is_product else operation.opcode

    def spell(self, value: Scalar | Variable | int) -> str:
        """The source of an expression, which is computed if need be; or of a buffer or a number."""
        if isinstance(value, Variable):
            return self.buffer(value).text
        return text_of(self.value(value) if isinstance(value, Scalar) else self.number(value))

    def line(self, *lines: str) -> None:
        """Append lines of source to the current block."""
        self.add(*map(Verbatim, lines))

    @contextmanager
    def block(self, header: str, names: Mapping[Scalar, str] = {}) -> Iterator[None]:
        """Open an indented block, in which `names` stand for free variables.

        Without a header, it is only a scope for them.
        """
        bound = {value: verbatim(text, value.dtype) for value, text in names.items()}
        with self.nested(Verbatim(header) if header else None, bound):
            yield

    def shared(self, name: str, dtype: str, count: int) -> None:
        """Declare an array in the block's shared memory."""
        self.line(f"{name} = shared_{dtype}({self.shared_bytes})")
        self.shared_bytes += padded(count * np.dtype(dtype).itemsize, 16)

    def has_vectors(self) -> bool:
        """Whether `emit_vector_epilogue` can do the kernel."""
        kernel = self.kernel
        if kernel.serial or not kernel.axes or any(store.add for store in kernel.stores):
            return False
        last = kernel.axes[-1]
        if extent(last) % LANES or is_dynamic(extent(last)):
            return False
        return all(is_adjacent(store.address, last, LANES) for store in kernel.stores)

    def emit_vector_epilogue(self, first: str) -> None:
        """Print the epilogue for `LANES` values of the last axis from `first`, with wide accesses.

        Lanes pass through registers in rotation, so the source holds the scalar code once, and needs
        no indexed array. A main reduction's values are `total_0` and so on.
        """
        kernel = self.kernel
        loads = self._vector_loads()
        inputs: dict[Scalar, str] = {load: self.fresh("read") for load in loads}
        results = [lane_names(self.fresh("result")) for _ in kernel.stores]
        if kernel.main_reduction is not None:
            inputs[kernel.main_reduction] = "total"

        with self.block("", {kernel.axes[-1]: first}):
            for load in loads:
                access = f"{self.spell(load.buffer)}, {self.spell(load.address)}"
                self.line(f"{', '.join(lane_names(inputs[load]))} = load_lanes({access})")
            addresses = [self.spell(store.address) for store in kernel.stores]
        for lanes, store in zip(results, kernel.stores, strict=True):
            self.line(f"{' = '.join(lanes)} = {in_memory(store.value.dtype)}(0)")
        self._rotate_lanes(first, inputs, results)
        for lanes, store, address in zip(results, kernel.stores, addresses, strict=True):
            self.line(f"store_lanes({self.spell(store.buffer)}, {address}, {', '.join(lanes)})")

    def _vector_loads(self) -> list[Load]:
        """The epilogue's loads that can take all their lanes at once."""
        kernel = self.kernel
        skipped = [] if kernel.main_reduction is None else [kernel.main_reduction]
        return [
            load
            for load in find(Load, kernel.values, skipped)
            if load.free.issubset(kernel.axes) and is_adjacent(load.address, kernel.axes[-1], LANES)
        ]

    def _rotate_lanes(
        self, first: str, inputs: dict[Scalar, str], results: list[list[str]]
    ) -> None:
        """Print a loop that takes each input's first lane, and appends a lane to each result."""
        with self.block(f"for lane in range({LANES}):"):
            self.bind(self.kernel.axes[-1], verbatim(f"{first} + lane"))
            for value, name in inputs.items():
                self.bind(
                    value,
                    from_memory(verbatim(f"{name}_0", in_memory(value.dtype)), value.dtype),
                    "t",
                )
            self.emit_side_reductions()
            for lanes, store in zip(results, self.kernel.stores, strict=True):
                new = f"{in_memory(store.value.dtype)}({self.spell(store.value)})"
                self.line(f"{', '.join(lanes)} = {', '.join(lanes[1:])}, {new}")
            for lanes in map(lane_names, inputs.values()):
                self.line(f"{', '.join(lanes[:-1])} = {', '.join(lanes[1:])}")

    def finish(self, blocks: int) -> KernelSource:
        """Finish the side reductions, and return the source."""
        if self.side_totals:
            self._publish_side_reductions()
        source = self.source(blocks, self.shared_bytes)
        if not self._divides_in_32_bits():
            source.text = re.sub(r"\b(quotient|remainder)\(", r"\1_wide(", source.text)
        return source

    def _divides_in_32_bits(self) -> bool:
        """Whether every index that the kernel may divide is small enough for the quick way."""
        kernel = self.kernel
        dividends = [each.extent * each.divisor for each in find(Quotient, kernel.values)]
        return max(kernel.size, trip_count(kernel.inner_loops), *dividends) < 2**31

    def _publish_side_reductions(self) -> None:
        """Combine the threads' totals over each warp, then the block, with at most one atomic each."""
        self.shared("warp_totals", "int32", WARPS * len(self.side_totals))
        for i, (reduction, total) in enumerate(self.side_totals):
            share = "share_sum" if reduction.is_count else "share_max"
            self.line(f"{share}(warp_totals, {i * WARPS}, thread, {total.text})")
        self.line("cuda.syncthreads()")
        for i, (reduction, _) in enumerate(self.side_totals):
            publish = "publish_sum" if reduction.is_count else "publish_max"
            target = self.buffer(reduction.buffer, reduction.total_dtype).text
            self.line(f"{publish}(warp_totals, {i}, thread, {target})")
