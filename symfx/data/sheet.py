"""Reading the cells of a delimited text file, a block at a time, into numbers and words."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from symfx.data.layout import Row, TableLayout, filled, is_comment, lay_out
from symfx.data.numerals import SWAP, number, numeric, tidy
from symfx.data.streams import File, read_all
from symfx.util.dtypes import Array

BLOCK_CELLS = 200_000
_DIGITS = bytes(0 if i == 0 else ord("0" if i in b"0123456789" else "x") for i in range(256))
SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.I)


class Sheet(NamedTuple):
    """A cell that is no number is 0 in `values`, and its text is in `words`."""

    names: list[str] | None
    values: Array  # rows by columns: bytes if they all fit, or else float64
    words: dict[int, Array]  # for each column that has any: strings, and None for each number
    lines: Array
    notes: list[str]

    def title(self, column: int) -> str:
        name = self.names[column] if self.names else ""
        return f"column {column + 1} ({name!r})" if name else f"column {column + 1}"

    def cell(self, row: int, column: int) -> str:
        word = self.words[column][row] if column in self.words else None
        return f"{self.values[row, column]:.15g}" if word is None else word

    def wrong(self, row: int, column: int, advice: str) -> ValueError:
        found = f"holds {text!r}" if (text := self.cell(row, column)) else "is empty"
        return ValueError(f"line {self.lines[row]}, {self.title(column)} {found}: {advice}")

    def used(self) -> list[int]:
        """The columns that are not wholly empty, as one after a trailing separator is."""
        empty = {column for column, words in self.words.items() if (words == "").all()}
        return [column for column in range(self.values.shape[1]) if column not in empty]


def _examples(layout: TableLayout) -> Iterator[Row]:
    """Rows of the table's width, without comments, repeated headers and what follows the table."""
    width, names = layout.width, filled(layout.names or [])
    footer: list[Row] = []
    previous = 0
    for line, cells in layout.rows:
        first = next(filter(None, map(str.strip, cells)))
        if not first.isdecimal() or names[:1] == [first]:
            values = filled(cells)
            if values == names or (
                is_comment(first) and (len(cells) != width or not any(map(numeric, values)))
            ):
                layout.notes.append(f"skipped line {line}, a comment or a repeated header")
                continue
            # One word right below the table may be a row that was cut short.
            remark = " " in first or ":" in first or line > previous + 1 or footer
            if SUMMARY.fullmatch(first) or (remark and len(values) == 1 and not numeric(first)):
                footer.append((line, cells))
                continue
        if footer:  # which was none, since the table goes on
            yield from (_fitted(row, width) for row in footer)
            footer = []
        previous = line
        yield _fitted((line, cells), width)
    layout.notes.extend(
        f"skipped line {line}, below the table: {' '.join(filled(cells))[:40]!r}"
        for line, cells in footer
    )


def _fitted(row: Row, width: int) -> Row:
    line, cells = row
    if len(cells) == width:
        return row
    if filled(cells[width:]):
        raise ValueError(
            f"line {line} has {len(cells)} cells, but the table has {width} columns; "
            "put quotes around a cell that holds the separator"
        )
    return line, (cells + [""] * width)[:width]


def _plain(rows: Sequence[Sequence[str]], decimal: str) -> Array | None:
    """The fast way, for cells that are all ordinary numbers."""
    lines = ["\0".join(cells) for cells in rows]
    if not all(map(str.strip, lines)):  # which loadtxt would skip
        return None
    lines = [line.translate(SWAP) for line in lines] if decimal == "," else lines
    # Integers parse several times faster, but must not overflow.
    shapes = "\0".join(lines).encode().translate(_DIGITS)
    dtype = "float64" if b"x" in shapes or b"0" * 19 in shapes else "int64"
    try:
        values = np.loadtxt(lines, dtype, comments=None, delimiter="\0", ndmin=2)
    except ValueError:
        return None
    return values.astype("float64") if np.isfinite(values).all() else None


def _convert(rows: Sequence[list[str]], decimal: str) -> tuple[Array, dict[int, Array]]:
    values, words = _plain(rows, decimal), {}
    if values is None:
        values = np.zeros((len(rows), len(rows[0])))
        for column, cells in enumerate(zip(*rows, strict=True)):
            if (plain := _plain([cells], decimal)) is not None:
                values[:, column] = plain[0]
                continue
            numbers = {cell: number(cell, decimal) for cell in set(cells)}
            values[:, column] = [numbers[cell] or 0 for cell in cells]
            texts = {cell: sys.intern(tidy(cell)) for cell in numbers if numbers[cell] is None}
            if texts:
                words[column] = np.array([texts.get(cell) for cell in cells], object)
    small = values.clip(0, 255).astype("uint8")
    return small if (small == values).all() else values, words


def read_sheet(file: File) -> Sheet:
    with file.open() as stream:
        layout = lay_out(read_all(stream))
        rows, size = _examples(layout), BLOCK_CELLS // layout.width + 1
        lines: list[int] = []
        blocks = []
        with tqdm(
            desc=file.path.name, unit=" rows", delay=1, leave=False, disable=None
        ) as progress:
            while block := list(itertools.islice(rows, size)):
                lines += [line for line, _ in block]
                blocks.append(_convert([cells for _, cells in block], layout.decimal))
                progress.update(len(block))
        if not blocks:
            raise ValueError("it has no rows of data")
    words = {
        column: np.concatenate(
            [found.get(column, np.full(len(part), None)) for part, found in blocks]
        )
        for column in sorted({column for _, found in blocks for column in found})
    }
    values = np.concatenate([part for part, _ in blocks])
    return Sheet(layout.names, values, words, np.array(lines), layout.notes)
