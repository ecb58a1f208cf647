"""Reading MNIST's four IDX files, plain or gzipped."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from symfx.dtypes import Array

SAMPLE = Path(__file__).parent / "sample"
CLASSES = 10


class DataError(ValueError):
    """A data file is missing or damaged."""


class Dataset(NamedTuple):
    """All the examples, and the rows of each part."""

    images: Array  # bytes, one row for each example
    labels: Array
    train: range
    valid: range
    test: range


def read_idx(path: Path, ndim: int) -> Array:
    """An IDX array of bytes. Gzip is recognised by the content, since browsers unpack on the sly."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from None
    start = 4 + 4 * ndim
    if len(data) < start or data[:4] != bytes([0, 0, 8, ndim]):
        raise DataError(
            f"{path} is not an IDX file of bytes with {ndim} axes: it starts with {data[:8]!r}"
        )
    shape = struct.unpack(f">{ndim}I", data[4:start])
    if len(data) - start != math.prod(shape):
        raise DataError(
            f"{path} is damaged: its header gives shape {shape}, which is {math.prod(shape)} bytes, "
            f"but it holds {len(data) - start}"
        )
    return np.frombuffer(data, "uint8", offset=start).reshape(shape)


def _find(folder: Path, stem: str, ndim: int) -> Path:
    names = [f"{stem}{dash}idx{ndim}-ubyte{suffix}" for dash in "-." for suffix in ("", ".gz")]
    for name in names:
        if (folder / name).is_file():
            return folder / name
    raise DataError(f"{folder} has no {names[0]} or {names[1]}")


def _read_part(folder: Path, part: str) -> tuple[Array, Array]:
    image_file, label_file = _find(folder, f"{part}-images", 3), _find(folder, f"{part}-labels", 1)
    images, labels = read_idx(image_file, 3), read_idx(label_file, 1)
    if images.shape[1:] != (28, 28):
        raise DataError(f"{image_file} holds images of shape {images.shape[1:]}, not (28, 28)")
    if len(images) != len(labels):
        raise DataError(
            f"{image_file} has {len(images)} images, but {label_file} has {len(labels)} labels"
        )
    if labels.max(initial=0) >= CLASSES:
        raise DataError(f"{label_file} holds the label {labels.max()}, which is not a digit")
    return images.reshape(-1, 28 * 28), labels


def load(folder: Path) -> Dataset:
    """The last sixth of the training file validates: 10,000 examples of the full set."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder; it should hold MNIST's four IDX files")
    (images, labels), (test_images, test_labels) = (
        _read_part(folder, p) for p in ("train", "t10k")
    )
    count = len(images)
    split = count - count // 6
    parts = range(split), range(split, count), range(count, count + len(test_images))
    return Dataset(
        np.concatenate([images, test_images]), np.concatenate([labels, test_labels]), *parts
    )
