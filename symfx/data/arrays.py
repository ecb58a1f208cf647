"""Arrays out of binary containers. Nothing in a file is run, and no size in it is trusted."""

from __future__ import annotations

import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from symfx.data.streams import MOST_BYTES, File, read_all
from symfx.util.dtypes import Array
from symfx.util.untrusted import array_of, check_size, read_array

Arrays = dict[str, Array | None]
"""The arrays of an .npz file, by name. None stands for an array of Python objects."""

IDX_UNSIGNED_BYTE = 8
"""The code for this type of element in the header of an IDX file."""


def read_idx(file: File, ndim: int) -> Array:
    """Read an array of bytes with `ndim` axes from an IDX file, which is MNIST's format."""
    head_size = 4 + 4 * ndim
    with file.open() as stream:
        head = stream.read(head_size)
        if len(head) < head_size or head[:4] != bytes([0, 0, IDX_UNSIGNED_BYTE, ndim]):
            raise ValueError(
                f"not an IDX file of bytes with {ndim} axes: it starts with {head[:8]!r}"
            )
        shape = struct.unpack(f">{ndim}I", head[4:])
        size = math.prod(shape)
        if size > file.most_bytes:
            raise ValueError(
                f"it is damaged: a header gives shape {shape}, which is more than the file can hold"
            )
        return array_of(read_all(stream, size), "uint8", shape)


def read_npz(file: File) -> Arrays:
    """Read every array of an .npz file, without unpickling anything."""
    with file.open() as stream:
        if not zipfile.is_zipfile(stream):
            raise ValueError("it is truncated, or not an .npz file")
        with zipfile.ZipFile(stream) as packed:
            check_size("unpacked, it", sum(x.file_size for x in packed.infolist()), MOST_BYTES)
            names = packed.namelist()
            return {x.removesuffix(".npy"): read_array(packed, x, MOST_BYTES) for x in names}


def required(arrays: Arrays, name: str) -> Array:
    """The array of this name. It is an error if there is none, or if it holds Python objects."""
    if name not in arrays:
        raise ValueError(f"it has no array {name!r}, only {', '.join(arrays) or 'nothing'}")
    if (array := arrays[name]) is None:
        raise ValueError(
            f"the array {name!r} holds Python objects, which are not safe to load; "
            "save it with .astype(float) or .astype(str)"
        )
    return array


class _Dtype:
    """Stands in for np.dtype, whose own state can turn bytes into pointers."""

    def __init__(self, code: str, *_: object) -> None:
        if code[:1] not in ("u", "i", "f"):
            raise ValueError(
                f"it holds an array of dtype {code}, and only numbers are safe to load"
            )
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        byte_order = state[1]
        self.dtype = self.dtype.newbyteorder(byte_order)


class _Array:
    """Stands in for np.ndarray, which would allocate whatever shape it is given."""

    def __init__(self, *_: object) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, fortran, data = state
        if isinstance(data, str):
            data = _bytes(data)
        self.array = array_of(data, kind.dtype, shape, fortran)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Array:
        return self.array


def _bytes(text: str, _encoding: str = "") -> bytes:
    """Restore the bytes that Python 2's strings, and bytes under protocol 2, give as Latin-1."""
    return text.encode("latin1")


def _scalar(kind: _Dtype, data: bytes) -> object:
    """Stands in for the function that unpickles a NumPy scalar."""
    return array_of(data, kind.dtype, ()).item()


def _from_buffer(data: bytes, kind: _Dtype, shape: tuple[int, ...], order: str) -> Array:
    """Stands in for the function that unpickles an array under protocol 5."""
    return array_of(data, kind.dtype, shape, fortran=order == "F")


class _Unpickler(pickle.Unpickler):
    """Loads plain containers and arrays of numbers, and refuses every other class or function."""

    ALLOWED: dict[str, Callable[..., object]] = {
        "_codecs.encode": _bytes,
        "numpy.dtype": _Dtype,
        "numpy.ndarray": _Array,
        "numpy.core.multiarray._reconstruct": _Array,
        "numpy.core.multiarray.scalar": _scalar,
        "numpy.core.numeric._frombuffer": _from_buffer,
    }

    def find_class(self, module: str, name: str) -> Callable[..., object]:
        if found := self.ALLOWED.get(f"{module}.{name}".replace("._core.", ".core.")):
            return found
        raise ValueError(f"it asks for {module}.{name}, and only arrays are safe to load")


def read_pickle(file: File) -> Any:
    """Read a pickle of plain containers. Its arrays become objects that np.asarray accepts."""
    with file.open() as stream:
        data = read_all(stream)
        # The unpickler allocates by the lengths and memo indices that it meets, so they are checked.
        try:
            for opcode, argument, _ in pickletools.genops(data):
                if opcode.name.endswith(("PUT", "FRAME")) and int(argument or 0) > len(data):
                    raise ValueError(f"{opcode.name} reaches past its end")
        except ValueError as error:
            raise ValueError(f"it is damaged, or not a pickle ({error})") from None
        return _Unpickler(io.BytesIO(data), encoding="latin1").load()
