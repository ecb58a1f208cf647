"""Where each node comes from, in the user's program and in the compiler, and errors that say so."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Literal, NamedTuple


class SourceLine(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


class Origin(SourceLine):
    """The line that created a node, and the name of the `scope` that it ran in."""

    scope = ""


@dataclass(eq=False, slots=True)
class Lineage:
    """Stands for a node without keeping it alive, and says from which other node it was made.

    A "copy" is its parent on other inputs, a "rewrite" helps to replace it, and a "gradient" helps
    to differentiate it. By this the viewer follows a node through the passes.
    """

    parent: Lineage | None = None
    relation: Literal["copy", "rewrite", "gradient"] = "rewrite"


_inherited: ContextVar[Origin | None] = ContextVar("origin", default=None)
_parent: ContextVar[Lineage | None] = ContextVar("parent", default=None)
_scope: ContextVar[str] = ContextVar("scope", default="")


@contextmanager
def scope(name: str) -> Iterator[None]:
    """Name the products that are built in the block and have no weight, such as attention's.

    They have that name in `Precision.products` and in `layers=`. Nested names are joined by dots.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"scope needs a name, not {name!r}")
    outer = _scope.get()
    token = _scope.set(f"{outer}.{name}" if outer else name)
    try:
        yield
    finally:
        _scope.reset(token)


def current_origin() -> Origin:
    """The innermost line outside symfx. Within a pass, it is that of the node being rewritten."""
    inherited = _inherited.get()
    if inherited is not None:
        return inherited
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back is not None and _is_internal(frame):
        frame = frame.f_back
    origin = Origin(frame.f_code.co_filename, frame.f_lineno)
    if name := _scope.get():
        origin.scope = name
    return origin


def new_lineage() -> Lineage:
    """The lineage of a node that is made now. Within a pass, its parent is the node being rewritten."""
    return Lineage(_parent.get())


def _is_internal(frame: FrameType) -> bool:
    """Whether a frame only builds nodes for its caller. The paper's models count as programs."""
    module = f"{frame.f_globals.get('__name__')}."
    # PyTorch's frames lie between a wrapped module and its caller.
    is_library = module.startswith(("symfx.", "torch.")) and not module.startswith("symfx.paper.")
    return is_library or frame.f_code.co_name == "make_node"


@contextmanager
def inheriting(origin: Origin, parent: Lineage | None = None) -> Iterator[None]:
    """Give `origin`, and any `parent`, to the nodes created in the block."""
    origin_token = _inherited.set(origin)
    parent_token = _parent.set(parent)
    try:
        yield
    finally:
        _parent.reset(parent_token)
        _inherited.reset(origin_token)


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
