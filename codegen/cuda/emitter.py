"""What the GPU's templates share. A kernel's function does the work of one block of threads."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from symfx.graph import Variable
from symfx.ir.extent import is_dynamic
from symfx.ir.index import Affine, Fold, Load, Quotient, extent, trip_count
from symfx.ir.scalar import Operation, Scalar, find
from symfx.util.dtypes import in_memory

from ..emitter import Emitter, KernelSource, from_memory
from ..kernel import Kernel
from ..memory import padded
from ..printer import text_of
from ..syntax import Assign, Name, Verbatim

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

    def has_lanes(self, loop: Scalar) -> bool:
        """Whether a loop's iterations form whole vectors."""
        return not is_dynamic(extent(loop)) and extent(loop) % LANES == 0

    def has_vectors(self) -> bool:
        """Whether `emit_vector_epilogue` can do the kernel, and should."""
        kernel = self.kernel
        if kernel.serial or not kernel.axes or any(store.add for store in kernel.stores):
            return False
        last = kernel.axes[-1]
        if any(last in fold.free for fold in find(Fold, kernel.values, self._main())):
            return False  # A warp's loads within the fold would lie four times as far apart.
        is_wide = all(is_adjacent(store.address, last, LANES) for store in kernel.stores)
        return self.has_lanes(last) and is_wide

    def _main(self) -> list[Scalar]:
        return [] if self.kernel.main_reduction is None else [self.kernel.main_reduction]

    def emit_vector_epilogue(self, first: str) -> None:
        """Print the epilogue for `LANES` values of the last axis from `first`, with wide accesses.

        A main reduction's values are `total_0` and so on.
        """
        kernel = self.kernel
        last = kernel.axes[-1]
        loads = find(Load, kernel.values, self._main())
        wide = [
            load
            for load in loads
            if load.free.issubset(kernel.axes) and is_adjacent(load.address, last, LANES)
        ]
        inputs = self._load_lanes(wide, last, first) | dict.fromkeys(self._main(), "total")
        results = [lane_names(self.fresh("result")) for _ in kernel.stores]
        with self.block("", {last: first}):
            addresses = [self.spell(store.address) for store in kernel.stores]
        for lanes, store in zip(results, kernel.stores, strict=True):
            self.line(f"{' = '.join(lanes)} = {in_memory(store.value.dtype)}(0)")
        with self._each_lane(last, first, inputs):
            self.emit_side_reductions()
            for lanes, store in zip(results, kernel.stores, strict=True):
                new = f"{in_memory(store.value.dtype)}({self.spell(store.value)})"
                self.line(f"{', '.join(lanes)} = {', '.join(lanes[1:])}, {new}")
        for lanes, store, address in zip(results, kernel.stores, addresses, strict=True):
            self.line(f"store_lanes({self.spell(store.buffer)}, {address}, {', '.join(lanes)})")

    def take_in_order(self, fold: Fold, total: Name) -> None:
        """A short fold along adjacent elements loads them as vectors."""
        *outer, last = fold.loops
        is_wide = any(is_adjacent(load.address, last, LANES) for load in find(Load, [fold.term]))
        if not (is_wide and self.has_lanes(last)):
            super().take_in_order(fold, total)
            return
        with self.loops(outer, prefix="k"):
            with self.loop(self.fresh("k"), extent(last) // LANES) as counter:
                self.bind(last, counter * LANES, "k")
                self.take_terms(fold, total, LANES)

    def take_terms(self, fold: Fold, total: Name, count: int) -> None:
        """Take into `total` one term or `LANES`, from the one to which the fold's loops are bound.

        All their loads come first, so that they are under way together.
        """
        if count == 1:
            self.add(Assign(total, self.next_total(fold, total)))
            return
        last = fold.loops[-1]
        first = self.spell(last)
        inner = find(Fold, [fold.term])
        loads = [load for load in find(Load, [fold.term], inner) if last in load.free]
        with self._each_lane(last, first, self._load_lanes(loads, last, first)):
            self.add(Assign(total, self.next_total(fold, total)))

    def _load_lanes(self, loads: list[Load], loop: Scalar, first: str) -> dict[Scalar, str]:
        """Load the lanes of each of `loads`, at once if they are adjacent, and return their names."""
        names: dict[Scalar, str] = {load: self.fresh("read") for load in loads}
        apart = [load for load in loads if not is_adjacent(load.address, loop, LANES)]
        for lane in range(LANES):
            with self._with_loop_at(loop, f"{first} + {lane}" if lane else first):
                for load in loads if lane == 0 else apart:
                    buffer, address = self.spell(load.buffer), self.spell(load.address)
                    lanes = lane_names(names[load])
                    if load in apart:
                        self.line(f"{lanes[lane]} = {buffer}[{address}]")
                    else:
                        self.line(f"{', '.join(lanes)} = load_lanes({buffer}, {address})")
        return names

    @contextmanager
    def _with_loop_at(self, loop: Scalar, text: str, header: str = "") -> Iterator[None]:
        """Open a block in which a loop has another value. What was computed from it is forgotten."""
        outer = [scope.names for scope in self.scopes]
        for scope in self.scopes:
            scope.names = {x: name for x, name in scope.names.items() if loop not in x.free}
        with self.block(header, {loop: text}):
            yield
        for scope, names in zip(self.scopes, outer, strict=True):
            scope.names |= names

    @contextmanager
    def _each_lane(self, loop: Scalar, first: str, inputs: dict[Scalar, str]) -> Iterator[None]:
        """Open a loop over the lanes from `first`, in which `inputs` are their loaded values.

        Lanes pass through registers in rotation, so the source holds the scalar code once, and needs
        no indexed array.
        """
        lane = self.fresh("lane")
        with self._with_loop_at(loop, f"{first} + {lane}", f"for {lane} in range({LANES}):"):
            for value, name in inputs.items():
                element = verbatim(f"{name}_0", in_memory(value.dtype))
                self.bind(value, from_memory(element, value.dtype), "t")
            yield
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
