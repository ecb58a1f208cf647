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
from symfx.data.sheet import Sheet, read_sheet
from symfx.data.streams import File
from symfx.util.dtypes import Array

PIXELS = 28 * 28

VALIDATE_ONE_IN = 6
"""One training example in this many validates: 10,000 of the full set."""


def _images(pixels: Array) -> Array:
    """Check the pixels of some images, and return them as bytes of shape (N, 1, 28, 28)."""
    if pixels.shape[1:] not in ((28, 28), (PIXELS,), (28, 28, 1), (1, 28, 28)):
        raise ValueError(f"it holds images of shape {pixels.shape[1:]}, not (28, 28)")
    return whole_numbers(pixels, "pixel", 0, 255).reshape(-1, 1, 28, 28)


def _join(parts: list[Part], *notes: str) -> Dataset:
    return join(parts, VALIDATE_ONE_IN, *notes)


def _idx(files: dict[str, File]) -> Dataset:
    """Read the four original files."""
    parts = []
    for part in ("train", "t10k"):
        pixels = files[f"{part}-images-idx3-ubyte"]
        labels = files[f"{part}-labels-idx1-ubyte"]
        with reading(pixels.path):
            images = _images(read_idx(pixels, 3))
        with reading(f"{labels.path} (the labels of {pixels.path.name})"):
            parts.append((images, labels_for(images, read_idx(labels, 1))))
    return _join(parts)


def _part(pixels: Array, labels: Array) -> Part:
    return _images(pixels), labels_for(pixels, labels)


def _npz(files: dict[str, File]) -> Dataset:
    """Read Keras's file."""
    arrays = read_npz(files["mnist.npz"])
    train = _part(required(arrays, "x_train"), required(arrays, "y_train"))
    test = _part(required(arrays, "x_test"), required(arrays, "y_test"))
    return _join([train, test])


def _is_sequence(value: object, *lengths: int) -> bool:
    return isinstance(value, tuple | list) and len(value) in lengths


def _pickle(files: dict[str, File]) -> Dataset:
    """Read a pickle of pairs of images and labels.

    That of Theano's tutorials has three pairs, with pixels of k / 256. Early Keras had two, of bytes.
    """
    content = read_pickle(files["mnist.pkl.gz"])
    if not (_is_sequence(content, 2, 3) and all(_is_sequence(part, 2) for part in content)):
        raise ValueError("expected pairs of images and labels for training, validation and testing")
    parts = []
    for images, labels in content:
        pixels = np.asarray(images)
        if pixels.dtype.kind == "f" and pixels.max(initial=0) <= 1:
            pixels = pixels * 256
        parts.append(_part(pixels, np.asarray(labels)))
    return _join(parts)


def _whole_columns(sheet: Sheet, columns: list[int], high: int) -> Array:
    """The values in these columns, which must be whole numbers from 0 to `high`."""
    values = sheet.values.take(columns, axis=1)
    wrong = (values < 0) | (values > high) | (values % 1 != 0)
    if wrong.any():
        row, column = np.argwhere(wrong)[0]
        raise sheet.error_at(row, columns[column], f"expected a whole number from 0 to {high}")
    return values


def _csv_part(file: File, notes: list[str]) -> Part | None:
    """Read a CSV file with an image in each row. If it has no labels, return None."""
    sheet = read_sheet(file)
    notes += [f"{file.path.name}: {note}" for note in sheet.notes]
    used = sheet.used()
    names = [name.lower() for name in sheet.names or ()]
    if names and len(used) > PIXELS and names[used[0]] in ("", "id", "index", "unnamed: 0"):
        del used[0]
    named = [column for column in used if names and names[column] in LABEL_NAMES]
    with reading(file.path):
        if len(used) == PIXELS and not named:
            return None
        if len(used) != 1 + PIXELS:
            raise ValueError(f"it has {len(used)} columns, not a label and {PIXELS} pixels")
        for column in sorted(set(used) & set(sheet.words)):
            require_numbers(sheet, column)
        first, last = used[0], used[-1]
        if named:
            label = named[0]
        elif sheet.values[:, last].any() and not sheet.values[:, first].any():
            label = last  # The column at the other end is a corner, which is nearly always blank.
        else:
            label = first
        used.remove(label)
        labels = _whole_columns(sheet, [label], 9)
        return _part(_whole_columns(sheet, used, 255), labels.ravel())


def _csv(files: dict[str, File]) -> Dataset:
    """Read Kaggle's files. Without labels to test on, a seventh of the rows is set aside."""
    notes: list[str] = []
    parts = {role: _csv_part(file, notes) for role, file in files.items()}
    train = parts["train.csv"]
    test = parts.get("test.csv")
    if train is None:
        raise DataError(f"{files['train.csv'].path} has {PIXELS} columns of pixels, but no labels")
    if test is None:
        images, labels = train
        order = shuffled(len(labels))
        kept, held = np.split(order, [len(order) - len(order) // 7])
        train = images[kept], labels[kept]
        test = images[held], labels[held]
        notes.append(
            f"no test file has labels: set aside {len(held)} training rows for testing, "
            "at random with a fixed seed"
        )
    return _join([train, test], *notes)


IDX = {
    "train-images-idx3-ubyte": r"(?P<set>.*)train[-_]images[-._]idx3[-._]ubyte",
    "train-labels-idx1-ubyte": r"(?P<set>.*)train[-_]labels[-._]idx1[-._]ubyte",
    "t10k-images-idx3-ubyte": r"(?P<set>.*)(t10k|test)[-_]images[-._]idx3[-._]ubyte",
    "t10k-labels-idx1-ubyte": r"(?P<set>.*)(t10k|test)[-_]labels[-._]idx1[-._]ubyte",
}
CSV = {f"{part}.csv": rf"(?P<set>(.*mnist.*)?){part}(_?\d+)?\.csv" for part in ("train", "test")}
FORMS = (
    Form(IDX, _idx),
    Form({"mnist.npz": r"(?P<set>.*mnist.*)\.npz"}, _npz),
    Form({"mnist.pkl.gz": r"(?P<set>.*mnist.*)\.(pkl|pickle)"}, _pickle),
    Form(CSV, _csv, optional=("test.csv",)),
)
