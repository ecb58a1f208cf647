"""What the columns of a user's table mean: the label, identifiers, numbers and categories."""

from __future__ import annotations

import re
from collections import Counter

import numpy as np

from symfx.data.layout import LABEL_NAMES
from symfx.data.numerals import MISSING, numeric, tidy
from symfx.data.sheet import Sheet
from symfx.util.dtypes import Array

IDENTIFIER = re.compile(r"(?i:(.*[ _.-])?id|index|idx|row|#|unnamed: ?\d+)|.*[a-z]I[dD]")
"""Matches the name of a column that may only identify rows."""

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
    # pandas' index has no name, and starts again where tables were joined.
    if name == "" and _counts_up(cells[:10]):
        return True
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


def require_numbers(sheet: Sheet, column: int) -> None:
    """Raise an error for the first cell of a column that is no number."""
    for row, word in enumerate(sheet.words.get(column, ())):
        if word is None:
            continue
        if numeric(word):
            advice = "write it with the same decimal mark as the rest"
        else:
            advice = "correct it or remove the row"
        raise sheet.error_at(row, column, f"expected a number; {advice}")


def labels(sheet: Sheet, column: int) -> Array:
    """The label of each row, as a number or as text. A missing one is an error."""
    if column not in sheet.words:
        return sheet.values[:, column]
    # "None" and "-" are missing among numbers, but are fair names for a class.
    no_label = MISSING - {"none", "-", "."}
    for row, word in enumerate(sheet.words[column]):
        if word is not None and word.lower() in no_label:
            advice = "every row needs a label; fill it in or remove the row"
            raise sheet.error_at(row, column, advice)
    if not is_text(sheet, column):
        # Among numbers, a word that recurs is a class, as the A of 0, 1, ..., A is.
        # One that does not is a typing error.
        counts = Counter(sheet.words[column])
        if 1 in counts.values() or any(word and word.lower() in MISSING for word in counts):
            require_numbers(sheet, column)
    return _categories(sheet, column)


def features(sheet: Sheet, columns: list[int], notes: list[str]) -> Array:
    """A network's inputs: the columns of numbers, and then each column of text as one-hot rows."""
    texts = [column for column in columns if column in sheet.words and is_text(sheet, column)]
    numbers = sorted(set(columns) - set(texts))
    for column in numbers:
        require_numbers(sheet, column)
    parts = [sheet.values.take(numbers, axis=1)]
    for column in texts:
        title = sheet.title(column)
        kinds, codes = np.unique(_categories(sheet, column), return_inverse=True)
        if len(kinds) > min(MOST_CATEGORIES, len(codes) // 2):
            notes.append(f"left out {title}: text with {len(kinds)} different values")
        else:
            notes.append(f"{title} is text: one input for each of its {len(kinds)} values")
            parts.append(codes[:, None] == np.arange(len(kinds)))
    return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
