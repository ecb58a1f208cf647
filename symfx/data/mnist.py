"""MNIST and Fashion-MNIST, in the forms that they are published in."""

from __future__ import annotations

import numpy as np

from symfx.data.arrays import read_idx
from symfx.data.dataset import Dataset, assemble, labels_for, reading, whole_numbers
from symfx.data.search import File, Form
from symfx.dtypes import Array

Part = tuple[Array, Array]


def _images(pixels: Array) -> Array:
    if pixels.shape[1:] not in ((28, 28), (784,), (28, 28, 1), (1, 28, 28)):
        raise ValueError(f"it holds images of shape {pixels.shape[1:]}, not (28, 28)")
    return whole_numbers(pixels, "pixel", 0, 255).reshape(-1, 1, 28, 28)


def _join(parts: list[Part], *notes: str) -> Dataset:
    """The last part tests. Of the others, the last sixth validates: 10,000 of the full set."""
    images, labels = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    test = len(parts[-1][1])
    return assemble(images, labels, (len(labels) - test) // 6, test, *notes)


def _idx(files: dict[str, File]) -> Dataset:
    parts = []
    for part in ("train", "t10k"):
        pixels, labels = files[f"{part}-images-idx3-ubyte"], files[f"{part}-labels-idx1-ubyte"]
        with reading(pixels.path):
            images = _images(read_idx(pixels, 3))
        with reading(f"{labels.path} (the labels of {pixels.path.name})"):
            parts.append((images, labels_for(images, read_idx(labels, 1))))
    return _join(parts)


IDX = {
    f"{part}-{kind}-idx{ndim}-ubyte": rf"(?P<set>.*){names}[-_]{kind}[-._]idx{ndim}[-._]ubyte"
    for part, names in (("train", "train"), ("t10k", "(t10k|test)"))
    for kind, ndim in (("images", 3), ("labels", 1))
}
FORMS = (Form(IDX, _idx),)
