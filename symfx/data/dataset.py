"""What every reader returns, and what it raises."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from symfx.util.dtypes import Array

Part = tuple[Array, Array]
"""Some inputs, and their labels."""

SHUFFLE_SEED = 1234
"""The seed with which readers set examples aside for validation and testing."""


class DataError(ValueError):
    """A data file is missing, damaged or of the wrong kind. The message names it, and the cause."""


class Dataset(NamedTuple):
    """The examples of a classification task, divided for training, validation and testing.

    A network's input is `inputs.astype(float32) / divisor`. `notes` tell the user what was chosen
    for them. `digest` is the same for the same examples, whichever kind of file held them.
    """

    inputs: Array
    """All the examples, along the first axis."""

    labels: Array
    """The class of each example, as an int32 counted from 0."""

    train: range
    """The rows to train on."""

    valid: range
    """The rows to validate on."""

    test: range
    """The rows to test on."""

    classes: int
    """The number of classes."""

    divisor: float
    """What to divide the inputs by: 255 for raw pixels, and 1 for preprocessed values."""

    notes: tuple[str, ...]
    """What the reader chose for the user, one choice to a line."""

    digest: str
    """A SHA-256 hash that identifies the examples, their order and their division into parts."""


def ranges(valid: int, test: int, count: int) -> tuple[range, range, range]:
    """The rows of each part, given the sizes of the last two and of the whole."""
    return (
        range(count - valid - test),
        range(count - valid - test, count - test),
        range(count - test, count),
    )


def assemble(
    inputs: Array,
    labels: Array,
    valid: int,
    test: int,
    *notes: str,
    classes: int = 10,
    divisor: float = 255.0,
) -> Dataset:
    """Make a `Dataset` whose last `test` rows test, and whose `valid` rows before them validate."""
    inputs = np.ascontiguousarray(inputs)
    labels = labels.astype("int32")
    parts = ranges(valid, test, len(labels))
    if not all(parts):
        raise ValueError(f"{len(labels)} examples are too few to train, validate and test on")
    digest = hashlib.sha256(repr((inputs.shape, inputs.dtype.name, valid, test)).encode())
    digest.update(inputs.data)
    digest.update(labels.data)
    return Dataset(inputs, labels, *parts, classes, divisor, notes, digest.hexdigest())


def join(parts: list[Part], one_in: int, *notes: str) -> Dataset:
    """Make a `Dataset` of several parts, of which the last tests.

    Of the other rows, the last ones validate: one row in `one_in`.
    """
    images, labels = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    _, test_labels = parts[-1]
    test = len(test_labels)
    return assemble(images, labels, (len(labels) - test) // one_in, test, *notes)


def shuffled(count: int) -> Array:
    """A permutation that is always the same, since NumPy never changes RandomState's stream."""
    return np.random.RandomState(SHUFFLE_SEED).permutation(count)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn whatever goes wrong in the block into a `DataError` that names the file `name`.

    Given damaged bytes, zlib, zipfile, tarfile, pickle and SciPy raise nearly every exception
    there is, so no list of them would be complete.
    """
    try:
        yield
    except DataError:
        raise
    except ValueError as error:
        raise DataError(f"{name}: {error}") from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise DataError(f"cannot read {name}: {cause}") from error


def whole_numbers(values: Array, what: str, low: int, high: int) -> Array:
    """Convert values to bytes, after checking that they are whole numbers from `low` to `high`."""
    if values.dtype.kind not in "iuf":
        raise ValueError(f"its {what}s have dtype {values.dtype}, and are not numbers")
    whole = values.dtype.kind != "f" or (values == np.rint(values)).all()
    if values.size and not (whole and low <= values.min() and values.max() <= high):
        wrong = values[(values < low) | (values > high) | (values != np.rint(values))][0]
        raise ValueError(f"it holds the {what} {wrong:g}, not a whole number from {low} to {high}")
    return values.astype("uint8", copy=False)


def labels_for(images: Array, labels: Array, low: int = 0) -> Array:
    """Check that each image has one of ten labels, counted from `low`, and return them as bytes."""
    if labels.shape not in ((len(images),), (len(images), 1), (1, len(images))):
        found = f"{len(labels)} labels" if labels.ndim == 1 else f"labels of shape {labels.shape}"
        raise ValueError(f"it has {found} for {len(images)} images")
    if not len(images):
        raise ValueError("it holds no examples")
    return whole_numbers(labels.ravel(), "label", low, low + 9)
