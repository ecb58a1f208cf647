"""Arrays out of binary containers. Nothing in a file is run, and no size in it is trusted."""

from __future__ import annotations

import io
import math
import pickle
import pickletools
import struct
import zipfile
from typing import Any

import numpy as np

from symfx.data.streams import MOST_BYTES, File, read_all
from symfx.util.dtypes import Array
from symfx.util.untrusted import array_of, check_size, read_array


def read_idx(file: File, ndim: int) -> Array:
    with file.open() as stream:
        head = stream.read(4 + 4 * ndim)
        if len(head) < 4 + 4 * ndim or head[:4] != bytes([0, 0, 8, ndim]):
            raise ValueError(
                f"not an IDX file of bytes with {ndim} axes: it starts with {head[:8]!r}"
            )
        shape = struct.unpack(f">{ndim}I", head[4:])
        if (size := math.prod(shape)) > file.most_bytes:
            raise ValueError(
                f"it is damaged: a header gives shape {shape}, which is more than the file can hold"
            )
        return array_of(read_all(stream, size), "uint8", shape)


def read_npz(file: File) -> dict[str, Array | None]:
    """None stands for an array of Python objects."""
    with file.open() as stream:
        if not zipfile.is_zipfile(stream):
            raise ValueError("it is truncated, or not an .npz file")
        with zipfile.ZipFile(stream) as packed:
            check_size("unpacked, it", sum(x.file_size for x in packed.infolist()), MOST_BYTES)
            names = packed.namelist()
            return {x.removesuffix(".npy"): read_array(packed, x, MOST_BYTES) for x in names}


def required(arrays: dict[str, Array | None], name: str) -> Array:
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
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for np.ndarray, which would allocate whatever shape it is given."""

    def __init__(self, *_: object) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, fortran, data = state
        data = _bytes(data) if isinstance(data, str) else data
        self.array = array_of(data, kind.dtype, shape, fortran)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self.array


def _bytes(text: str, _encoding: str = "") -> bytes:
    """Python 2's strings, and bytes under protocol 2, arrive as Latin-1."""
    return text.encode("latin1")


class _Unpickler(pickle.Unpickler):
    ALLOWED: dict[str, Any] = {
        "_codecs.encode": _bytes,
        "numpy.dtype": _Dtype,
        "numpy.ndarray": _Array,
        "numpy.core.multiarray._reconstruct": _Array,
        "numpy.core.multiarray.scalar": lambda kind, data: array_of(data, kind.dtype, ()).item(),
        "numpy.core.numeric._frombuffer": lambda data, kind, shape, order: array_of(
            data, kind.dtype, shape, order == "F"
        ),
    }

    def find_class(self, module: str, name: str) -> Any:
        if found := self.ALLOWED.get(f"{module}.{name}".replace("._core.", ".core.")):
            return found
        raise ValueError(f"it asks for {module}.{name}, and only arrays are safe to load")


def read_pickle(file: File) -> Any:
    """Plain containers, in which arrays are objects that np.asarray accepts."""
    with file.open() as stream:
        data = read_all(stream)
        try:  # the unpickler allocates by the lengths and memo indices that it meets
            for opcode, argument, _ in pickletools.genops(data):
                if opcode.name.endswith(("PUT", "FRAME")) and int(argument or 0) > len(data):
                    raise ValueError(f"{opcode.name} reaches past its end")
        except ValueError as error:
            raise ValueError(f"it is damaged, or not a pickle ({error})") from None
        return _Unpickler(io.BytesIO(data), encoding="latin1").load()
