"""Reading the cells of a delimited text file, a block at a time, into numbers and words."""

from __future__ import annotations

import itertools
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from symfx.data.layout import Row, TableLayout, excerpt, filled, is_comment, lay_out
from symfx.data.numerals import SWAP_MARKS, number, numeric, tidy
from symfx.data.streams import File, read_all
from symfx.util.dtypes import Array

BLOCK_CELLS = 200_000
"""About this many cells are held as strings at a time."""

SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.I)
"""Matches the first cell of a row that sums up the others."""

_MASK_DIGITS = re.sub(rb"[^0\0]", b"x", re.sub(rb"\d", b"0", bytes(range(256))))
"""A table for `bytes.translate`: NUL stays, a digit becomes "0", and anything else "x"."""

_OVERFLOWING_DIGITS = 19
"""An integer with this many digits may not fit an int64."""


class Sheet(NamedTuple):
    """The cells of a table. One that is no number is 0 in `values`, and its text is in `words`."""

    names: list[str] | None
    """The name of each column, or None if there is no header."""

    values: Array
    """The numbers, in rows by columns: as bytes if they all fit, or else as float64."""

    words: dict[int, Array]
    """For each column that has any text: a string for each row, or None where it has a number."""

    lines: Array
    """The line of the file on which each row starts."""

    notes: list[str]
    """What to tell the user about the choices that were made."""

    reread: Callable[[], Iterator[Row]]
    """Gives the rows again, with their cells as they are written."""

    def as_written(self, column: int) -> Array:
        """The text of each cell of a column, without the spaces around it."""
        lines = set(self.lines.tolist())
        rows = (cells for line, cells in self.reread() if line in lines)
        return np.array([sys.intern(cells[column].strip()) for cells in rows], object)

    def only(self, rows: Array) -> Sheet:
        """The sheet with just the rows that a mask selects."""
        words = {column: texts[rows] for column, texts in self.words.items()}
        words = {i: texts for i, texts in words.items() if any(x is not None for x in texts)}
        return self._replace(values=self.values[rows], words=words, lines=self.lines[rows])

    def title(self, column: int) -> str:
        """What messages call a column."""
        name = self.names[column] if self.names else ""
        return f"column {column + 1} ({name!r})" if name else f"column {column + 1}"

    def cell(self, row: int, column: int) -> str:
        """The content of a cell, as text."""
        word = self.words[column][row] if column in self.words else None
        return f"{self.values[row, column]:.15g}" if word is None else word

    def error_at(self, row: int, column: int, advice: str) -> ValueError:
        """An error that says where a cell is, what it holds and what to do about it."""
        text = self.cell(row, column)
        found = f"holds {text!r}" if text else "is empty"
        return ValueError(f"line {self.lines[row]}, {self.title(column)} {found}: {advice}")

    def used(self) -> list[int]:
        """The columns that are not wholly empty, as one after a trailing separator is."""
        empty = {column for column, words in self.words.items() if (words == "").all()}
        return [column for column in range(self.values.shape[1]) if column not in empty]


def _examples(layout: TableLayout) -> Iterator[Row]:
    """Yield rows of the table's width, without comments, repeated headers and a footer."""
    width = layout.width
    names = filled(layout.names or [])
    footer: list[Row] = []
    summaries: Counter[str] = Counter()
    previous = 0
    for line, cells in layout.rows:
        first = next(filter(None, map(str.strip, cells)))
        if not first.isdecimal() or names[:1] == [first]:
            values = filled(cells)
            is_remark = is_comment(first) and (len(cells) != width or not any(map(numeric, values)))
            if values == names or is_remark:
                layout.notes.append(f"skipped line {line}, a comment or a repeated header")
                continue
            # One word right below the table may be a row that was cut short.
            stands_apart = " " in first or ":" in first or line > previous + 1 or bool(footer)
            is_footnote = stands_apart and len(values) == 1 and not numeric(first)
            if SUMMARY.fullmatch(first):
                summaries[first] += 1
            if first in summaries or is_footnote:
                footer.append((line, cells))
                continue
        if footer:  # The table goes on, so those rows were no footer after all.
            yield from (_fitted(row, width) for row in footer)
            footer = []
        previous = line
        yield _fitted((line, cells), width)
    for line, cells in footer:
        if summaries[filled(cells)[0]] > 1:  # A word that recurs, such as "average", is a class.
            yield _fitted((line, cells), width)
        else:
            layout.notes.append(f"skipped line {line}, below the table: {excerpt(cells)}")


def _fitted(row: Row, width: int) -> Row:
    """Pad a row to `width` cells, or drop the empty ones beyond that."""
    line, cells = row
    if len(cells) == width:
        return row
    if filled(cells[width:]):
        raise ValueError(
            f"line {line} has {len(cells)} cells, but the table has {width} columns; "
            "put quotes around a cell that holds the separator, or see --separator"
        )
    return line, (cells + [""] * width)[:width]


def _parse_plain(rows: Sequence[Sequence[str]], decimal: str) -> Array | None:
    """Parse cells quickly if they are all ordinary, finite numbers. Otherwise return None."""
    lines = ["\0".join(cells) for cells in rows]
    if not all(map(str.strip, lines)):  # loadtxt would skip a blank line.
        return None
    if decimal == ",":
        lines = [line.translate(SWAP_MARKS) for line in lines]
    # Integers parse several times faster, but must not overflow.
    masked = "\0".join(lines).encode().translate(_MASK_DIGITS)
    dtype = "float64" if b"x" in masked or b"0" * _OVERFLOWING_DIGITS in masked else "int64"
    try:
        values = np.loadtxt(lines, dtype, comments=None, delimiter="\0", ndmin=2)
    except ValueError:
        return None
    return values.astype("float64") if np.isfinite(values).all() else None


def _convert(rows: Sequence[list[str]], decimal: str) -> tuple[Array, dict[int, Array]]:
    """The `values` and the `words` of a block of rows, as a `Sheet` holds them."""
    words = {}
    values = _parse_plain(rows, decimal)
    if values is None:
        values = np.zeros((len(rows), len(rows[0])))
        for column, cells in enumerate(zip(*rows, strict=True)):
            if (plain := _parse_plain([cells], decimal)) is not None:
                values[:, column] = plain[0]
                continue
            numbers = {cell: number(cell, decimal) for cell in set(cells)}
            values[:, column] = [numbers[cell] or 0 for cell in cells]
            texts = {cell: sys.intern(tidy(cell)) for cell in numbers if numbers[cell] is None}
            if texts:
                words[column] = np.array([texts.get(cell) for cell in cells], object)
    as_bytes = values.clip(0, 255).astype("uint8")
    if (as_bytes == values).all():
        return as_bytes, words
    return values, words


def read_sheet(file: File, separator: str | None = None, header: bool | int | None = None) -> Sheet:
    """Read the table in a delimited text file, with the options of `load_table`."""
    lines: list[int] = []
    blocks = []
    with file.open() as stream:
        data = read_all(stream)
        layout = lay_out(data, separator, header)
        rows = _examples(layout)
        block_rows = BLOCK_CELLS // layout.width + 1
        progress = tqdm(desc=file.path.name, unit=" rows", delay=1, leave=False, disable=None)
        with progress:
            while block := list(itertools.islice(rows, block_rows)):
                lines += [line for line, _ in block]
                blocks.append(_convert([cells for _, cells in block], layout.decimal))
                progress.update(len(block))
        if not blocks:
            raise ValueError("it has no rows of data")
    words = {}
    for column in sorted({column for _, texts in blocks for column in texts}):
        pieces = [texts.get(column, np.full(len(numbers), None)) for numbers, texts in blocks]
        words[column] = np.concatenate(pieces)
    values = np.concatenate([numbers for numbers, _ in blocks])

    def reread() -> Iterator[Row]:
        return _examples(lay_out(data, separator, header))

    return Sheet(layout.names, values, words, np.array(lines), layout.notes, reread)
