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
"""Yields the preprocessed images of a data set, in float32 chunks."""

PIECE_BYTES = 1 << 22

# An entry ends in these two fields.
IMAGE_BYTES = struct.Struct("<Q")
CHECKSUM = struct.Struct("<I")


def _load(entry: Path) -> Dataset | None:
    """Read an entry of the cache, or return None if it is absent or damaged."""
    try:
        with entry.open("rb") as file:
            end = entry.stat().st_size - CHECKSUM.size
            starts = range(0, end, PIECE_BYTES)
            crc = 0
            for start in tqdm(starts, "checking the cache", delay=1, leave=False, disable=None):
                crc = zlib.crc32(file.read(min(PIECE_BYTES, end - start)), crc)
            json_end = end - IMAGE_BYTES.size
            if json_end < 0 or file.read() != CHECKSUM.pack(crc):
                return None
            file.seek(json_end)
            (json_start,) = IMAGE_BYTES.unpack(file.read(IMAGE_BYTES.size))
            file.seek(json_start)
            shape, labels, valid, test, notes, digest = json.loads(file.read(json_end - json_start))
            inputs = np.memmap(file, "<f4", "c", shape=tuple(shape))
    except OSError:
        return None
    parts = ranges(valid, test, len(labels))
    labels = np.array(labels, "int32")
    return Dataset(
        inputs, labels, *parts, classes=10, divisor=1.0, notes=tuple(notes), digest=digest
    )


def _save(entry: Path, data: Dataset, chunks: Iterator[Array]) -> None:
    """Write an entry of the cache, with `chunks` in place of the data set's images."""
    facts = (
        data.inputs.shape,
        data.labels.tolist(),
        len(data.valid),
        len(data.test),
        data.notes,
        data.digest,
    )
    ending = json.dumps(facts).encode() + IMAGE_BYTES.pack(4 * data.inputs.size)
    images = (chunk.astype("<f4").tobytes() for chunk in chunks)
    entry.parent.mkdir(parents=True, exist_ok=True)
    remove_drafts(entry)
    with atomic(entry) as file:
        crc = 0
        for piece in itertools.chain(images, [ending]):
            file.write(piece)
            crc = zlib.crc32(piece, crc)
        file.write(CHECKSUM.pack(crc))


def preprocessed(
    name: str, content: object, read: Callable[[], Dataset], preprocess: Preprocess
) -> Dataset:
    """What `preprocess` makes of `read()`, from the cache if it is there.

    `content` identifies the files that `read` reads. If the cache cannot be written, this warns,
    and keeps the images in memory.
    """
    entry = cache.folder() / "data" / f"{name}-{cache.digest(content, VERSION)}.bin"
    if (found := _load(entry)) is not None:
        return found
    data = read()
    # The digest is that of the raw bytes, since the floats' last bits depend on the machine's BLAS.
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
