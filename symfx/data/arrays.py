"""Arrays out of binary containers. Nothing in a file is run, and no size in it is trusted."""

from __future__ import annotations

import io
import math
import pickle
import pickletools
import struct
import zipfile
import zlib
from typing import IO, Any

import numpy as np

from symfx.data.search import File
from symfx.dtypes import Array


def _view(
    data: bytes, start: int, dtype: Any, shape: tuple[int, ...], fortran: bool = False
) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if len(data) - start != size:
        raise ValueError(
            f"it is damaged: a header gives shape {shape}, which is {size} bytes, "
            f"but {len(data) - start} follow"
        )
    return np.frombuffer(data, dtype, offset=start).reshape(shape, order="F" if fortran else "C")


def read_idx(file: File, ndim: int) -> Array:
    with file.open() as stream:
        data, start = stream.read(), 4 + 4 * ndim
        if len(data) < start or data[:4] != bytes([0, 0, 8, ndim]):
            raise ValueError(
                f"not an IDX file of bytes with {ndim} axes: it starts with {data[:8]!r}"
            )
        return _view(data, start, "uint8", struct.unpack(f">{ndim}I", data[4:start]))


def read_npz(file: File) -> dict[str, Array | None]:
    """None stands for an array of Python objects, which is a pickle and stays unread.

    np.load would allocate whatever a header asks for.
    """
    arrays: dict[str, Array | None] = {}
    with file.open() as stream:
        if not zipfile.is_zipfile(stream):
            raise ValueError("it is truncated, or not an .npz file")
        with zipfile.ZipFile(stream) as packed:
            for name in packed.namelist():
                data = packed.read(name)
                header, npy = io.BytesIO(data), np.lib.format
                old = npy.read_magic(header) == (1, 0)
                read = npy.read_array_header_1_0 if old else npy.read_array_header_2_0
                shape, fortran, dtype = read(header)
                array = (
                    None if dtype.hasobject else _view(data, header.tell(), dtype, shape, fortran)
                )
                arrays[name.removesuffix(".npy")] = array
    return arrays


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
        self.array = _view(data, 0, kind.dtype, shape, fortran)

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
        "numpy.core.multiarray.scalar": lambda kind, data: _view(data, 0, kind.dtype, ()).item(),
        "numpy.core.numeric._frombuffer": lambda data, kind, shape, order: _view(
            data, 0, kind.dtype, shape, order == "F"
        ),
    }

    def find_class(self, module: str, name: str) -> Any:
        if found := self.ALLOWED.get(f"{module}.{name}".replace("._core.", ".core.")):
            return found
        raise ValueError(f"it asks for {module}.{name}, and only arrays are safe to load")


def read_pickle(file: File) -> Any:
    """Plain containers, in which arrays are objects that np.asarray accepts."""
    with file.open() as stream:
        data = stream.read()
        try:  # the unpickler allocates by the lengths and memo indices that it meets
            for opcode, argument, _ in pickletools.genops(data):
                if opcode.name.endswith(("PUT", "FRAME")) and int(argument or 0) > len(data):
                    raise ValueError(f"{opcode.name} reaches past its end")
        except ValueError as error:
            raise ValueError(f"it is damaged, or not a pickle ({error})") from None
        return _Unpickler(io.BytesIO(data), encoding="latin1").load()


def _check_mat(stream: IO[bytes], names: tuple[str, ...]) -> None:
    """SciPy trusts the tags of a MAT-file: a wrong size is allocated, and a wrong type crashes it."""
    order = {b"\x00\x01IM": "<", b"\x01\x00MI": ">"}.get(stream.read(128)[124:])
    if order is None:
        raise ValueError("not a MATLAB file of versions 5 to 7; from MATLAB, save it with -v7")
    end, start = stream.seek(0, io.SEEK_END), 128
    while start < end:
        stream.seek(start)
        head = stream.read(1024)
        kind, size = struct.unpack_from(f"{order}II", head.ljust(8, b"\xff"))
        start += 8 + size
        if start > end:
            raise ValueError(f"it is truncated: it has {end} bytes of at least {start}")
        if kind == 15:  # deflated, which packs at most 1,032 bytes into one
            head, size = zlib.decompressobj().decompress(head[8:], 512), 1032 * size
        at, fields = 8, []
        for _ in ("flags", "shape", "name", "values"):
            kind, length = struct.unpack_from(f"{order}II", head.ljust(at + 8, b"\0"), at)
            small = kind >> 16  # the length of a field that fits inside its tag
            fields.append(
                head[at + 4 : at + 4 + small] if small else head[at + 8 : at + 8 + length]
            )
            at += 8 if small else 8 + length + -length % 8
            if not small and length > size or at > 512 and len(fields) < 4:
                raise ValueError("it is damaged: an array is larger than the file")
        if (name := fields[2].decode("latin1")) in names:
            real = 6 <= struct.unpack_from(f"{order}I", fields[0])[0] & 0x8FF <= 15
            if not real or kind & 0xFFFF not in (1, 2, 3, 4, 5, 6, 7, 9, 12, 13):
                raise ValueError(f"{name} is damaged, or not an array of real numbers")


def read_mat(file: File, *names: str) -> list[Array]:
    from scipy.io import loadmat  # slow to import, and only SVHN needs it

    with file.open() as stream:
        _check_mat(stream, names)
        stream.seek(0)
        found = loadmat(stream, variable_names=names)
        if missing := [name for name in names if name not in found]:
            raise ValueError(f"it has no array {missing[0]!r}")
        return [found[name] for name in names]
