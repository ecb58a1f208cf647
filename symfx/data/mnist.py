"""MNIST and Fashion-MNIST, in the forms that they are published in."""

from __future__ import annotations

import numpy as np

from symfx.data.arrays import read_idx, read_npz, read_pickle, required
from symfx.data.columns import require_numbers
from symfx.data.dataset import (
    DataError,
    Dataset,
    Part,
    join,
    labels_for,
    reading,
    shuffled,
    whole_numbers,
)
from symfx.data.layout import LABEL_NAMES
from symfx.data.search import Form
from symfx.data.sheet import read_sheet
from symfx.data.streams import File
from symfx.util.dtypes import Array


def _images(pixels: Array) -> Array:
    if pixels.shape[1:] not in ((28, 28), (784,), (28, 28, 1), (1, 28, 28)):
        raise ValueError(f"it holds images of shape {pixels.shape[1:]}, not (28, 28)")
    return whole_numbers(pixels, "pixel", 0, 255).reshape(-1, 1, 28, 28)


def _join(parts: list[Part], *notes: str) -> Dataset:
    """A sixth of the training examples validate: 10,000 of the full set."""
    return join(parts, 6, *notes)


def _idx(files: dict[str, File]) -> Dataset:
    parts = []
    for part in ("train", "t10k"):
        pixels, labels = files[f"{part}-images-idx3-ubyte"], files[f"{part}-labels-idx1-ubyte"]
        with reading(pixels.path):
            images = _images(read_idx(pixels, 3))
        with reading(f"{labels.path} (the labels of {pixels.path.name})"):
            parts.append((images, labels_for(images, read_idx(labels, 1))))
    return _join(parts)


def _part(pixels: Array, labels: Array) -> Part:
    return _images(pixels), labels_for(pixels, labels)


def _npz(files: dict[str, File]) -> Dataset:
    arrays = read_npz(files["mnist.npz"])
    return _join(
        [_part(required(arrays, f"x_{p}"), required(arrays, f"y_{p}")) for p in ("train", "test")]
    )


def _pickle(files: dict[str, File]) -> Dataset:
    """Theano's tutorials have three parts, with pixels of k / 256; early Keras had two, of bytes."""
    content = read_pickle(files["mnist.pkl.gz"])
    listed = isinstance(content, tuple | list) and len(content) in (2, 3)
    if not listed or not all(isinstance(part, tuple | list) and len(part) == 2 for part in content):
        raise ValueError("expected pairs of images and labels for training, validation and testing")
    parts = []
    for images, labels in content:
        pixels = np.asarray(images)
        scaled = pixels.dtype.kind == "f" and pixels.max(initial=0) <= 1
        parts.append(_part(pixels * 256 if scaled else pixels, np.asarray(labels)))
    return _join(parts)


def _csv_part(file: File, notes: list[str]) -> Part | None:
    """None for images without labels."""
    sheet = read_sheet(file)
    notes += [f"{file.path.name}: {note}" for note in sheet.notes]
    used = sheet.used()
    names = [name.lower() for name in sheet.names or ()]
    if names and len(used) > 784 and names[used[0]] in ("", "id", "index", "unnamed: 0"):
        del used[0]
    named = [column for column in used if names and names[column] in LABEL_NAMES]
    with reading(file.path):
        if len(used) == 784 and not named:
            return None
        if len(used) != 785:
            raise ValueError(f"it has {len(used)} columns, not a label and 784 pixels")
        for column in sorted(set(used) & set(sheet.words)):
            require_numbers(sheet, column)
        # The last column is a corner, which is blank in nearly every image.
        first, last = (np.count_nonzero(sheet.values[:, used[i]]) for i in (0, -1))
        label = named[0] if named else used[-1] if last and not first else used[0]
        used.remove(label)
        for columns, high in (([label], 9), (used, 255)):
            values = sheet.values.take(columns, axis=1)
            wrong = (values < 0) | (values > high) | (values % 1 != 0)
            if wrong.any():
                row, column = np.argwhere(wrong)[0]
                raise sheet.wrong(row, columns[column], f"expected a whole number from 0 to {high}")
        return _part(values, sheet.values[:, label])


def _csv(files: dict[str, File]) -> Dataset:
    notes: list[str] = []
    parts = {role: _csv_part(file, notes) for role, file in files.items()}
    train, test = parts["train.csv"], parts.get("test.csv")
    if train is None:
        raise DataError(f"{files['train.csv'].path} has 784 columns of pixels, but no labels")
    if test is None:
        images, labels = train
        order = shuffled(len(labels))
        kept, held = np.split(order, [len(order) - len(order) // 7])
        train, test = (images[kept], labels[kept]), (images[held], labels[held])
        notes.append(
            f"no test file has labels: set aside {len(held)} training rows for testing, "
            "at random with a fixed seed"
        )
    return _join([train, test], *notes)


IDX = {
    f"{part}-{kind}-idx{ndim}-ubyte": rf"(?P<set>.*){names}[-_]{kind}[-._]idx{ndim}[-._]ubyte"
    for part, names in (("train", "train"), ("t10k", "(t10k|test)"))
    for kind, ndim in (("images", 3), ("labels", 1))
}
CSV = {f"{part}.csv": rf"(?P<set>(.*mnist.*)?){part}(_?\d+)?\.csv" for part in ("train", "test")}
FORMS = (
    Form(IDX, _idx),
    Form({"mnist.npz": r"(?P<set>.*mnist.*)\.npz"}, _npz),
    Form({"mnist.pkl.gz": r"(?P<set>.*mnist.*)\.(pkl|pickle)"}, _pickle),
    Form(CSV, _csv, optional=("test.csv",)),
)
