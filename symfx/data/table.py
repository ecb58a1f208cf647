"""A user's own classification table, from CSV or .npz."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from symfx.data import columns
from symfx.data.arrays import read_npz, required
from symfx.data.dataset import Dataset, assemble, reading, shuffled
from symfx.data.sheet import read_sheet
from symfx.data.streams import File
from symfx.util.dtypes import Array

Parts = dict[
    str, tuple[Array, Array]
]  # inputs and labels of "train", and perhaps "valid" and "test"
PARTS = {"train": "train|training|", "valid": "valid|val|validation|dev", "test": "test|testing"}
INPUTS, LABELS = "x|data|features|inputs|images", "y|targets?|labels?|class|classes"
CHUNK_CELLS = 1 << 20


def _from_csv(file: File, label: str | None, notes: list[str]) -> Parts:
    sheet = read_sheet(file)
    notes += (
        sheet.notes
        if sheet.names
        else [*sheet.notes, "there is no header: every row is an example"]
    )
    used = sheet.used()
    identifiers = columns.identifiers(sheet)
    kept = [column for column in used if column not in identifiers]
    target, why = columns.label_column(sheet, kept or used, label)
    notes.append(
        f"the label is {sheet.title(target)}, {why}" + ("" if label else "; --label picks another")
    )
    notes += [f"left out {sheet.title(i)}: it identifies rows" for i in identifiers if i != target]
    inputs = columns.features(sheet, [column for column in kept if column != target], notes)
    labels = columns.labels(sheet, target)
    _check_classes(labels, sheet.title(target))
    return {"train": (inputs, labels)}


def _named(arrays: dict[str, Array | None], stem: str, part: str) -> str | None:
    """Such as x_train, train_x or Xtrain."""
    pattern = f"({stem})_?({PARTS[part]})|({PARTS[part]})_?({stem})"
    found = [name for name in arrays if re.fullmatch(pattern, name, re.I)]
    exact = [name for name in found if name != "classes"] or found
    if len(exact) > 1:
        raise ValueError(
            f"the arrays {' and '.join(exact)} could play the same part; keep one, or name the labels with --label"
        )
    return exact[0] if exact else None


def _from_npz(file: File, label: str | None, notes: list[str]) -> Parts:
    arrays = read_npz(file)
    stem = (
        LABELS
        if label is None
        else re.escape(re.sub(r"(?i)^train(ing)?_?|_?train(ing)?$", "", label))
    )
    names = {part: (_named(arrays, INPUTS, part), _named(arrays, stem, part)) for part in PARTS}
    if len(arrays) == 2 and None in names["train"] and label in (None, *arrays):
        # As np.savez(file, x, y) writes them.
        first, second = sorted(
            arrays, key=lambda name: (name == label, -required(arrays, name).size)
        )
        if not any(names["valid"] + names["test"]):
            names["train"] = first, second
    parts = {}
    for part, (x, y) in names.items():
        if x is None or y is None:
            if part == "train" or y is not None:
                raise ValueError(
                    f"expected arrays such as x and {label or 'y'}, or x_train, y_train, x_test and y_test, "
                    f"but it has {', '.join(arrays) or 'none'}; --label names the labels"
                )
            notes += [f"left out {x}: it has no labels"] if x else []
            continue
        inputs, labels = required(arrays, x), _flat_labels(required(arrays, y), y)
        if inputs.dtype.kind not in "biuf" or not inputs.ndim or not inputs.size:
            raise ValueError(
                f"{x} is no table of numbers: it has dtype {inputs.dtype} and shape {inputs.shape}"
            )
        if len(inputs) != len(labels):
            raise ValueError(f"{x} has {len(inputs)} rows, but {y} has {len(labels)}")
        for name, array in ((x, inputs), (y, labels)):
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                where = np.argwhere(~np.isfinite(array))[0].tolist()
                raise ValueError(
                    f"{name}{where} is {array[tuple(where)]}; fill it in or remove the row"
                )
        parts[part] = inputs.reshape(len(inputs), -1), labels
        notes.append(f"read {x}, with the labels {y}")
    if len({(x.shape[1], y.dtype.kind == "U") for x, y in parts.values()}) > 1:
        found = (
            f"{part} has {x.shape[1]} features and {y.dtype} labels"
            for part, (x, y) in parts.items()
        )
        raise ValueError(f"its parts do not match: {'; '.join(found)}")
    _check_classes(np.concatenate([y for _, y in parts.values()]), f"the array {names['train'][1]}")
    return parts


def _flat_labels(labels: Array, name: str) -> Array:
    labels = np.char.decode(labels, "latin1") if labels.dtype.kind == "S" else labels
    if labels.dtype.kind in "biufU" and labels.ndim and labels.size == len(labels):
        return labels.ravel()
    if labels.dtype.kind in "biuf" and labels.ndim == 2:
        if ((labels == 0) | (labels == 1)).all() and (labels.sum(axis=1) == 1).all():
            return labels.argmax(axis=1)
    raise ValueError(
        f"{name} has shape {labels.shape} and dtype {labels.dtype}; expected one label a row, or one-hot rows"
    )


def _listed(kinds: Array, most: int) -> str:
    names = [
        f"{kind:.15g}" if isinstance(kind, float) else str(kind) for kind in kinds[:most].tolist()
    ]
    return ", ".join(names + ["..."] * (len(kinds) > most))


def _check_classes(labels: Array, source: str) -> None:
    kinds = np.unique(labels)
    fractions = kinds.dtype.kind == "f" and (kinds % 1).any()
    if len(kinds) < 2:
        raise ValueError(
            f"every label in {source} is {_listed(kinds, 1)}; choose the label with --label"
        )
    if 3 * len(kinds) > max(len(labels), 9) or (fractions and len(kinds) > 10):
        raise ValueError(
            f"{source} has {len(kinds)} different values in {len(labels)} rows ({_listed(kinds, 3)}), "
            "so it looks continuous, not like classes; symfx classifies: choose the label with --label"
        )


def _standardise(inputs: Array, train: int) -> Array:
    """By the first `train` rows. In float64, so that a large offset does not swamp a small spread."""
    step = CHUNK_CELLS // inputs.shape[1] + 1
    chunks = [inputs[:train][start : start + step] for start in range(0, train, step)]
    result = np.empty(inputs.shape, "float32")
    with np.errstate(over="ignore", invalid="ignore"):
        mean = sum(chunk.sum(axis=0, dtype="float64") for chunk in chunks) / train
        spread = np.sqrt(sum(np.square(chunk - mean).sum(axis=0) for chunk in chunks) / train)
        # Rounding can give a constant column a spread, so its extremes decide. It teaches nothing.
        varies = inputs[:train].min(axis=0) != inputs[:train].max(axis=0)
        scale = varies / np.where(varies, spread, 1)
        for start in range(0, len(inputs), step):
            result[start : start + step] = (inputs[start : start + step] - mean) * scale
    if not (np.isfinite(spread).all() and np.isfinite(result.sum(dtype="float64"))):
        raise ValueError("its values are too large or too small to standardise; rescale them")
    return result


def _split(parts: Parts, notes: list[str]) -> Dataset:
    inputs, labels = parts["train"]
    if not inputs.shape[1]:
        raise ValueError(
            "it has no column of numbers or categories to learn from, beside the label"
        )
    if len(labels) < 6:
        raise ValueError(f"{len(labels)} rows are too few to train, validate and test on")
    absent = [part for part in ("valid", "test") if part not in parts]
    order, share = shuffled(len(labels)), len(labels) // 6
    for part in reversed(absent):
        order, rows = order[:-share], order[-share:]
        parts[part] = inputs[rows], labels[rows]
    parts["train"] = inputs[order], labels[order]
    if absent:
        purpose = " and as many ".join(
            {"valid": "for validation", "test": "for testing"}[p] for p in absent
        )
        notes.append(f"set aside {share} rows {purpose}, at random with a fixed seed")
    inputs, labels = (np.concatenate([parts[part][i] for part in PARTS]) for i in (0, 1))
    kinds, codes = np.unique(labels, return_inverse=True)
    notes.append(f"{len(kinds)} classes: {_listed(kinds, 12)}")
    counts = np.bincount(codes)
    if (counts == 1).any():  # as a slip of the pen, or a last line cut short, would leave
        notes.append(f"only one row has the label {_listed(kinds[counts == 1], 5)}")
    if len(unseen := np.setdiff1d(kinds[counts > 1], labels[: len(order)])):
        notes.append(f"no training row has the label {_listed(unseen, 5)}")
    valid, test = (len(parts[part][1]) for part in ("valid", "test"))
    parts.clear()
    inputs = _standardise(inputs, len(order))
    return assemble(inputs, codes, valid, test, *notes, classes=len(kinds), divisor=1.0)


def load_table(path: Path, label: str | None = None) -> Dataset:
    """Standardised features and their classes, from a delimited text file or an .npz.

    `label` is the name of a column, its number from 1, or the name of an array.
    """
    notes: list[str] = []
    read = _from_npz if path.suffix.lower() == ".npz" else _from_csv
    with reading(path):
        return _split(read(File(path), label, notes), notes)
