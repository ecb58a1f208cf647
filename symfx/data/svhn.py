"""SVHN's cropped digits, as MATLAB files."""

from __future__ import annotations

import numpy as np

from symfx.data.dataset import Dataset, Part, assemble, labels_for, reading, whole_numbers
from symfx.data.matlab import read_mat
from symfx.data.search import Form
from symfx.data.streams import File

# How many of each class validate, and the size from which a file gives that many.
VALIDATION = {"train": (400, 40_000), "extra": (200, 20_000)}


def _part(file: File) -> Part:
    pixels, labels = read_mat(file, "X", "y")
    with reading(file.path):
        if pixels.ndim != 4 or pixels.shape[:3] != (32, 32, 3):
            raise ValueError(f"X has shape {pixels.shape}, not (32, 32, 3, N)")
        images = whole_numbers(pixels, "pixel", 0, 255).transpose(3, 2, 0, 1)
        # Published files write the digit 0 as 10. Some copies have mended that.
        return images, labels_for(images, labels, low=int(labels.min(initial=1) > 0)) % 10


def _read(files: dict[str, File]) -> Dataset:
    parts = {role.partition("_")[0]: _part(file) for role, file in files.items()}
    random = np.random.RandomState(1234)
    held, notes = [], []
    for name, (most, enough) in VALIDATION.items():
        if name not in parts:
            notes.append(
                f"there is no {name}_32x32.mat, which holds most of the paper's training set"
            )
            continue
        labels = parts[name][1]
        each = max(1, most * min(len(labels), enough) // enough)
        chosen = np.zeros(len(labels), bool)
        for digit in range(10):
            rows = np.flatnonzero(labels == digit)
            chosen[random.permutation(rows)[: min(each, len(rows) // 2)]] = True
        held.append(chosen)
        if chosen.sum() < 10 * most:
            notes.append(
                f"{name}_32x32.mat is small: {chosen.sum()} of its images validate, not {10 * most}"
            )

    # Each image goes straight to its row, since a third copy of them all would take 2 GB more.
    validates, test = np.concatenate(held), len(parts["test"][1])
    rest = len(validates) - int(validates.sum())
    places = np.arange(len(validates) + test)
    places[np.flatnonzero(~validates)] = random.permutation(rest)
    places[np.flatnonzero(validates)] = np.arange(rest, len(validates))
    images, labels = np.empty((len(places), 3, 32, 32), "uint8"), np.empty(len(places), "uint8")
    for name in list(parts):
        rows, places = np.split(places, [len(parts[name][1])])
        images[rows], labels[rows] = parts.pop(name)
    return assemble(images, labels, len(validates) - rest, test, *notes)


ROLES = {
    f"{part}_32x32.mat": rf"(svhn[-_])?{part}(_32x32)?\.mat" for part in ("train", "extra", "test")
}
FORMS = (Form(ROLES, _read, optional=("extra_32x32.mat",)),)
