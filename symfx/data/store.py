"""The disk cache of preprocessed images.

An entry is the float32 images, which are mapped rather than read, then the rest of the Dataset as
JSON, the size of the images, and a CRC-32 of all that.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import struct
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from symfx.codegen import cache  # type: ignore[attr-defined, unused-ignore]
from symfx.data.dataset import Dataset, ranges
from symfx.data.preprocess import VERSION
from symfx.util.dtypes import Array
from symfx.util.files import atomic, remove_drafts

Preprocess = Callable[[Dataset], Iterator[Array]]
STEP = 1 << 22


def _load(entry: Path) -> Dataset | None:
    """None if it is absent or damaged."""
    try:
        with entry.open("rb") as file:
            end, crc = entry.stat().st_size - 4, 0
            for start in tqdm(
                range(0, end, STEP), "checking the cache", delay=1, leave=False, disable=None
            ):
                crc = zlib.crc32(file.read(min(STEP, end - start)), crc)
            if end < 8 or file.read() != struct.pack("<I", crc):
                return None
            file.seek(end - 8)
            size = file.seek(struct.unpack("<Q", file.read(8))[0])
            shape, labels, valid, test, notes, digest = json.loads(file.read(end - 8 - size))
            inputs = np.memmap(file, "<f4", "c", shape=tuple(shape))
    except OSError:
        return None
    parts = ranges(valid, test, len(labels))
    return Dataset(inputs, np.array(labels, "int32"), *parts, 10, 1.0, tuple(notes), digest)


def _save(entry: Path, data: Dataset, chunks: Iterator[Array]) -> None:
    facts = (
        data.inputs.shape,
        data.labels.tolist(),
        len(data.valid),
        len(data.test),
        data.notes,
        data.digest,
    )
    ending = json.dumps(facts).encode() + struct.pack("<Q", 4 * data.inputs.size)
    entry.parent.mkdir(parents=True, exist_ok=True)
    remove_drafts(entry)
    with atomic(entry) as file:
        crc = 0
        for piece in itertools.chain((chunk.astype("<f4").tobytes() for chunk in chunks), [ending]):
            file.write(piece)
            crc = zlib.crc32(piece, crc)
        file.write(struct.pack("<I", crc))


def preprocessed(
    name: str, content: object, read: Callable[[], Dataset], preprocess: Preprocess
) -> Dataset:
    """What `preprocess` makes of `read()`. `content` identifies the files that `read` reads."""
    entry = cache.folder() / "data" / f"{name}-{cache.digest(content, VERSION)}.bin"
    if (found := _load(entry)) is not None:
        return found
    data = read()
    # Of the bytes, not the floats, whose last bits depend on the machine's BLAS.
    digest = hashlib.sha256(f"{data.digest} {name} {VERSION}".encode()).hexdigest()
    data = data._replace(digest=digest, divisor=1.0)
    try:
        _save(entry, data, preprocess(data))
        if (found := _load(entry)) is not None:
            return found
        cause = "it does not read back"
    except OSError as error:
        cause = error.strerror or str(error)
    message = f"cannot write to the data cache {entry.parent} ({cause}); set SYMFX_CACHE_DIR"
    warnings.warn(message, RuntimeWarning, stacklevel=3)
    rows = itertools.chain.from_iterable(preprocess(data))
    inputs = np.fromiter(rows, ("float32", data.inputs[0].size), len(data.labels))
    return data._replace(inputs=inputs.reshape(data.inputs.shape))
