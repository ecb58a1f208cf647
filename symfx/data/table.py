"""A user's own classification table, from CSV or .npz."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from symfx.data import columns
from symfx.data.arrays import Arrays, read_npz, required
from symfx.data.dataset import Dataset, Part, assemble, reading, shuffled
from symfx.data.layout import excerpt
from symfx.data.sheet import read_sheet
from symfx.data.streams import File
from symfx.util.checks import check_choice
from symfx.util.dtypes import Array

Parts = dict[str, Part]
"""The examples of "train", and perhaps those of "valid" and "test"."""

# An array's name joins a pattern for what it holds and one for its part, in either order.
INPUT_PATTERN = "x|data|features|inputs|images"
LABEL_PATTERN = "y|targets?|labels?|class|classes"
PART_PATTERNS = {
    "train": "train|training|",
    "valid": "valid|val|validation|dev",
    "test": "test|testing",
}

HELD_OUT_ONE_IN = 6
"""One row in this many validates, and as many test, unless the file has such parts."""

CHUNK_CELLS = 1 << 20
"""About this many cells are standardised at a time."""

REMEDIES = ("drop", "mean")
"""What can be done about missing values."""


class ReadOptions(NamedTuple):
    """The options of `load_table`."""

    label: str | None
    separator: str | None
    header: bool | int | None
    missing: str | None
    verbatim: bool


def _from_csv(file: File, options: ReadOptions, notes: list[str]) -> Parts:
    """Read a delimited text file, which gives only the part "train"."""
    label = options.label
    sheet = read_sheet(file, options.separator, options.header)
    notes += sheet.notes
    if options.header is None:
        found = f"the header is {excerpt(sheet.names)}" if sheet.names else "there is no header"
        notes.append(f"{found}; --header says otherwise")
    used = sheet.used()
    identifiers = columns.identifiers(sheet)
    kept = [column for column in used if column not in identifiers]
    target, why = columns.label_column(sheet, kept or used, label)
    hint = "" if label else "; --label picks another"
    notes.append(f"the label is {sheet.title(target)}, {why}{hint}")
    notes += [f"left out {sheet.title(i)}: it identifies rows" for i in identifiers if i != target]
    others = [column for column in kept if column != target]
    if options.missing == "drop":
        has_hole = columns.holes(sheet, target, is_label=True)
        for column in set(others).intersection(sheet.words):
            has_hole |= columns.holes(sheet, column)
        _note_dropped("line", sheet.lines[has_hole], len(has_hole), notes)
        sheet = sheet.only(~has_hole)
    inputs = columns.features(sheet, others, options.missing == "mean", options.verbatim, notes)
    merges: list[str] = []
    labels = columns.labels(sheet, target, options.verbatim, merges)
    _check_classes(labels, sheet.title(target) + "".join(f" ({merge})" for merge in merges))
    notes += merges
    return {"train": (inputs, labels)}


def _note_dropped(unit: str, places: Array, total: int, notes: list[str]) -> None:
    """Say which rows have been dropped for a missing value. If that is all of them, raise."""
    if len(places) == total:
        raise ValueError("every row has a missing value; try --missing mean")
    if len(places):
        notes.append(
            f"dropped {len(places)} of {total} rows for a missing value: {unit} {_listed(places, 8)}"
        )


def _find_array(arrays: Arrays, stem: str, part: str) -> str | None:
    """The name that joins the pattern `stem` and a part, such as x_train, train_x or Xtrain."""
    pattern = f"({stem})_?({PART_PATTERNS[part]})|({PART_PATTERNS[part]})_?({stem})"
    found = [name for name in arrays if re.fullmatch(pattern, name, re.I)]
    preferred = [name for name in found if name != "classes"] or found
    if len(preferred) > 1:
        raise ValueError(
            f"the arrays {' and '.join(preferred)} could play the same part; "
            "keep one, or name the labels with --label"
        )
    return preferred[0] if preferred else None


def _array_names(arrays: Arrays, label: str | None) -> dict[str, tuple[str | None, str | None]]:
    """For each part, the names of its inputs and of its labels, where the file has them."""
    label_stem = LABEL_PATTERN
    if label is not None:
        label_stem = re.escape(re.sub(r"(?i)^train(ing)?_?|_?train(ing)?$", "", label))
    names = {
        part: (_find_array(arrays, INPUT_PATTERN, part), _find_array(arrays, label_stem, part))
        for part in PART_PATTERNS
    }
    if len(arrays) == 2 and None in names["train"] and label in (None, *arrays):
        # np.savez(file, x, y) makes up names. Unless `label` says, the smaller array is the labels.
        x, y = sorted(arrays, key=lambda name: (name == label, -required(arrays, name).size))
        if not any(names["valid"] + names["test"]):
            names["train"] = x, y
    return names


def _read_part(arrays: Arrays, x: str, y: str, missing: str | None, notes: list[str]) -> Part:
    """Check the arrays that are called `x` and `y`, and return rows of inputs and their labels."""
    inputs = required(arrays, x)
    labels = _flat_labels(required(arrays, y), y)
    if inputs.dtype.kind not in "biuf" or not inputs.ndim or not inputs.size:
        raise ValueError(
            f"{x} is no table of numbers: it has dtype {inputs.dtype} and shape {inputs.shape}"
        )
    if len(inputs) != len(labels):
        raise ValueError(f"{x} has {len(inputs)} rows, but {y} has {len(labels)}")
    has_hole = np.zeros(len(labels), bool)
    for name, array, remedies in ((x, inputs, REMEDIES), (y, labels, ["drop"])):
        if array.dtype.kind == "f" and (is_hole := ~np.isfinite(array)).any():
            if missing not in remedies:
                where = np.argwhere(is_hole)[0].tolist()
                advice = " or ".join(f"--missing {remedy}" for remedy in remedies)
                raise ValueError(
                    f"{name}{where} is {array[tuple(where)]}; fill it in, or give {advice}"
                )
            has_hole |= is_hole.reshape(len(array), -1).any(axis=1)
    if missing == "drop":
        _note_dropped(f"in {x}, row", np.flatnonzero(has_hole), len(has_hole), notes)
        inputs, labels = inputs[~has_hole], labels[~has_hole]
    return inputs.reshape(len(inputs), -1), labels


def _from_npz(file: File, options: ReadOptions, notes: list[str]) -> Parts:
    """Read the parts that an .npz file has."""
    if options.separator is not None or options.header is not None:
        raise ValueError("--separator and --header are for text, and this is an .npz file")
    label = options.label
    arrays = read_npz(file)
    names = _array_names(arrays, label)
    parts = {}
    for part, (x, y) in names.items():
        if x is not None and y is not None:
            parts[part] = _read_part(arrays, x, y, options.missing, notes)
            notes.append(f"read {x}, with the labels {y}")
        elif part == "train" or y is not None:
            raise ValueError(
                f"expected arrays such as x and {label or 'y'}, or x_train, y_train, x_test and y_test, "
                f"but it has {', '.join(arrays) or 'none'}; --label names the labels"
            )
        elif x:
            notes.append(f"left out {x}: it has no labels")
    if len({(inputs.shape[1], labels.dtype.kind == "U") for inputs, labels in parts.values()}) > 1:
        found = (
            f"{part} has {inputs.shape[1]} features and {labels.dtype} labels"
            for part, (inputs, labels) in parts.items()
        )
        raise ValueError(f"its parts do not match: {'; '.join(found)}")
    _, label_name = names["train"]
    all_labels = np.concatenate([labels for _, labels in parts.values()])
    _check_classes(all_labels, f"the array {label_name}")
    return parts


def _flat_labels(labels: Array, name: str) -> Array:
    """One label for each row, from a vector, a single column or one-hot rows."""
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "latin1")
    if labels.dtype.kind in "biufU" and labels.ndim and labels.size == len(labels):
        return labels.ravel()
    if labels.dtype.kind in "biuf" and labels.ndim == 2:
        if ((labels == 0) | (labels == 1)).all() and (labels.sum(axis=1) == 1).all():
            return np.asarray(labels.argmax(axis=1))
    raise ValueError(
        f"{name} has shape {labels.shape} and dtype {labels.dtype}; "
        "expected one label a row, or one-hot rows"
    )


def _listed(kinds: Array, most: int) -> str:
    """List the first `most` labels for a message."""
    names = [
        f"{kind:.15g}" if isinstance(kind, float) else str(kind) for kind in kinds[:most].tolist()
    ]
    if len(kinds) > most:
        names.append("...")
    return ", ".join(names)


def _check_classes(labels: Array, source: str) -> None:
    """Refuse labels that are all the same, or that look like a continuous quantity."""
    kinds = np.unique(labels)
    has_fractions = kinds.dtype.kind == "f" and (kinds % 1).any()
    if len(kinds) < 2:
        raise ValueError(
            f"every label in {source} is {_listed(kinds, 1)}; choose the label with --label"
        )
    if 3 * len(kinds) > max(len(labels), 9) or (has_fractions and len(kinds) > 10):
        raise ValueError(
            f"{source} has {len(kinds)} different values in {len(labels)} rows ({_listed(kinds, 3)}), "
            "so it looks continuous, not like classes; symfx classifies: choose the label with --label"
        )


def _fill_holes(inputs: Array, train: int, notes: list[str]) -> None:
    """Replace what is not finite by its column's mean over the first `train` rows, or else by 0."""
    is_hole = ~np.isfinite(inputs)
    for column in np.flatnonzero(is_hole.any(axis=0)):
        known = inputs[:train, column][~is_hole[:train, column]]
        inputs[is_hole[:, column], column] = known.mean(dtype="float64") if known.size else 0
    if is_hole.any():
        notes.append(f"filled {is_hole.sum()} missing values with their columns' training means")


def _standardise(inputs: Array, train: int) -> Array:
    """Shift and scale each column to mean 0 and variance 1 over the first `train` rows.

    The arithmetic is in float64, so that a large offset does not swamp a small spread.
    """
    step = CHUNK_CELLS // inputs.shape[1] + 1
    chunks = [inputs[:train][start : start + step] for start in range(0, train, step)]
    result = np.empty(inputs.shape, "float32")
    with np.errstate(over="ignore", invalid="ignore"):
        mean = sum(chunk.sum(axis=0, dtype="float64") for chunk in chunks) / train
        spread = np.sqrt(sum(np.square(chunk - mean).sum(axis=0) for chunk in chunks) / train)
        # A constant column teaches nothing, and becomes 0. Rounding can give it a spread, so its
        # extremes decide.
        varies = inputs[:train].min(axis=0) != inputs[:train].max(axis=0)
        scale = 1 / np.where(varies, spread, np.inf)
        for start in range(0, len(inputs), step):
            result[start : start + step] = (inputs[start : start + step] - mean) * scale
    if not (np.isfinite(spread).all() and np.isfinite(result.sum(dtype="float64"))):
        raise ValueError("its values are too large or too small to standardise; rescale them")
    return result


def _hold_out(parts: Parts, notes: list[str]) -> None:
    """Shuffle the training rows, and move some of them to each part that the file lacks."""
    inputs, labels = parts["train"]
    if not inputs.shape[1]:
        raise ValueError(
            "it has no column of numbers or categories to learn from, beside the label"
        )
    if len(labels) < HELD_OUT_ONE_IN:
        raise ValueError(f"{len(labels)} rows are too few to train, validate and test on")
    purposes = {"valid": "for validation", "test": "for testing"}
    absent = [part for part in purposes if part not in parts]
    order = shuffled(len(labels))
    share = len(labels) // HELD_OUT_ONE_IN
    for part in reversed(absent):
        order, rows = order[:-share], order[-share:]
        parts[part] = inputs[rows], labels[rows]
    parts["train"] = inputs[order], labels[order]
    if absent:
        purpose = " and as many ".join(purposes[part] for part in absent)
        notes.append(f"set aside {share} rows {purpose}, at random with a fixed seed")


def _to_dataset(parts: Parts, missing: str | None, notes: list[str]) -> Dataset:
    """Join the three parts, number the classes and standardise the inputs."""
    all_inputs, all_labels = zip(*(parts.pop(part) for part in PART_PATTERNS), strict=True)
    train, valid, test = map(len, all_labels)
    inputs = np.concatenate(all_inputs)
    labels = np.concatenate(all_labels)
    del all_inputs  # This frees the parts before standardising makes another copy.
    kinds, codes = np.unique(labels, return_inverse=True)
    notes.append(f"{len(kinds)} classes: {_listed(kinds, 12)}")
    counts = np.bincount(codes)
    if (counts == 1).any():  # A typing error, or a last line that was cut short, leaves one.
        notes.append(f"only one row has the label {_listed(kinds[counts == 1], 5)}")
    unseen = np.setdiff1d(kinds[counts > 1], labels[:train])
    if len(unseen):
        notes.append(f"no training row has the label {_listed(unseen, 5)}")
    if missing == "mean":
        _fill_holes(inputs, train, notes)
    inputs = _standardise(inputs, train)
    return assemble(inputs, codes, valid, test, *notes, classes=len(kinds), divisor=1.0)


def load_table(
    path: str | os.PathLike[str],
    label: str | None = None,
    *,
    separator: str | None = None,
    header: bool | int | None = None,
    missing: str | None = None,
    verbatim: bool = False,
) -> Dataset:
    """Load standardised features and their classes from a delimited text file or an .npz.

    `label` is the name of a column, its number from 1, or the name of an array. `header` says
    whether the first row is one, or on which line it is. `missing` is "drop" for the rows with a
    missing value, or "mean" to fill those in. `verbatim` keeps all spellings of a class apart.
    """
    if missing is not None:
        check_choice("missing", missing, REMEDIES)
    if separator is not None and len(separator) != 1:
        raise ValueError(f"the separator must be one character, not {separator!r}")
    path = Path(path)
    notes: list[str] = []
    read = _from_npz if path.suffix.lower() == ".npz" else _from_csv
    with reading(path):
        parts = read(File(path), ReadOptions(label, separator, header, missing, verbatim), notes)
        _hold_out(parts, notes)
        return _to_dataset(parts, missing, notes)
