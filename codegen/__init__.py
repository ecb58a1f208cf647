"""From a graph with known shapes to running kernels: fusion, lowering, and a folder per target."""

from .errors import DeviceError, GuardFailed
from .kernel import Kernel
from .targets import (
    Executable,
    Stopwatch,
    choose_device,
    container,
    executable,
    free_memory,
)
from .work import Work, work_of

__all__ = [
    "Kernel",
    "Stopwatch",
    "Work",
    "work_of",
    "DeviceError",
    "Executable",
    "GuardFailed",
    "choose_device",
    "container",
    "executable",
    "free_memory",
]
