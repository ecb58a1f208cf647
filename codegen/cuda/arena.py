"""The memory in which all plans keep their arguments, temporaries and outputs."""

from __future__ import annotations

import gc
import weakref
from typing import ClassVar, Protocol

from .arrays import DeviceArray


class Tenant(Protocol):
    """A plan that uses the arena."""

    def evict(self) -> None:
        """Free whatever else it has on the device, and can make again."""


class SharedArena:
    """One allocation, as large as the largest plan needs. No two plans run at once.

    It is freed with the last plan that holds it.
    """

    _shared: ClassVar[weakref.ref[SharedArena] | None] = None

    def __init__(self) -> None:
        self._memory: DeviceArray | None = None
        self._needs: weakref.WeakKeyDictionary[Tenant, int] = weakref.WeakKeyDictionary()
        self._latest: weakref.ref[Tenant] | None = None

    @classmethod
    def shared(cls) -> SharedArena:
        """The arena of this process."""
        arena = (cls._shared and cls._shared()) or SharedArena()
        cls._shared = weakref.ref(arena)
        return arena

    @property
    def address(self) -> int:
        """Where the memory starts. That may change whenever another plan enters."""
        assert self._memory is not None
        return self._memory.address

    def enter(self, tenant: Tenant, size: int) -> bool:
        """Make room for a plan. Returns whether it was away, so that another's work may be queued."""
        if self._latest is not None and self._latest() is tenant:
            return False
        self._latest = None
        needed = max([size, *self._needs.values()])
        if self._memory is None or not needed <= self._memory.nbytes <= 2 * needed:
            self._memory = None  # The driver frees it once the queued work has been done.
            self._memory = DeviceArray([needed], "uint8")
        self._needs[tenant] = size
        self._latest = weakref.ref(tenant)
        return True

    def evict_all(self) -> None:
        """Free the memory, and all that the plans can do without until their next call."""
        for tenant in list(self._needs):
            tenant.evict()
        self._needs.clear()
        self._memory = None
        self._latest = None
        gc.collect()  # Graphs have cycles, so shared variables that are gone may still hold memory.
