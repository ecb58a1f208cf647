"""What the targets offer. Each is imported only when it is used, since both are slow to load."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from symfx.util.dtypes import Array

from .kernel import Kernel
from .schedule import Schedule
from .static_graph import StaticGraph
from .work import KernelRecord, Stopwatch


class Executable(Protocol):
    """A graph's kernels, ready to run on one target."""

    def run(self, arguments: list[Array]) -> list[Array]:
        """Update the shared variables, and return the outputs as new arrays."""

    def listing(self) -> list[tuple[list[Kernel], str]]:
        """List the kernels and the source of each launch."""

    def records(self) -> list[KernelRecord]:
        """Describe each kernel."""

    def timed(self, arguments: list[Array]) -> list[float]:
        """Run, and return the seconds that each launch took."""

    def source(self, first: int = 0) -> str:
        """Return the generated source of all the launches, which it numbers from `first`."""


@runtime_checkable
class Resizable(Protocol):
    """An executable whose kernels can be bound to other sizes."""

    def resized(self, value_of: Callable[[int], int]) -> Executable:
        """The same kernels, for the sizes in which `value_of` gives each traced number."""


def free_memory(device: str) -> int | None:
    """The bytes that are free on a device with memory of its own."""
    if device != "cuda":
        return None
    from .cuda.device import api, get_device

    with get_device():
        return int(api("cuMemGetInfo"))


def from_dlpack(tensor: Any, what: str) -> Any:
    """Borrow another library's tensor on the GPU, or fetch it if it is not in C order."""
    from .cuda import arrays

    return arrays.from_dlpack(tensor, what)


def split_k(graph: StaticGraph) -> StaticGraph:
    """Cut the long sums of small products into parts, so that they fill the GPU."""
    from .cuda.device import get_device
    from .cuda.split_k import split_long_product

    return graph.rewritten(functools.partial(split_long_product, get_device().multiprocessors))


def executable(graph: StaticGraph, device: str, lazy: Stopwatch | None) -> Executable:
    """Generate a graph's kernels for a device. With `lazy`, the CPU may put off compiling them."""
    if device == "cuda":
        from .cuda.executable import CudaExecutable

        return CudaExecutable(graph)
    if lazy:
        from .cpu.lazy import lazy_executable

        return lazy_executable(graph, lazy)
    from .cpu.compiled import POLICY, CompiledKernels
    from .cpu.executable import CpuExecutable

    return CpuExecutable(CompiledKernels(graph, Schedule(graph, POLICY)))
