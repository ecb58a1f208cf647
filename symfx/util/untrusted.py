"""Reading files without trusting the sizes that they claim."""

from __future__ import annotations

import io
import json
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from symfx.util.dtypes import Array

MOST_JSON = 1 << 28
"""The size in bytes of the largest JSON that is read."""

DEFLATION = 1032
"""The most bytes that zip and gzip pack into one."""


def check_size(what: object, size: int, limit: int) -> None:
    """Refuse something of more than `limit` bytes."""
    if size > limit:
        raise ValueError(f"{what} has {size:,} bytes, over the limit of {limit:,}")


def read_json(path: Path) -> Any:
    """Read a JSON file. One that is too large, or nested too deeply, raises ValueError."""
    check_size("it", path.stat().st_size, MOST_JSON)
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    """Read a member of a zip file, and test its checksum.

    Memory grows with what is really there, and not with what is claimed.
    """
    entry = archive.getinfo(name)
    check_size(name, entry.file_size, limit)
    most = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: DEFLATION}.get(entry.compress_type)
    room = min(entry.compress_size, archive.start_dir - entry.header_offset)
    if entry.compress_size > room or (most and entry.file_size > most * room):
        raise ValueError(f"it is damaged: {name} claims more bytes than the file holds")
    content = io.BytesIO()
    with archive.open(entry) as member:
        while piece := member.read(1 << 20):
            content.write(piece)
    return content.getvalue()


def check_filled(shape: tuple[int, ...], dtype: Any, size: int) -> None:
    """Refuse a header whose shape does not take exactly the `size` bytes that follow it."""
    if (claimed := math.prod(shape) * np.dtype(dtype).itemsize) != size:
        raise ValueError(
            f"it is damaged: a header gives shape {shape}, which is {claimed} bytes, "
            f"but {size} follow"
        )


def array_of(data: Any, dtype: Any, shape: tuple[int, ...], fortran: bool = False) -> Array:
    """View bytes as an array. They must be just as many as it needs."""
    check_filled(shape, dtype, len(data))
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def read_array(archive: zipfile.ZipFile, name: str, limit: int) -> Array | None:
    """Read a member of an npz file. One of Python objects gives None, and its pickle stays unread.

    `np.load` would allocate whatever a header asks for.
    """
    data = read_member(archive, name, limit)
    header = io.BytesIO(data)
    if np.lib.format.read_magic(header) == (1, 0):
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(header)
    else:
        shape, fortran, dtype = np.lib.format.read_array_header_2_0(header)
    values = memoryview(data)[header.tell() :]
    return None if dtype.hasobject else array_of(values, dtype, shape, fortran)
