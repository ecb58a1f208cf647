"""From a graph with known shapes to running kernels: fusion, lowering, and a folder per target."""

from .targets import (
    DeviceError,
    Executable,
    GuardFailed,
    choose_device,
    container,
    executable,
    free_memory,
)

__all__ = [
    "DeviceError",
    "Executable",
    "GuardFailed",
    "choose_device",
    "container",
    "executable",
    "free_memory",
]
