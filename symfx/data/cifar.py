"""CIFAR-10's binary and Python batches."""

from __future__ import annotations

import re
from collections.abc import Callable

import numpy as np

from symfx.data.arrays import read_pickle
from symfx.data.dataset import DataError, Dataset, Part, join, labels_for, reading, whole_numbers
from symfx.data.search import Form
from symfx.data.streams import File

BATCHES = (*(f"data_batch_{i}" for i in range(1, 6)), "test_batch")
PIXELS = 3 * 32 * 32
CIFAR_100 = "this is CIFAR-100, and the task needs CIFAR-10"


def _binary(file: File) -> Part:
    data = np.frombuffer(file.read(), "uint8")
    if len(data) % (1 + PIXELS):
        cause = f"it is damaged: {len(data)} bytes are not whole records of {1 + PIXELS}"
        raise ValueError(cause if len(data) % (2 + PIXELS) else CIFAR_100)
    records = data.reshape(-1, 1 + PIXELS)
    return records[:, 1:], records[:, 0]


def _python(file: File) -> Part:
    content = read_pickle(file)
    items = content.items() if isinstance(content, dict) else ()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in items}
    if not {"data", "labels"} <= batch.keys():
        raise ValueError(CIFAR_100 if "fine_labels" in batch else "it holds no `data` and `labels`")
    pixels = np.asarray(batch["data"])
    if pixels.shape[1:] != (PIXELS,):
        raise ValueError(f"it holds images of shape {pixels.shape[1:]}, not ({PIXELS},)")
    return whole_numbers(pixels, "pixel", 0, 255), np.asarray(batch["labels"])


def _form(suffix: str, read_batch: Callable[[File], Part]) -> Form:
    def read(files: dict[str, File]) -> Dataset:
        parts = []
        for file in files.values():
            with reading(file.path):
                pixels, labels = read_batch(file)
                parts.append((pixels.reshape(-1, 3, 32, 32), labels_for(pixels, labels)))
        # A binary batch has no header, so only its fellows show that it lost whole records.
        sizes = [len(labels) for _, labels in parts]
        expected = sizes if max(sizes[:5]) == 10_000 else sizes[:5]
        for file, size in zip(files.values(), expected, strict=False):
            if size < max(expected):
                raise DataError(
                    f"{file.path} has {size} images, but other batches have {max(expected)}"
                )
        return join(parts, 10)

    return Form({name + suffix: re.escape(name + suffix) for name in BATCHES}, read)


FORMS = (_form(".bin", _binary), _form("", _python))
