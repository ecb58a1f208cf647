"""Keeping other threads, and signal handlers, away from state that is being changed."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps this, at many times the cost.
import os
import signal
import threading
from contextlib import ExitStack
from types import FrameType
from typing import Any

LOCK = threading.RLock()
"""Every call, and every access to a shared value, holds this lock."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )


_USUAL = "INT TERM HUP QUIT USR1 USR2 ALRM VTALRM PROF XCPU PWR CONT TSTP BREAK".split()
SIGNALS = [int(getattr(signal, f"SIG{name}")) for name in _USUAL if hasattr(signal, f"SIG{name}")]
"""The signals for which programs install handlers. Every call looks at each, so not all are here."""


class DeferredHandlers:
    """Within the block, signals are only noted. Their handlers run at its end.

    A handler runs in the thread that holds `LOCK`, so that alone would let it save half a step, or
    call a function that is running. Python's own handler of Ctrl-C does neither, and is not deferred
    unless `ctrl_c` is set.
    """

    def __init__(self, ctrl_c: bool = False) -> None:
        self._exempt = None if ctrl_c else signal.default_int_handler
        self._handlers: dict[int, Any] = {}
        self._received: list[tuple[int, FrameType | None]] = []
        self._is_open = False

    def __enter__(self) -> None:
        for number in SIGNALS:
            handler = _signal.getsignal(number)
            if callable(handler) and handler is not self._exempt:
                if threading.current_thread() is not threading.main_thread():
                    return  # Handlers run in the main thread, where they wait for the lock.
                self._handlers[number] = handler
                _signal.signal(number, self._note)
        self._is_open = True

    def _note(self, number: int, frame: FrameType | None) -> None:
        """Stand in for a handler. Ctrl-C may leave this one installed, so it passes later signals on."""
        if self._is_open:
            self._received.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        if self._received:
            with ExitStack() as stack:  # Each handler runs, even if an earlier one raises.
                for number, frame in reversed(self._received):
                    stack.callback(self._handlers[number], number, frame)


def uninterrupted() -> DeferredHandlers:
    """Put off Ctrl-C too until the end of the block, so that it cannot leave the state half changed."""
    return DeferredHandlers(ctrl_c=True)
