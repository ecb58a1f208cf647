"""pylearn2's data sets, read by `symfx.data` from the published files.

`X` has a row of float32 for each example, channel by channel, and `y` has its label.
"""

from __future__ import annotations

import os
import string
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from symfx import data
from symfx.data.published import load_raw
from symfx.util.checks import check_choice
from symfx.util.dtypes import Array

AXES = ("b", 0, 1, "c")
"""pylearn2's usual order of the batch, the rows, the columns and the channels."""

WHITENED = "pylearn2_gcn_whitened"
"""The folder into which pylearn2's script wrote CIFAR-10 with the paper's preprocessing."""


def preprocess(text: str) -> str:
    """Replace each `${NAME}` in a path by the environment's value."""
    try:
        return os.path.expanduser(string.Template(text).substitute(os.environ))
    except KeyError as error:
        raise ValueError(f"{text} needs the environment variable {error}") from None


def _folder(name: str) -> Path:
    """Where a data set lies: under PYLEARN2_DATA_PATH, or else where `symfx data` keeps it."""
    if (root := os.environ.get("PYLEARN2_DATA_PATH")) is None:
        return data.default_folder(name)
    folders = [x for x in Path(root).glob("*") if x.name.lower() == name]
    return folders[0] if folders else Path(root)


class DenseDesignMatrix:
    """Some examples `X`, and their labels `y`."""

    def __init__(self, X: Array, y: Array | None = None, axes: Sequence[Any] = AXES) -> None:
        self.X = X
        self.y = y
        self.axes = axes

    def get_design_matrix(self) -> Array:
        """The examples, as rows."""
        return self.X

    def get_targets(self) -> Array | None:
        """The labels."""
        return self.y

    def get_num_examples(self) -> int:
        """The number of rows."""
        return len(self.X)

    def _take(self, source: data.Dataset, rows: range, start: int | None, stop: int | None) -> None:
        """Take a part of some rows. `y` becomes a column of their classes."""
        if not 0 <= (start or 0) < (stop or len(rows)) <= len(rows):
            raise ValueError(f"cannot take the examples from {start} to {stop} of {len(rows)}")
        part = slice(rows[start:stop].start, rows[start:stop].stop)
        self._shape = source.inputs.shape[1:]
        self.X = source.inputs[part].reshape(part.stop - part.start, -1).astype("float32")
        self.y = source.labels[part, None].astype("uint8")

    def get_topological_view(self, mat: Array | None = None) -> Array:
        """The examples as images, with their axes in the order `axes`."""
        images = (self.X if mat is None else mat).reshape(-1, *self._shape)
        return images.transpose([("b", "c", 0, 1).index(axis) for axis in self.axes])

    def convert_to_one_hot(self) -> None:
        """Replace each label by a row of ten numbers, of which one is 1."""
        assert self.y is not None
        self.y = np.eye(10, dtype="float32")[self.y.ravel()]


def _rows(source: data.Dataset, which_set: str) -> range:
    check_choice("which_set", which_set, ("train", "test"))
    return source.test if which_set == "test" else range(source.test.start)


class MNIST(DenseDesignMatrix):
    """MNIST, with pixels from 0 to 1. `center` subtracts the mean image of the whole `which_set`."""

    def __init__(
        self,
        which_set: str,
        center: bool = False,
        *,
        one_hot: bool | None = False,
        binarize: bool = False,
        start: int | None = None,
        stop: int | None = None,
        axes: Sequence[Any] = AXES,
    ) -> None:
        source = load_raw("mnist", _folder("mnist"))
        rows = _rows(source, which_set)
        pixels = source.inputs / np.float32(255)
        pixels = (pixels > 0.5).astype("float32") if binarize else pixels
        if center:
            pixels -= pixels[rows.start : rows.stop].mean(axis=0)
        self._take(source._replace(inputs=pixels), rows, start, stop)
        self.axes = axes
        if one_hot:
            self.convert_to_one_hot()


class CIFAR10(DenseDesignMatrix):
    """CIFAR-10, with pixels from 0 to 255. `center` subtracts 127.5, and `rescale` divides by that.

    With `gcn`, each image then gets a mean of 0 and that norm.
    """

    def __init__(
        self,
        which_set: str,
        center: bool = False,
        rescale: bool = False,
        gcn: float | None = None,
        *,
        one_hot: bool | None = False,
        start: int | None = None,
        stop: int | None = None,
        axes: Sequence[Any] = AXES,
    ) -> None:
        source = load_raw("cifar10", _folder("cifar10"))
        self._take(source, _rows(source, which_set), start, stop)
        self.axes = axes
        if center:
            self.X -= 127.5
        if rescale:
            self.X /= 127.5
        if gcn is not None:
            self.X -= self.X.mean(axis=1, keepdims=True)
            self.X *= gcn / np.maximum(np.linalg.norm(self.X, axis=1, keepdims=True), 1e-8)
        if one_hot:
            self.convert_to_one_hot()


class SVHN(DenseDesignMatrix):
    """SVHN in the paper's split, with one-hot labels and pixels from 0 to 255.

    A `path` named a copy that pylearn2's script had normalised, and so gives the paper's preprocessing.
    """

    def __init__(
        self,
        which_set: str,
        path: str | None = None,
        center: bool = False,
        scale: bool = False,
        start: int | None = None,
        stop: int | None = None,
        axes: Sequence[Any] = AXES,
    ) -> None:
        check_choice("which_set", which_set, ("splitted_train", "valid", "test"))
        if path is None:
            source = load_raw("svhn", _folder("svhn"))
        else:
            source = _preprocessed("svhn", path)
        rows = {"splitted_train": source.train, "valid": source.valid, "test": source.test}
        self._take(source, rows[which_set], start, stop)
        self.axes = axes
        self.convert_to_one_hot()
        if path is None and center:
            self.X -= 127.5
        if path is None and scale:
            self.X /= 127.5 if center else 255


def _preprocessed(name: str, path: str) -> data.Dataset:
    """A data set with the paper's preprocessing, in place of the copy that pylearn2 kept at `path`."""
    source = data.load(name, _folder(name))
    print(f"symfx: in place of {path}, {name} is preprocessed as in the paper", file=sys.stderr)
    return source


@dataclass(frozen=True)
class Whitened:
    """Stands for one of the pickles in `WHITENED`."""

    path: str


def load(filepath: str) -> Whitened:
    """Name a part of whitened CIFAR-10, for `ZCA_Dataset`. No pickle of pylearn2's is read."""
    path = Path(filepath)
    if path.parent.name != WHITENED or path.stem not in ("train", "test", "preprocessor"):
        raise NotImplementedError(
            f"symfx's serial.load has only the files of {WHITENED}, not {filepath}"
        )
    return Whitened(filepath)


class ZCA_Dataset(DenseDesignMatrix):
    """CIFAR-10 after contrast normalisation and whitening. Its labels are one-hot, unless that is turned off."""

    def __init__(
        self,
        preprocessed_dataset: Whitened,
        preprocessor: Whitened,
        convert_to_one_hot: bool = True,
        start: int | None = None,
        stop: int | None = None,
        axes: Sequence[Any] | None = None,
    ) -> None:
        if not isinstance(preprocessed_dataset, Whitened):
            raise NotImplementedError(
                f"symfx's ZCA_Dataset takes only what serial.load gives for {WHITENED}"
            )
        source = _preprocessed("cifar10", preprocessed_dataset.path)
        self._take(source, _rows(source, Path(preprocessed_dataset.path).stem), start, stop)
        self.axes = axes or AXES
        if convert_to_one_hot:
            self.convert_to_one_hot()
