"""Reading the JSON files from which sweeps and searches resume."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from symfx.compile.checkpoint import CheckpointError
from symfx.util import untrusted

T = TypeVar("T")

DAMAGE = (ValueError, KeyError, TypeError, AssertionError, ArithmeticError, AttributeError)
"""What code raises when it is given JSON of the wrong shape."""


def read_versioned(path: Path, kind: str, version: int, parse: Callable[[dict[str, Any]], T]) -> T:
    """Read a JSON object with the keys "version" and `kind`, and return what `parse` makes of it.

    Another version raises CheckpointError, and so does content on which `parse` fails.
    """
    try:
        saved = untrusted.read_json(path)
        found = saved["version"]
        if kind not in saved:
            raise KeyError(kind)
        if found == version:
            return parse(saved)
    except DAMAGE as error:
        raise CheckpointError(f"{path} is damaged, or is not a {kind}: {error!r}") from None
    raise CheckpointError(f"{path} has version {found!r}; this symfx reads {version}")
