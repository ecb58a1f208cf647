"""What the GPU's templates share. A routine does the work of one block of threads."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from symfx.ir.extent import DynamicDim
from symfx.ir.index import Affine, Index, Load, Quotient, extent
from symfx.ir.scalar import Scalar, find

from ..emitter import Emitter, KernelSource
from ..kernel import Kernel
from ..memory import padded

THREADS = 256  # in every block, so that any routines can share a launch
WARPS = THREADS // 32
LANES = 4  # adjacent elements that a thread loads and stores at once
TYPICAL = 256  # stands for a varying extent wherever a choice would change the source


def typical(axes: Sequence[Scalar]) -> int:
    return math.prod(TYPICAL if isinstance(n, DynamicDim) else n for n in map(extent, axes))


def is_adjacent(address: Scalar, loop: Scalar, count: int) -> bool:
    """Whether each aligned run of `count` iterations visits an aligned run of addresses."""

    def is_steady(value: Scalar) -> bool:
        if isinstance(value, Quotient) and value.divisor % count == 0:
            if is_adjacent(value.dividend, loop, count):
                return True
        return loop not in value.free or (value is not loop and all(map(is_steady, value.operands)))

    if not isinstance(address, Affine):
        return False
    index = Index.of(address)
    others = [(atom, factor) for atom, factor in index.terms.items() if atom is not loop]
    aligned = all(factor % count == 0 and is_steady(atom) for atom, factor in others)
    return index.terms.get(loop) == 1 and index.offset % count == 0 and aligned


def _lanes(name: str) -> list[str]:
    return [f"{name}_{lane}" for lane in range(LANES)]


class CudaEmitter(Emitter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel, calls=["mul"])
        self.shared_bytes = 0
        self.line("thread = int64(cuda.threadIdx.x)")

    def shared(self, name: str, dtype: str, count: int) -> None:
        self.line(f"{name} = shared_{dtype}({self.shared_bytes})")
        self.shared_bytes += padded(count * np.dtype(dtype).itemsize, 16)

    def has_vectors(self) -> bool:
        """Whether `emit_vector_epilogue` can do the kernel."""
        kernel = self.kernel
        if kernel.serial or not kernel.axes or any(store.add for store in kernel.stores):
            return False
        n = extent(kernel.axes[-1])
        stores = all(is_adjacent(s.address, kernel.axes[-1], LANES) for s in kernel.stores)
        return stores and n % LANES == 0 and not isinstance(n, DynamicDim)

    def emit_vector_epilogue(self, first: str) -> None:
        """The effects for `LANES` values of the last axis from `first`, with wide loads and stores.

        Lanes pass through registers in rotation, so the source holds the scalar code once, and needs
        no indexed array. An main_reduction's values are `total_0` and so on.
        """
        kernel, last = self.kernel, self.kernel.axes[-1]
        loads = [
            load
            for load in find(
                Load,
                kernel.values,
                [] if kernel.main_reduction is None else [kernel.main_reduction],
            )
            if load.free <= set(kernel.axes) and is_adjacent(load.address, last, LANES)
        ]
        sources: dict[Scalar, str] = {load: self.fresh("read") for load in loads}
        results = [self.fresh("result") for _ in kernel.stores]
        with self.block("", {last: first}):
            for load in loads:
                name = sources[load]
                access = f"{self.buffer(load.buffer)}, {self.value(load.address)}"
                self.line(f"{', '.join(_lanes(name))} = load_lanes({access})")
            addresses = [self.value(store.address) for store in kernel.stores]
        for name, store in zip(results, kernel.stores, strict=True):
            self.line(
                f"{' = '.join(_lanes(name))} = {store.value.dtype.replace('bool', 'uint8')}(0)"
            )
        sources |= {} if kernel.main_reduction is None else {kernel.main_reduction: "total"}
        with self.block(f"for lane in range({LANES}):"):
            self.bind(last, f"{first} + lane")
            for value, name in sources.items():
                self.bind(value, f"{name}_0" + " != 0" * (value.dtype == "bool"), "t")
            self.emit_side_reductions()
            for name, store in zip(results, kernel.stores, strict=True):
                new = f"{store.value.dtype.replace('bool', 'uint8')}({self.value(store.value)})"
                self.line(f"{', '.join(_lanes(name))} = {', '.join(_lanes(name)[1:])}, {new}")
            for name in sources.values():
                self.line(f"{', '.join(_lanes(name)[:-1])} = {', '.join(_lanes(name)[1:])}")
        for name, store, address in zip(results, kernel.stores, addresses, strict=True):
            self.line(
                f"store_lanes({self.buffer(store.buffer)}, {address}, {', '.join(_lanes(name))})"
            )

    def finish(self, blocks: int) -> KernelSource:
        self._publish_side_reductions()
        kernel, routine = self.kernel, self.routine(blocks, self.shared_bytes)
        dividends = [q.extent * q.divisor for q in find(Quotient, kernel.values)]
        if max(kernel.size, math.prod(map(extent, kernel.inner_loops)), *dividends) < 2**31:
            return routine
        wide = [re.sub(r"\b(quotient|remainder)\(", r"\1_wide(", line) for line in routine.body]
        return routine._replace(body=wide)

    def _publish_side_reductions(self) -> None:
        """They go from registers to a warp, to the block, and to at most one atomic each."""
        tallies = list(enumerate(zip(self.totals, self.kernel.side_reductions, strict=True)))
        if not tallies:
            return
        self.shared("tallies", "int32", WARPS * len(tallies))
        for i, (total, side_reduction) in tallies:
            kind = "sum" if side_reduction.counts else "max"
            self.line(f"share_{kind}(tallies, {i * WARPS}, thread, {total})")
        self.line("cuda.syncthreads()")
        for i, (_, side_reduction) in tallies:
            kind, dtype = ("sum", "int64") if side_reduction.counts else ("max", "int32")
            self.line(
                f"publish_{kind}(tallies, {i}, thread, {self.buffer(side_reduction.buffer, dtype)})"
            )
