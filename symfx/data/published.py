"""Loading one of the paper's data sets from wherever a user keeps it."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from symfx.data import cifar, mnist, preprocess, svhn
from symfx.data.dataset import DataError, Dataset
from symfx.data.search import Copy, NotFound, find
from symfx.data.store import preprocessed

SAMPLE = Path(__file__).parent / "sample"
"""The folder of a bundled sample of MNIST, with 6,400 digits."""

KINDS = {
    "mnist": (mnist.FORMS, None, "MNIST (IDX files, mnist.npz, mnist.pkl.gz or mnist_train.csv)"),
    "cifar10": (cifar.FORMS, preprocess.whiten, "CIFAR-10 (data_batch_1 and the rest)"),
    "svhn": (svhn.FORMS, preprocess.normalise_locally, "SVHN (train_32x32.mat and test_32x32.mat)"),
}
"""For each data set: its published forms, its preprocessing, and what an error calls it."""


def _signature(data: Dataset) -> bytes:
    """A summary of the examples that does not depend on their order.

    The CSV and IDX files of one archive may hold the same examples in different orders.
    """
    sums = data.inputs.reshape(len(data.labels), -1).sum(axis=1, dtype="int64")
    return np.sort(10 * sums + data.labels).tobytes()


def _read_consistent(copies: list[Copy]) -> Dataset:
    """Read the first copy, and check that the others hold the same examples."""
    data = copies[0].read()
    if any(_signature(copy.read()) != _signature(data) for copy in copies[1:]):
        listed = "".join(f"\n  {copy}" for copy in copies)
        raise DataError(f"found different data sets; give the path of the one you mean:{listed}")
    return data


def _check_not_cifar100(path: Path) -> None:
    """Raise an error if a path, its folder or an entry in it has the name of CIFAR-100."""
    entries = path.glob("*") if path.is_dir() else ()
    for place in (path, path.parent, *entries):
        if re.match(r"cifar.?100", place.name, re.I):
            raise DataError(f"{place}: {cifar.CIFAR_100}") from None


def _copies(name: str, path: str | os.PathLike[str]) -> list[Copy]:
    """The copies of a data set that lie at a path."""
    if name not in KINDS:
        raise ValueError(f"there is no data set {name!r}; choose from {', '.join(KINDS)}")
    forms, _, expected = KINDS[name]
    try:
        return find(Path(path), forms, expected)
    except NotFound:
        if name == "cifar10":
            _check_not_cifar100(Path(path))
        raise


def load_raw(name: str, path: str | os.PathLike[str]) -> Dataset:
    """As `load`, but with the bytes of the pixels as they are."""
    return _read_consistent(_copies(name, path))


def load(name: str, path: str | os.PathLike[str]) -> Dataset:
    """Load the data set "mnist", "cifar10" or "svhn", split and preprocessed as in the paper.

    `path` is a folder to search, an archive, or one of the files.

    >>> data = load("mnist", SAMPLE)
    >>> data.inputs.shape, data.valid
    ((6400, 1, 28, 28), range(4500, 5400))
    """
    copies = _copies(name, path)
    _, prepare, _ = KINDS[name]
    if prepare is None:
        data = _read_consistent(copies)
    else:
        # An archive and what was unpacked from it are one, so they share a cache entry.
        distinct = {copy.fingerprint(): copy for copy in reversed(copies)}
        others = [copy for copy in distinct.values() if copy is not copies[0]]
        data = preprocessed(
            name, sorted(distinct), lambda: _read_consistent([copies[0], *others]), prepare
        )
    return data._replace(notes=(f"read {copies[0]}", *data.notes))
