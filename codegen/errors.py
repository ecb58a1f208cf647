"""The exceptions by which a target fails."""

from .static_graph import Guard


class DeviceError(RuntimeError):
    """The device is missing, or refused an operation."""


class GuardFailed(Exception):
    """A guard fired in this call, and nothing was updated."""

    def __init__(self, guard: Guard) -> None:
        self.guard = guard
