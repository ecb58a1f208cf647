"""Recording commands as CUDA graphs. A long loop launches the graph of a few steps many times."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cuda.bindings import driver

from .commands import Command, CommandLoop, Commands
from .device import api, get_device

CHUNK = 128
"""About how many commands of a loop one graph holds. They take far longer than its launch does."""

Enqueue = Callable[[Commands], None]
"""Puts commands on the device's stream."""


class GraphInstance:
    """An instantiated CUDA graph, which the driver frees with this object."""

    def __init__(self, commands: Commands, enqueue: Enqueue) -> None:
        device = get_device()
        self._stream = device.stream
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        api("cuStreamBeginCapture", self._stream, mode)
        try:
            enqueue(commands)
        finally:
            captured = api("cuStreamEndCapture", self._stream)
        try:
            self._handle = api("cuGraphInstantiate", captured, 0)
        finally:
            api("cuGraphDestroy", captured)
        device.release_with(self, "cuGraphExecDestroy", self._handle)

    def launch(self) -> None:
        """Queue the graph's work."""
        api("cuGraphLaunch", self._handle, self._stream)


class Replay(NamedTuple):
    """Graphs that are launched in order, so many `times` over."""

    times: int
    parts: Sequence[GraphInstance | Replay]

    def launch(self) -> None:
        """Queue all the work."""
        for _ in range(self.times):
            for part in self.parts:
                part.launch()


def capture(program: Commands, enqueue: Enqueue, times: int = 1) -> Replay:
    """Record a program, which is to run so many `times`. Without a long loop, it is one graph."""
    parts: list[GraphInstance | Replay] = []
    pending: list[Command | CommandLoop] = []
    for item in program:
        if isinstance(item, Command) or _length([item]) <= 2 * CHUNK:
            pending.append(item)
            continue
        steps = max(1, CHUNK // _length(item.body))
        chunks, rest = divmod(item.times, steps)
        if rest:
            pending.append(CommandLoop(rest, item.body))
        if pending:
            parts.append(GraphInstance(pending, enqueue))
        parts.append(capture([*item.body] * steps, enqueue, chunks))
        pending = []
    if pending:
        parts.append(GraphInstance(pending, enqueue))
    return Replay(times, parts)


def _length(program: Commands) -> int:
    """How many commands a program runs."""
    return sum(1 if isinstance(x, Command) else x.times * _length(x.body) for x in program)
