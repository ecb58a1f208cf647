"""The error for what cannot be imported, and where in the user's model that is."""

from __future__ import annotations

import inspect
import linecache
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

import torch

from symfx.graph.origin import Origin

LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, Path(__file__).parent))
"""The folders of PyTorch and of symfx, whose lines are not the user's."""


class UnsupportedError(NotImplementedError):
    """A module does something that symfx cannot import. The message says what, and where."""


def unsupported(what: str, origin: Origin) -> UnsupportedError:
    """The error that says `what`, with the module's path and the user's line."""
    module = f"the module {origin.scope!r}" if origin.scope else "the top module"
    source = linecache.getline(origin.file, origin.line).strip()
    return UnsupportedError(f"{what}\n  in {module}, at {origin}\n    {source}".rstrip())


def callers() -> Iterator[FrameType]:
    """The frames of the running thread, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def users_line(lines: Iterable[tuple[str, int]], path: str) -> Origin:
    """The first of some lines that is the user's, or else the one that began the import.

    `path` is that of the module in which it runs.
    """
    running = [(frame.f_code.co_filename, frame.f_lineno) for frame in callers()]
    own = (x for x in (*lines, *running) if not x[0].startswith((*LIBRARIES, "<frozen", "<eval")))
    origin = Origin(*next(own, running[-1]))
    origin.scope = path
    return origin


def lines_of(stack_trace: str) -> list[tuple[str, int]]:
    """The files and lines of a printed stack, innermost first."""
    found = re.findall(r'^\s*File "(.+)", line (\d+), in ', stack_trace, re.MULTILINE)
    return [(file, int(line)) for file, line in reversed(found)]


def origin_in(module: torch.nn.Module, frames: Iterable[tuple[FrameType, int]]) -> Origin:
    """Where in a module some frames are, given with their lines and innermost first."""
    frames = list(frames)
    paths = {id(part): path for path, part in module.named_modules()}
    owners = (id(frame.f_locals.get("self")) for frame, _ in frames)
    path = next((paths[owner] for owner in owners if owner in paths), "")
    return users_line([(frame.f_code.co_filename, line) for frame, line in frames], path)
