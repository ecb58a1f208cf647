"""Writing files so that a reader, or a crash, never meets half of one."""

from __future__ import annotations

import glob
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` if the block ends well, and otherwise vanishes."""
    target = path.resolve()  # write through a link, rather than over it
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.part")
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def remove_drafts(path: Path) -> None:
    """Delete what killed processes left of their attempts to write `path`."""
    target = path.resolve()
    for draft in target.parent.glob(f".{glob.escape(target.name[:100])}.????????.part"):
        draft.unlink(missing_ok=True)
