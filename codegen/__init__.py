"""From a graph with known shapes to running kernels: fusion, lowering, and a folder per target."""

from .cpu.host import thread_count
from .errors import DeviceError, GuardFailed
from .kernel import Kernel
from .targets import Executable, choose_device, container, executable, free_memory
from .work import Stopwatch, Work, work_of

__all__ = [
    "DeviceError", "Executable", "GuardFailed", "Kernel", "Stopwatch", "Work", "choose_device",
    "container", "executable", "free_memory", "thread_count", "work_of",
]  # fmt: skip
