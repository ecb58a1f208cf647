"""SVHN's cropped digits, as MATLAB files."""

from __future__ import annotations

import numpy as np

from symfx.data.dataset import (
    SHUFFLE_SEED,
    Dataset,
    Part,
    assemble,
    labels_for,
    reading,
    whole_numbers,
)
from symfx.data.matlab import read_mat
from symfx.data.search import Form
from symfx.data.streams import File
from symfx.util.dtypes import Array

VALIDATION = {"train": (400, 40_000), "extra": (200, 20_000)}
"""For each file: how many of each class validate, and the size from which it gives that many."""


def _part(file: File) -> Part:
    """Read one file, as images of shape (N, 3, 32, 32) and labels from 0 to 9."""
    pixels, labels = read_mat(file, "X", "y")
    with reading(file.path):
        if pixels.ndim != 4 or pixels.shape[:3] != (32, 32, 3):
            raise ValueError(f"X has shape {pixels.shape}, not (32, 32, 3, N)")
        images = whole_numbers(pixels, "pixel", 0, 255).transpose(3, 2, 0, 1)
        # Published files write the digit 0 as 10. Some copies have mended that.
        lowest = 1 if labels.min(initial=1) > 0 else 0
        return images, labels_for(images, labels, lowest) % 10


def _choose_validation(labels: Array, each: int, random: np.random.RandomState) -> Array:
    """A mask of `each` random images of every class, but of no more than half of a class."""
    chosen = np.zeros(len(labels), bool)
    for digit in range(10):
        rows = np.flatnonzero(labels == digit)
        chosen[random.permutation(rows)[: min(each, len(rows) // 2)]] = True
    return chosen


def _read(files: dict[str, File]) -> Dataset:
    """Read the files, set the validation images aside, and shuffle those that train."""
    parts = {role.removesuffix("_32x32.mat"): _part(file) for role, file in files.items()}
    sizes = {name: len(labels) for name, (_, labels) in parts.items()}
    random = np.random.RandomState(SHUFFLE_SEED)
    masks = []
    notes = []
    for name, (most, enough) in VALIDATION.items():
        if name not in parts:
            notes.append(
                f"there is no {name}_32x32.mat, which holds most of the paper's training set"
            )
            continue
        each = max(1, most * min(sizes[name], enough) // enough)
        chosen = _choose_validation(parts[name][1], each, random)
        masks.append(chosen)
        if chosen.sum() < 10 * most:
            notes.append(
                f"{name}_32x32.mat is small: {chosen.sum()} of its images validate, not {10 * most}"
            )

    # Each image goes straight to its row, since a third copy of them all would take 2 GB more.
    validates = np.concatenate(masks)
    valid = int(validates.sum())
    train = len(validates) - valid
    places = np.arange(train + valid + sizes["test"])
    places[np.flatnonzero(~validates)] = random.permutation(train)
    places[np.flatnonzero(validates)] = np.arange(train, train + valid)
    images = np.empty((len(places), 3, 32, 32), "uint8")
    labels = np.empty(len(places), "uint8")
    for name, size in sizes.items():
        rows, places = np.split(places, [size])
        images[rows], labels[rows] = parts.pop(name)
    return assemble(images, labels, valid, sizes["test"], *notes)


ROLES = {
    f"{part}_32x32.mat": rf"(svhn[-_])?{part}(_32x32)?\.mat" for part in ("train", "extra", "test")
}
FORMS = (Form(ROLES, _read, optional=("extra_32x32.mat",)),)
