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
"""The dtype of each type of data element that holds numbers."""

# These types of data element hold other elements.
MATRIX = 14
DEFLATED = 15

NUMERIC_CLASSES = range(6, 16)
"""The classes of array from mxDOUBLE to mxUINT64."""

CLASS_MASK = 0xFF
COMPLEX_FLAG = 0x800
HEADER_BYTES = 128
TAG_BYTES = 8

BYTE_ORDERS = {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}
"""The byte order, by the version and the mark with which the header ends."""

Element = tuple[int, memoryview]
"""The type and the content of a data element."""


def _tag(data: bytes, order: str) -> tuple[int, int]:
    """The type and the size in a tag. One that is cut short is padded so that it seems too large."""
    kind, size = struct.unpack(f"{order}II", data.ljust(TAG_BYTES, b"\xff"))
    return kind, size


def _elements(data: memoryview, order: str) -> list[Element]:
    """Split bytes into data elements."""
    found = []
    at = 0
    while at < len(data):
        kind, size = _tag(bytes(data[at : at + TAG_BYTES]), order)
        start = at + TAG_BYTES
        if 0 < kind >> 16 <= 4:
            # A small element lies within its tag, whose first word has both its size and its type.
            size, kind = divmod(kind, 1 << 16)
            start = at + 4
        end = start + size
        if end > len(data):
            raise ValueError(f"it is truncated: a part of {size} bytes is larger than the file")
        found.append((kind, data[start:end]))
        padding = 0 if kind == DEFLATED else (at - end) % 8
        at = end + padding
    return found


def _inflated(data: memoryview, order: str) -> memoryview:
    """Unpack a compressed element, to no more than about the size that its inner tag gives."""
    _, content_size = _tag(zlib.decompressobj().decompress(data[:1024], TAG_BYTES), order)
    size = TAG_BYTES + content_size
    if size > DEFLATION * len(data):
        raise ValueError("it is damaged: an array is larger than the file can hold")
    check_size("an array", size, MOST_BYTES)
    stream = zlib.decompressobj()
    content = stream.decompress(data, size + 8)
    if not stream.eof:
        raise ValueError("it is damaged: an array does not end where its header says")
    return memoryview(content)


def _array(name: str, fields: list[Element], order: str) -> Array:
    """The array of a matrix element, whose fields are its flags, shape, name and values.

    It has the dtype that it is stored in, which may be narrower than its class.
    """
    (_, flag_bytes), (_, shape_bytes), _, *contents = fields
    flags = struct.unpack_from(f"{order}I", flag_bytes)[0]
    is_real = (flags & CLASS_MASK) in NUMERIC_CLASSES and not flags & COMPLEX_FLAG
    kind, values = contents[0] if contents else (None, None)
    if not is_real or kind is None or kind not in NUMBERS:
        raise ValueError(f"{name} is damaged, or not an array of real numbers")
    shape = tuple(np.frombuffer(shape_bytes, f"{order}u4").tolist())
    return array_of(values, order + NUMBERS[kind], shape, fortran=True)


def read_mat(file: File, *names: str) -> list[Array]:
    """Read the arrays of these names from a .mat file."""
    with file.open() as stream:
        header = stream.read(HEADER_BYTES)
        order = BYTE_ORDERS.get(header[HEADER_BYTES - 4 :])
        if order is None:
            raise ValueError("not a MATLAB file of versions 5 to 7; from MATLAB, save it with -v7")
        found = {}
        for kind, content in _elements(memoryview(read_all(stream)), order):
            if kind == DEFLATED:
                kind, content = _elements(_inflated(content, order), order)[0]
            fields = _elements(content, order) if kind == MATRIX else []
            if len(fields) < 3:
                continue
            _, name_bytes = fields[2]
            name = str(name_bytes, "latin1")
            if name in names:
                found[name] = _array(name, fields, order)
        if missing := [name for name in names if name not in found]:
            raise ValueError(f"it has no array {missing[0]!r}")
        return [found[name] for name in names]
