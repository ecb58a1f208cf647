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
MOST_CATEGORIES = 100


def is_text(sheet: Sheet, column: int) -> bool:
    """Whether words outnumber numbers. Missing values count as neither."""
    lead = 0
    for word, count in Counter(sheet.words.get(column, ())).items():
        if word is None or numeric(word):
            lead -= count
        elif word.lower() not in MISSING:
            lead += count
    return lead > 0


def identifiers(sheet: Sheet) -> list[int]:
    """The columns that only name or number the rows."""
    found, used = [], sheet.used()
    for column in used:
        name = sheet.names[column] if sheet.names else None
        first = column == used[0]
        named = name is not None and bool(IDENTIFIER.fullmatch(name) or (first and not name))
        if first or named:
            text = column in sheet.words
            cells = _categories(sheet, column) if text else sheet.values[:, column].astype(float)
            unique = len(np.unique(cells)) == len(cells) and (text or not (cells % 1).any())
            # A `store_id` that recurs is a feature, but pandas' index restarts in joined tables.
            certain = name is not None and (
                name.lower() == "id" or (not name and _counts(cells[:10]))
            )
            if certain or (named and unique) or (first and _counts(cells)):
                found.append(column)
    return found


def _counts(cells: Array) -> bool:
    """Whether they number the rows, which in a sorted table would give the class away."""
    return cells.dtype.kind != "U" and cells[0] in (0, 1) and bool((np.diff(cells) == 1).all())


def label_column(sheet: Sheet, columns: list[int], label: str | None) -> tuple[int, str]:
    """The column, and why."""
    names = sheet.names or [""] * sheet.values.shape[1]
    lowered = [name.casefold() for name in names]
    if label is not None:
        wanted = tidy(label)
        found = [i for i in sheet.used() if names[i] == wanted]
        found = found or [i for i in sheet.used() if lowered[i] == wanted.casefold()]
        found = found or [i for i in sheet.used() if str(i + 1) == wanted]
        if len(found) != 1:
            listed = (
                f", or one of {', '.join(map(repr, filter(None, names[:12])))}"
                if sheet.names
                else ""
            )
            raise ValueError(
                f"it has {len(found) or 'no'} columns called {label!r}; "
                f"--label takes a number from 1 to {len(names)}{listed}"
            )
        return found[0], "as asked"
    texts = [i for i in columns if is_text(sheet, i)]
    for name in LABEL_NAMES:
        found = [i for i in columns if lowered[i] == name]
        if len(found) > 1:
            raise ValueError(f"{len(found)} columns are called {name!r}; give --label a number")
        # Beside an x, y is a coordinate, unless its values say otherwise.
        if found and not (name == "y" and "x" in lowered and not _discrete(sheet, found[0])):
            return found[0], "by its name"
    if len(texts) == 1:
        return texts[0], "the only one of text"
    first, last = columns[0], columns[-1]
    if not (texts or sheet.names) and _discrete(sheet, first) and not _discrete(sheet, last):
        return first, "the first, as the last does not look like classes"
    return last, "the last"


def _discrete(sheet: Sheet, column: int) -> bool:
    """Whether a column looks like classes: a few whole numbers or words, and not nearly constant."""
    if is_text(sheet, column):
        return True
    values, counts = np.unique(sheet.values[:, column], return_counts=True)
    few = len(values) <= min(MOST_CATEGORIES, counts.sum() // 2)
    blank = len(sheet.used()) > 100 and counts.max() > 0.9 * counts.sum()  # an image's corner
    return few and not blank and not (values % 1).any()


def _categories(sheet: Sheet, column: int) -> Array:
    """The cells as text, where `Yes`, `YES` and `yes.` are one. Single letters keep their case."""
    cells = [sheet.cell(row, column) for row in range(len(sheet.lines))]
    return np.array(
        [cell.casefold().removesuffix(".") if len(cell) > 1 else cell for cell in cells]
    )


def require_numbers(sheet: Sheet, column: int) -> None:
    for row, word in enumerate(sheet.words.get(column, ())):
        if word is not None:
            advice = (
                "write it with the same decimal mark as the rest"
                if numeric(word)
                else "correct it or remove the row"
            )
            raise sheet.wrong(row, column, f"expected a number; {advice}")


def labels(sheet: Sheet, column: int) -> Array:
    for row, word in enumerate(sheet.words.get(column, ())):
        # "None" and "-" are missing among numbers, but are fair names for a class.
        if word is not None and word.lower() in MISSING - {"none", "-", "."}:
            raise sheet.wrong(row, column, "every row needs a label; fill it in or remove the row")
    if column not in sheet.words:
        return sheet.values[:, column]
    counts = Counter(sheet.words[column])
    # Among numbers, a word that recurs is a class (the A of 0, 1, ..., A), and one that does not is a slip.
    if not is_text(sheet, column) and any(
        n == 1 or word and word.lower() in MISSING for word, n in counts.items()
    ):
        require_numbers(sheet, column)
    return _categories(sheet, column)


def features(sheet: Sheet, columns: list[int], notes: list[str]) -> Array:
    """The columns of numbers, then one of zeros and ones for each value of a column of text."""
    texts = [column for column in columns if column in sheet.words and is_text(sheet, column)]
    numbers = sorted(set(columns) - set(texts))
    for column in numbers:
        require_numbers(sheet, column)
    parts = [sheet.values.take(numbers, axis=1)]
    for column in texts:
        kinds, codes = np.unique(_categories(sheet, column), return_inverse=True)
        if len(kinds) > min(MOST_CATEGORIES, len(codes) // 2):
            notes.append(f"left out {sheet.title(column)}: text with {len(kinds)} different values")
        else:
            notes.append(
                f"{sheet.title(column)} is text: one input for each of its {len(kinds)} values"
            )
            parts.append(codes[:, None] == np.arange(len(kinds)))
    return np.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]
