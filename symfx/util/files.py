"""Writing files so that a reader, or a crash, never meets half of one."""

from __future__ import annotations

import errno
import glob
import json
import os
import secrets
import stat
import time
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

import numpy as np

from symfx.util.dtypes import Array


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a new file that takes the place of `path` if the block ends well, and otherwise vanishes.

    It gets the permissions of the file that it replaces.
    """
    mode = path.stat().st_mode if path.exists() else None
    if mode is not None and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise OSError(errno.EINVAL, "Not a regular file, so it cannot be replaced", str(path))
    target = path.resolve()  # Write through a link, rather than over it.
    draft = target.with_name(f"{_draft_prefix(target)}.{secrets.token_hex(4)}.part")
    try:
        with open(draft, "xb") as file:
            if mode is not None:
                draft.chmod(stat.S_IMODE(mode))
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


def _draft_prefix(target: Path) -> str:
    """The start of a draft's name. File systems limit the bytes of a name, not its characters."""
    return "." + os.fsencode(target.name)[:100].decode(errors="ignore")


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as file:
        file.write(text.encode())


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an npz file without pickles, whose keys may be any text."""
    with atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, version=(1, 0), allow_pickle=False)


def remove_drafts(path: Path, age: float = 3600) -> None:
    """Delete what killed processes left of their attempts to write `path`.

    A draft that was written to within `age` seconds may be another process's work in hand.
    """
    target = path.resolve()
    for draft in target.parent.glob(f"{glob.escape(_draft_prefix(target))}.????????.part"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime >= age:
                draft.unlink()


def to_json(value: Any) -> str:
    """The JSON of a value that may hold NumPy's numbers and arrays."""

    def plain(item: Any) -> Any:
        if not isinstance(item, (np.generic, np.ndarray)):
            raise TypeError(f"only JSON can be saved, which {item!r} is not")
        return item.tolist()

    return json.dumps(value, default=plain)


def unique_names(names: Sequence[str]) -> list[str]:
    """Turn names into keys for a file: odd characters are percent-encoded, and repeats numbered."""
    quoted = [quote(name, safe="") for name in names]
    totals = Counter(quoted)
    seen = Counter[str]()
    keys = []
    for name in quoted:
        seen[name] += 1
        keys.append(f"{name}#{seen[name]}of{totals[name]}" if totals[name] > 1 else name)
    return keys
