"""The memory for temporaries and workspaces, which all plans share since they run one at a time."""

from __future__ import annotations

import weakref

from symfx.util.dtypes import Array
from symfx.util.memory import aligned_empty, aligned_zeros

from ..memory import padded

WORKSPACE_STEP = 2**21
"""A workspace has a multiple of this many bytes, so that nearly all plans take the same one."""

_NOTHING = aligned_empty([0], "uint8")


class Arena:
    """A block of memory that grows when a plan needs more, and is given back with that plan."""

    def __init__(self) -> None:
        self._memory = _NOTHING

    def take(self, size: int, plan: object) -> Array:
        """At least `size` bytes for one call. The caller must hold the array until that has ended."""
        memory = self._memory
        if memory.size < size:
            del memory
            self._memory = _NOTHING  # The old block goes first, so that the two never add up.
            memory = self._memory = aligned_empty([size], "uint8")
            weakref.finalize(plan, self._release, size)
        return memory

    def _release(self, size: int) -> None:
        if self._memory.size == size:
            self._memory = _NOTHING


ARENA = Arena()

_workspaces: weakref.WeakValueDictionary[tuple[int, int], Array] = weakref.WeakValueDictionary()


def workspace_of(thread: int, size: int) -> Array:
    """At least `size` bytes that only this thread of the pool uses.

    They start as zeros, since the spare lanes of a tile must not meet slow subnormals.
    """
    size = padded(size, WORKSPACE_STEP)
    memory = _workspaces.get((thread, size))
    if memory is None:
        memory = _workspaces[thread, size] = aligned_zeros(size)
    return memory
