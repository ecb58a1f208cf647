"""Where in the user's program each node was created, and errors that say so."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple


class Origin(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


_inherited: ContextVar[Origin | None] = ContextVar("origin", default=None)


def current_origin() -> Origin:
    """The innermost line outside symfx. Within a pass, it is that of the node being rewritten."""
    inherited = _inherited.get()
    if inherited is not None:
        return inherited
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and _is_internal(frame):
        frame = frame.f_back
    return Origin(frame.f_code.co_filename, frame.f_lineno)


def _is_internal(frame: FrameType) -> bool:
    """Whether a frame only builds nodes for its caller. The paper's models count as programs."""
    module = f"{frame.f_globals.get('__name__')}."
    is_library = module.startswith("symfx.") and not module.startswith("symfx.paper.")
    return is_library or frame.f_code.co_name == "make_node"


@contextmanager
def inheriting(origin: Origin) -> Iterator[None]:
    """Give `origin` to the nodes created in the block."""
    token = _inherited.set(origin)
    try:
        yield
    finally:
        _inherited.reset(token)


def locate(error: Exception, what: str, origin: Origin) -> None:
    """Add the node at fault to an error's message, unless an inner node is there already."""
    if getattr(error, "origin", None) is not None:
        return
    error.origin = origin  # type: ignore[attr-defined]
    note = f"in {what}, created at {origin}"
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n  {note}",)
    else:
        error.add_note(note)
