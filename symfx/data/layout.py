"""Finding the table in a text file: its encoding, separator, header and decimal mark."""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import charset_normalizer

from symfx.data.numerals import AMBIGUOUS, MISSING, bare, decimal_mark, numeric, tidy

Row = tuple[int, list[str]]  # the line that it starts on, and its cells
HEAD_ROWS, HEAD_CELLS = 1000, 40_000  # how much of a file decides its layout
LABEL_NAMES = ("label", "labels", "class", "target", "y", "species", "outcome", "category")

ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
"""The encodings that a table may have. Among all code pages, one accent is too little to choose by.

Latin-1 is for files with one of the five bytes that have no meaning in Windows-1252.
"""


class TableLayout(NamedTuple):
    rows: Iterator[Row]  # those below the header
    names: list[str] | None
    width: int
    decimal: str
    notes: list[str]


def _check_cells(rows: int, columns: int, size: int) -> None:
    """Short rows are padded, so a small file of `size` bytes could ask for a huge table."""
    if rows * columns > 16 * size + 10**6:
        raise ValueError(f"it is no table: {rows} rows have far fewer than its {columns} columns")


def _encoding(data: bytes) -> str:
    """The encoding that charset-normalizer finds. A file that is not text raises ValueError."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("it is a workbook or an archive, not text; save the table as CSV")
    # The library is tuned for prose, and takes rows of figures for noise. So it is told to reject
    # nothing as noisy, and to rank by the first bytes only. All of the file must still decode.
    match = charset_normalizer.from_bytes(
        data,
        steps=1,
        chunk_size=128,
        threshold=math.inf,
        cp_isolation=ENCODINGS,
        preemptive_behaviour=False,  # A cell such as "charset=latin1" declares nothing.
    ).best()
    if match is None:
        raise ValueError("it is damaged, or not text")
    if "\0" in str(match):
        raise ValueError(f"it is damaged, or not text: byte {data.index(0)} is zero")
    return match.encoding


def _lines(data: bytes, encoding: str) -> Iterator[str]:
    """The lines of a file, without byte-order marks and DOS's end-of-file mark."""
    text = io.TextIOWrapper(io.BytesIO(data), encoding, newline=None)
    return (line.strip("\ufeff\x1a") for line in text)


def _rows(data: bytes, encoding: str, separator: str, strict: bool = True) -> Iterator[Row]:
    """Those that are not blank."""
    lines = _lines(data, encoding)
    if separator == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    elif strict:  # which would refuse padding after a quoted cell
        padding = re.compile(rf'" +(?=[{separator}\n]|$)')
        lines = (padding.sub('"', line) if '" ' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(
                f"line {line} has a quote that is misplaced or never closed ({error})"
            ) from None


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in map(str.strip, cells) if cell]


def is_comment(first: str) -> bool:
    """By a row's first cell. Neither #DIV/0! nor #12 is one."""
    return first.startswith("#") and not re.fullmatch(r"#[\w/#]+[!?]?", first)


def _head(rows: Iterator[Row]) -> list[Row]:
    head, cells = [], 0
    for row in rows:
        head.append(row)
        cells += len(row[1])
        if len(head) >= HEAD_ROWS or (cells > HEAD_CELLS and len(head) >= 20):
            break
    return head


def _separator(data: bytes, encoding: str) -> str:
    """The first that splits most rows alike. Commas and spaces come last, as cells hold them too."""
    first = next(_lines(data, encoding), "")
    if declared := re.match(r'"?sep=([,;|\t])', first, re.I):
        return declared[1]
    for separator in "\t;|, ":
        widths = [len(cells) for _, cells in _head(_rows(data, encoding, separator, strict=False))]
        split = Counter(width for width in widths if width > 1)
        if 2 * split.total() > len(widths) and (
            separator == "," or 2 * max(split.values()) > split.total()
        ):
            return separator
    raise ValueError(
        "it holds no table: expected rows of two or more columns, "
        "separated by commas, semicolons, tabs, bars or spaces"
    )


def _names_columns(cells: list[str], below: list[list[str]], numbers: list[int]) -> bool:
    """Whether a row is a header although it has no words above numbers, as in `0,1,2,label`."""
    own = [cells[i] for i in numbers if numeric(cells[i])]
    counting = [str(i) for i in range(len(own))]
    texts = {i: [row[i] for row in below] for i in range(len(cells)) if i not in numbers}
    if any(
        cells[i].lower() in LABEL_NAMES and cells[i] not in texts.get(i, ())
        for i in range(len(cells))
    ):
        return True
    if len(own) > 2 and own == counting and not any(cells[i] in texts[i] for i in texts):
        # Small whole numbers can count up by chance, but then the last is met again below.
        return len(own) > 5 or any(
            "." in row[i] or "," in row[i] for row in below for i in numbers[:-1]
        )
    # A column whose values all recur, but for the first.
    closed = [
        i for i, column in texts.items() if any(column) and 4 * len(set(column)) <= len(column)
    ]
    rising = all(cell.isdecimal() for cell in own) and own == sorted(set(own), key=int)
    return bool(closed) and rising and not any(cells[i] in texts[i] for i in closed)


def _header(head: list[Row]) -> tuple[int | None, int]:
    """Where in `head` the header is, and the first example."""
    width = max(len(cells) for _, cells in head)
    grid = [[cell.strip() for cell in cells] + [""] * (width - len(cells)) for _, cells in head]
    usual = Counter(len(filled(cells)) for cells in reversed(grid)).most_common(1)[0][0]
    full = [cells for cells in grid if len(filled(cells)) >= usual][-20:]
    numbers = [i for i in range(width) if 2 * sum(numeric(row[i]) for row in full) >= len(full)]
    header = None
    for index, cells in enumerate(grid):
        values, length = filled(cells), len(head[index][1])
        words = sum(cells[i].lower() not in MISSING and not numeric(cells[i]) for i in numbers)
        figures = sum(numeric(cells[i]) for i in numbers)
        if (
            2 * len(values) <= usual or length < usual - 1
        ):  # a title, unless it is an example with holes
            if numeric(values[0]) or (figures > (header is None) and not is_comment(values[0])):
                return header, index
        elif words > figures and (header is None or not figures):
            # Of several, such as groups above names, the fullest.
            if header is None or len(values) > len(filled(grid[header])):
                header = index
        elif header is None and _names_columns(cells, grid[index + 1 :], numbers):
            return index, index + 1
        elif figures or header is None or len(numbers) < 2:  # or else units, or a rule of dashes
            if not (is_comment(values[0]) and length != len(head[-1][1])):
                return header, index
    return header, len(grid)


def _decimal(body: list[Row], separator: str, notes: list[str]) -> str:
    cells = {cell.strip(): line for line, row in reversed(body) for cell in row}
    if mark := decimal_mark(cells):
        notes += ["decimals are written with commas"] if mark == "," else []
        return mark
    # Semicolons are the habit of places that write decimal commas.
    doubtful = {",": "", ";": ".,"}.get(separator, ",")
    for cell, line in sorted(cells.items(), key=lambda item: item[1]):
        if AMBIGUOUS.fullmatch(text := bare(cell)) and text[-4] in doubtful:
            raise ValueError(
                f"line {line}: {cell!r} may have thousands or decimals; write it as "
                f"{text[:-4]}{text[-3:]} or as {text}0"
            )
    return "."


def lay_out(data: bytes) -> TableLayout:
    encoding = _encoding(data)
    separator = _separator(data, encoding)
    marks = ("sep=", "```")  # Excel's hint, and a fence left from Markdown
    rows = (r for r in _rows(data, encoding, separator) if not r[1][0].lower().startswith(marks))
    head = _head(rows)
    _check_cells(len(head), max((len(cells) for _, cells in head), default=0), len(data))
    header, start = _header(head)
    body = head[start:]
    if not body or len(head) == 1:
        raise ValueError("it has no rows of data, or only one")
    notes = [
        f"skipped line {line}, above the table: {' '.join(filled(cells))[:40]!r}"
        for index, (line, cells) in enumerate(head[:start])
        if index != header
    ]
    width = Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    _check_cells(sum(1 for _ in re.finditer(rb"[^\r\n]+", data)), width, len(data))
    names = None
    if header is not None:
        line, cells = head[header]
        names = [tidy(cell) for cell in cells]
        if separator == " " and names[0] == "#":  # np.savetxt comments its header out
            del names[0]
        names[0] = names[0].removeprefix("# ")
        if len(names) == width - 1 and all(cells[-1].strip() for _, cells in body):
            if len({cells[0] for _, cells in body}) == len(
                body
            ):  # R names rows, but not that column
                names.insert(0, "")
        if any(filled(cells[len(names) :]) for _, cells in body[:1]) or filled(names[width:]):
            raise ValueError(
                f"the header on line {line} has {len(names)} columns, but the rows have {width}"
            )
        names = (names + [""] * width)[:width]
    decimal = _decimal(body, separator, notes)
    return TableLayout(itertools.chain(body, rows), names, width, decimal, notes)
