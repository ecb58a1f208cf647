"""The memory for temporaries, which all plans share since they run one at a time."""

from __future__ import annotations

import weakref

from symfx.util.memory import aligned_empty


class Arena:
    """A block of memory that grows to the largest size that any plan has asked for."""

    def __init__(self) -> None:
        self.memory = aligned_empty([0], "uint8")
        self.moves = 0
        """How often the memory has been replaced, which tells plans to take their addresses again."""

    def reserve(self, size: int) -> None:
        """Grow to at least `size` bytes. The contents are lost, as they are between any two calls."""
        if self.memory.size < size:
            self.memory = aligned_empty([size], "uint8")
            self.moves += 1


_shared: weakref.ref[Arena] | None = None


def shared_arena() -> Arena:
    """Return the one arena. Only plans keep it alive, so it is freed with the last of them."""
    global _shared
    arena = None if _shared is None else _shared()
    if arena is None:
        arena = Arena()
        _shared = weakref.ref(arena)
    return arena
