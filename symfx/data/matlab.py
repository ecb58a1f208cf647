"""Arrays of real numbers out of MATLAB's files, versions 5 to 7.

SciPy's reader trusts their tags: it allocates a wrong size, and a wrong type crashes the process.
"""

from __future__ import annotations

import struct
import zlib

import numpy as np

from symfx.data.streams import MOST_BYTES, File, read_all
from symfx.util.dtypes import Array
from symfx.util.untrusted import DEFLATION, array_of, check_size

NUMBERS = {
    1: "i1",
    2: "u1",
    3: "i2",
    4: "u2",
    5: "i4",
    6: "u4",
    7: "f4",
    9: "f8",
    12: "i8",
    13: "u8",
}
MATRIX, DEFLATED = 14, 15


def _elements(data: memoryview, order: str) -> list[tuple[int, memoryview]]:
    """The type and the content of each."""
    found, at = [], 0
    while at < len(data):
        kind, size = struct.unpack(f"{order}II", bytes(data[at : at + 8]).ljust(8, b"\xff"))
        is_small = 0 < kind >> 16 <= 4  # and lies within its tag
        kind, size, start = (
            (kind & 0xFFFF, kind >> 16, at + 4) if is_small else (kind, size, at + 8)
        )
        if start + size > len(data):
            raise ValueError(f"it is truncated: a part of {size} bytes is larger than the file")
        found.append((kind, data[start : start + size]))
        at = start + size + -(start + size - at) % (1 if kind == DEFLATED else 8)
    return found


def _inflated(data: memoryview, order: str) -> memoryview:
    head = zlib.decompressobj().decompress(data[:1024], 8)
    size = 8 + struct.unpack(f"{order}II", head.ljust(8, b"\xff"))[1]
    if size > DEFLATION * len(data):
        raise ValueError("it is damaged: an array is larger than the file can hold")
    check_size("an array", size, MOST_BYTES)
    content = (stream := zlib.decompressobj()).decompress(data, size + 8)
    if not stream.eof:
        raise ValueError("it is damaged: an array does not end where its header says")
    return memoryview(content)


def _array(name: str, fields: list[tuple[int, memoryview]], order: str) -> Array:
    """In the dtype that it is stored in, which may be narrower than its class."""
    (_, flags), (_, shape), _, (kind, values), *_ = *fields, (0, fields[0][1])
    if not 6 <= struct.unpack_from(f"{order}I", flags)[0] & 0x8FF <= 15 or kind not in NUMBERS:
        raise ValueError(f"{name} is damaged, or not an array of real numbers")
    extents = tuple(np.frombuffer(shape, f"{order}u4").tolist())
    return array_of(values, order + NUMBERS[kind], extents, fortran=True)


def read_mat(file: File, *names: str) -> list[Array]:
    with file.open() as stream:
        order = {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}.get(stream.read(128)[124:])
        if order is None:
            raise ValueError("not a MATLAB file of versions 5 to 7; from MATLAB, save it with -v7")
        found = {}
        for kind, content in _elements(memoryview(read_all(stream)), order):
            if kind == DEFLATED:
                kind, content = _elements(_inflated(content, order), order)[0]
            fields = _elements(content, order) if kind == MATRIX else []
            if fields[2:] and (name := str(fields[2][1], "latin1")) in names:
                found[name] = _array(name, fields, order)
        if missing := [name for name in names if name not in found]:
            raise ValueError(f"it has no array {missing[0]!r}")
        return [found[name] for name in names]
