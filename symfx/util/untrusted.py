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

MOST_JSON = 1 << 28  # bytes
DEFLATION = 1032  # the most bytes that zip and gzip pack into one


def check_size(what: object, size: int, limit: int) -> None:
    if size > limit:
        raise ValueError(f"{what} has {size:,} bytes, over the limit of {limit:,}")


def read_json(path: Path) -> Any:
    check_size("it", path.stat().st_size, MOST_JSON)
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def read_member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    """With its checksum tested. Memory grows with what is really there, not with what is claimed."""
    entry, content = archive.getinfo(name), io.BytesIO()
    check_size(name, entry.file_size, limit)
    most = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: DEFLATION}.get(entry.compress_type)
    room = min(entry.compress_size, archive.start_dir - entry.header_offset)
    if entry.compress_size > room or (most and entry.file_size > most * room):
        raise ValueError(f"it is damaged: {name} claims more bytes than the file holds")
    with archive.open(entry) as member:
        while piece := member.read(1 << 20):
            content.write(piece)
    return content.getvalue()


def check_filled(shape: tuple[int, ...], dtype: Any, size: int) -> None:
    if (claimed := math.prod(shape) * np.dtype(dtype).itemsize) != size:
        raise ValueError(
            f"it is damaged: a header gives shape {shape}, which is {claimed} bytes, "
            f"but {size} follow"
        )


def array_of(data: Any, dtype: Any, shape: tuple[int, ...], fortran: bool = False) -> Array:
    """A view of bytes, which must be just as many as it needs."""
    check_filled(shape, dtype, len(data))
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")


def read_array(archive: zipfile.ZipFile, name: str, limit: int) -> Array | None:
    """A member of an npz file; or None if it holds Python objects, whose pickle stays unread.

    `np.load` would allocate whatever a header asks for.
    """
    data, npy = read_member(archive, name, limit), np.lib.format
    header = io.BytesIO(data)
    old = npy.read_magic(header) == (1, 0)
    shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
        header
    )
    values = memoryview(data)[header.tell() :]
    return None if dtype.hasobject else array_of(values, dtype, shape, fortran)
