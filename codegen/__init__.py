"""From a graph with known shapes to running kernels: fusion, lowering, and a folder per target."""

from .errors import DeviceError, GuardFailed
from .kernel import Kernel
from .static_graph import Concrete, Guard
from .targets import Executable, choose_device, container, executable, free_memory
from .threads import thread_count
from .work import Stopwatch, Work, work_of

__all__ = [
    "Concrete", "DeviceError", "Executable", "Guard", "GuardFailed", "Kernel", "Stopwatch", "Work", "choose_device",
    "container", "executable", "free_memory", "thread_count", "work_of",
]  # fmt: skip
