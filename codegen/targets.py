"""Choosing a target. Each is imported only when it is used, since both are slow to load."""

from __future__ import annotations

import ctypes
import functools
import sys
import warnings
from collections.abc import Callable
from typing import Protocol, runtime_checkable

from symfx.util.dtypes import Array

from .errors import DeviceError
from .kernel import Kernel
from .schedule import Schedule
from .static_graph import StaticGraph
from .work import Stopwatch


class Executable(Protocol):
    """A graph's kernels, ready to run on one target."""

    def run(self, arguments: list[Array]) -> list[Array]:
        """Update the shared variables, and return the outputs as new arrays."""

    def listing(self) -> list[tuple[list[Kernel], str]]:
        """List the kernels and the source of each launch."""

    def timed(self, arguments: list[Array]) -> list[float]:
        """Run, and return the seconds that each launch took."""

    def source(self) -> str:
        """Return the generated source of all the launches."""


@runtime_checkable
class Resizable(Protocol):
    """An executable whose kernels can be bound to other sizes."""

    def resized(self, value_of: Callable[[int], int]) -> Executable:
        """The same kernels, for the sizes in which `value_of` gives each traced number."""


@functools.cache
def _missing_gpu() -> str | None:
    """Why there is no GPU to use, or None if there is one."""
    library = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        status = ctypes.CDLL(library).cuInit(0)
    except OSError:
        return f"no NVIDIA driver is installed ({library} was not found)"
    return f"the NVIDIA driver found no usable GPU (cuInit returned {status})" if status else None


@functools.cache
def _missing_software() -> str | None:
    """Why symfx cannot use the GPU that there is, or None if it can."""
    try:
        from .cuda.device import get_device

        get_device()
    except ImportError as error:
        return f"the CUDA extra is not installed: pip install 'symfx[cuda]' ({error})"
    except DeviceError as error:
        return str(error)
    return None


def choose_device(device: str) -> str:
    """Resolve "auto", and refuse "cuda" where it cannot work."""
    if device not in ("auto", "cuda"):
        return device
    problem = _missing_gpu() or _missing_software()
    if problem is None:
        return "cuda"
    if device == "cuda":
        raise DeviceError(f"cannot use CUDA: {problem}")
    if _missing_gpu() is None:
        warnings.warn(f"there is a GPU, but symfx uses the CPU: {problem}", stacklevel=3)
    return "cpu"


def free_memory(device: str) -> int | None:
    """The bytes that are free on a device with memory of its own."""
    if device != "cuda":
        return None
    from .cuda.device import api, get_device

    get_device().activate()
    return int(api("cuMemGetInfo"))


def split_k(graph: StaticGraph) -> StaticGraph:
    """Cut the long sums of small products into parts, so that they fill the GPU."""
    from .cuda.device import get_device
    from .cuda.split_k import split_long_product

    get_device().activate()
    return graph.rewritten(functools.partial(split_long_product, get_device().multiprocessors))


def executable(graph: StaticGraph, device: str, lazy: Stopwatch | None) -> Executable:
    """Generate a graph's kernels for a device. With `lazy`, the CPU may put off compiling them."""
    if device == "cuda":
        from .cuda.executable import CudaExecutable

        return CudaExecutable(graph)
    if lazy:
        from .cpu.lazy import lazy_executable

        return lazy_executable(graph, lazy)
    from .cpu.compiled import OPERAND_COST, CompiledKernels
    from .cpu.executable import CpuExecutable

    return CpuExecutable(CompiledKernels(graph, Schedule(graph, OPERAND_COST)))
