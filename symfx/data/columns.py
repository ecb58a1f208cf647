"""What the columns of a user's table mean: the label, identifiers, numbers and categories."""

from __future__ import annotations

import re
from collections import Counter, defaultdict

import numpy as np

from symfx.data.layout import LABEL_NAMES
from symfx.data.numerals import MISSING, numeric, tidy
from symfx.data.sheet import Sheet
from symfx.util.dtypes import Array

IDENTIFIER = re.compile(
    r"(?i:(.*[ _.-])?id|index|idx|row|#|level_\d+|unnamed: ?\d+(\.\d+)?)|.*[a-z]I[dD]"
)
"""Matches the name of a column that may only identify rows."""

PANDAS_INDEX = re.compile(r"|index|level_\d+|Unnamed: \d+(\.\d+)?")
"""Matches the names under which pandas writes an index."""

NO_LABEL = MISSING - {"none", "-", "."}
"""The ways of leaving a label out. "None" and "-" are fair names for a class."""

MOST_CATEGORIES = 100
"""A column with more different values than this is not taken for categories."""


def is_text(sheet: Sheet, column: int) -> bool:
    """Whether words outnumber numbers in a column. Missing values count as neither."""
    words = 0
    numbers = 0
    for word, count in Counter(sheet.words.get(column, ())).items():
        if word is None or numeric(word):
            numbers += count
        elif word.lower() not in MISSING:
            words += count
    return words > numbers


def identifiers(sheet: Sheet) -> list[int]:
    """The columns that only name or number the rows."""
    used = sheet.used()
    return [column for column in used if _identifies_rows(sheet, column, column == used[0])]


def _identifies_rows(sheet: Sheet, column: int, is_first: bool) -> bool:
    name = sheet.names[column] if sheet.names else None
    is_named_so = name is not None and bool(IDENTIFIER.fullmatch(name) or (is_first and not name))
    if not (is_first or is_named_so):
        return False
    if name is not None and name.lower() == "id":
        return True
    has_words = column in sheet.words
    cells = _categories(sheet, column) if has_words else sheet.values[:, column].astype(float)
    # pandas' index repeats where rows were sampled or tables were joined.
    if name is not None and not has_words and PANDAS_INDEX.fullmatch(name):
        return name != "index" or not (cells % 1).any()
    # A `store_id` that recurs is a feature.
    is_unique = len(np.unique(cells)) == len(cells) and (has_words or not (cells % 1).any())
    return (is_named_so and is_unique) or (is_first and _counts_up(cells))


def _counts_up(cells: Array) -> bool:
    """Whether cells number the rows, which in a sorted table would give the class away."""
    return cells.dtype.kind != "U" and cells[0] in (0, 1) and bool((np.diff(cells) == 1).all())


def label_column(sheet: Sheet, columns: list[int], label: str | None) -> tuple[int, str]:
    """The column that `label` names, or else the likeliest of `columns`; and the reason."""
    names = sheet.names or [""] * sheet.values.shape[1]
    if label is not None:
        return _column_called(sheet, names, label), "as asked"
    lowered = [name.casefold() for name in names]
    for name in LABEL_NAMES:
        found = [i for i in columns if lowered[i] == name]
        if len(found) > 1:
            raise ValueError(f"{len(found)} columns are called {name!r}; give --label a number")
        if not found:
            continue
        # Beside an x, y is a coordinate, unless its values say otherwise.
        is_coordinate = name == "y" and "x" in lowered and not _is_discrete(sheet, found[0])
        if not is_coordinate:
            return found[0], "by its name"
    texts = [i for i in columns if is_text(sheet, i)]
    if len(texts) == 1:
        return texts[0], "the only one of text"
    first, last = columns[0], columns[-1]
    if not (texts or sheet.names) and _is_discrete(sheet, first) and not _is_discrete(sheet, last):
        return first, "the first, as the last does not look like classes"
    return last, "the last"


def _column_called(sheet: Sheet, names: list[str], label: str) -> int:
    """Find a column by its exact name, by its name in any case, or by its number from 1."""
    wanted = tidy(label)
    used = sheet.used()
    found = (
        [i for i in used if names[i] == wanted]
        or [i for i in used if names[i].casefold() == wanted.casefold()]
        or [i for i in used if str(i + 1) == wanted]
    )
    if len(found) == 1:
        return found[0]
    advice = f"--label takes a number from 1 to {len(names)}"
    if sheet.names:
        advice += ", or one of " + ", ".join(repr(name) for name in names[:12] if name)
    raise ValueError(f"it has {len(found) or 'no'} columns called {label!r}; {advice}")


def _is_discrete(sheet: Sheet, column: int) -> bool:
    """Whether a column looks like classes: words, or a few whole numbers."""
    if is_text(sheet, column):
        return True
    values, counts = np.unique(sheet.values[:, column], return_counts=True)
    are_few = len(values) <= min(MOST_CATEGORIES, counts.sum() // 2)
    # In a wide table, a column that is nearly constant is the corner of an image.
    is_corner = len(sheet.used()) > 100 and counts.max() > 0.9 * counts.sum()
    return are_few and not is_corner and not (values % 1).any()


def _categories(sheet: Sheet, column: int) -> Array:
    """The cells as text, where `Yes`, `YES` and `yes.` are one. Single letters keep their case."""
    cells = [sheet.cell(row, column) for row in range(len(sheet.lines))]
    return np.array(
        [cell.casefold().removesuffix(".") if len(cell) > 1 else cell for cell in cells]
    )


def _note_merges(title: str, written: Array, merged: Array, notes: list[str]) -> None:
    """Say which different spellings in a column have been taken for one value."""
    spellings = defaultdict(list)
    for value, text in dict.fromkeys(zip(merged.tolist(), written.tolist(), strict=True)):
        spellings[value].append(text)
    groups = [texts for texts in spellings.values() if len(texts) > 1]
    if groups:
        listed = "; ".join(" = ".join(map(repr, texts[:6])) for texts in groups[:6])
        notes.append(f"in {title}, {listed}; --verbatim keeps such spellings apart")


def holes(sheet: Sheet, column: int, is_label: bool = False) -> Array:
    """Which cells of a column are missing. In a feature of text, that is one more category."""
    if not is_text(sheet, column):
        missing = MISSING
    else:
        missing = NO_LABEL if is_label else frozenset()
    words = sheet.words.get(column, [None] * len(sheet.lines))
    return np.array([word is not None and word.lower() in missing for word in words], bool)


def require_numbers(sheet: Sheet, column: int, allows_holes: bool = False) -> None:
    """Raise an error for the first cell of a column that is no number."""
    for row, word in enumerate(sheet.words.get(column, ())):
        if word is None or (allows_holes and word.lower() in MISSING):
            continue
        if word.lower() in MISSING:
            advice = "fill it in, or give --missing drop or --missing mean"
        elif numeric(word):
            advice = "write it with the same decimal mark as the rest"
        else:
            advice = "correct it or remove the row"
        raise sheet.error_at(row, column, f"expected a number; {advice}")


def labels(sheet: Sheet, column: int, verbatim: bool, notes: list[str]) -> Array:
    """The label of each row, as a number or as text. A missing one is an error."""
    found = sheet.values[:, column]
    if column in sheet.words:
        for row in np.flatnonzero(holes(sheet, column, is_label=True)):
            advice = "every row needs a label; fill it in, or give --missing drop"
            raise sheet.error_at(int(row), column, advice)
        # Among numbers, a word that recurs is a class, as the A of 0, 1, ..., A is.
        # One that does not is a typing error.
        if not is_text(sheet, column) and 1 in Counter(sheet.words[column]).values():
            require_numbers(sheet, column)
        found = _categories(sheet, column)
    written = sheet.as_written(column)
    if verbatim:
        return written.astype(str) if len(set(written)) > len(np.unique(found)) else found
    _note_merges(sheet.title(column), written, found, notes)
    return found


def features(
    sheet: Sheet, columns: list[int], allows_holes: bool, verbatim: bool, notes: list[str]
) -> Array:
    """A network's inputs: the columns of numbers, and then each column of text as one-hot rows.

    If it `allows_holes`, a missing number becomes NaN.
    """
    texts = [column for column in columns if column in sheet.words and is_text(sheet, column)]
    numbers = sorted(set(columns) - set(texts))
    values = sheet.values.take(numbers, axis=1)
    for place, column in enumerate(numbers):
        require_numbers(sheet, column, allows_holes)
        if column in sheet.words:
            values = values.astype("float64", copy=False)
            values[holes(sheet, column), place] = np.nan
    parts = [values]
    for column in texts:
        title = sheet.title(column)
        written = np.array([sheet.cell(row, column) for row in range(len(sheet.lines))])
        categories = written if verbatim else _categories(sheet, column)
        kinds, codes = np.unique(categories, return_inverse=True)
        if len(kinds) > min(MOST_CATEGORIES, len(codes) // 2):
            notes.append(f"left out {title}: text with {len(kinds)} different values")
        else:
            notes.append(f"{title} is text: one input for each of its {len(kinds)} values")
            _note_merges(title, written, categories, notes)
            parts.append(codes[:, None] == np.arange(len(kinds)))
    return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
