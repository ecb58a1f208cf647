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
FULL_BATCH = 10_000
"""The number of images in each published batch."""

CIFAR_100 = "this is CIFAR-100, and the task needs CIFAR-10"


def _binary(file: File) -> Part:
    """Read a binary batch, whose records are a label and then the pixels."""
    data = np.frombuffer(file.read(), "uint8")
    if len(data) % (1 + PIXELS):
        if len(data) % (2 + PIXELS) == 0:  # CIFAR-100 has two labels in a record.
            raise ValueError(CIFAR_100)
        raise ValueError(f"it is damaged: {len(data)} bytes are not whole records of {1 + PIXELS}")
    records = data.reshape(-1, 1 + PIXELS)
    return records[:, 1:], records[:, 0]


def _python(file: File) -> Part:
    """Read a Python batch, which is a pickled dictionary."""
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
    """The form whose batches have names that end in `suffix`."""

    def read(files: dict[str, File]) -> Dataset:
        parts = []
        for file in files.values():
            with reading(file.path):
                pixels, labels = read_batch(file)
                parts.append((pixels.reshape(-1, 3, 32, 32), labels_for(pixels, labels)))
        # A binary batch has no header, so only the others show that it lost whole records.
        # The test batch is as large as they are only in the full data set.
        sizes = [len(labels) for _, labels in parts]
        training_sizes = sizes[:-1]
        compared = sizes if max(training_sizes) == FULL_BATCH else training_sizes
        for file, size in zip(files.values(), compared, strict=False):
            if size < max(compared):
                raise DataError(
                    f"{file.path} has {size} images, but other batches have {max(compared)}"
                )
        return join(parts, one_in=10)

    return Form({name + suffix: re.escape(name + suffix) for name in BATCHES}, read)


FORMS = (_form(".bin", _binary), _form("", _python))
