"""Finding the table in a text file: its encoding, separator, header and decimal mark."""

from __future__ import annotations

import csv
import functools
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import charset_normalizer

from symfx.data.numerals import AMBIGUOUS, MISSING, bare, decimal_mark, numeric, tidy

Row = tuple[int, list[str]]
"""The number of the line that a row starts on, and its cells."""

# The head of a file is the rows that decide its layout. It ends at either of the first two limits.
HEAD_ROWS = 1000
HEAD_CELLS = 40_000
FEWEST_HEAD_ROWS = 20
"""The head of a wide table has this many rows, however many cells that makes."""

LABEL_NAMES = ("label", "labels", "class", "target", "y", "species", "outcome", "category")
"""The names that mark a column as the label, in order of preference."""

ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
"""The encodings that a table may have. Among all code pages, one accent is too little to choose by.

Latin-1 is for files with one of the five bytes that have no meaning in Windows-1252.
"""


class TableLayout(NamedTuple):
    """How a file writes its table, and the rows that are still to be read."""

    rows: Iterator[Row]
    """The rows below the header."""

    names: list[str] | None
    """The name of each column, or None if there is no header."""

    width: int
    """The number of columns."""

    decimal: str
    """The decimal mark: a point or a comma."""

    notes: list[str]
    """What to tell the user about the choices that were made."""


def _check_cells(rows: int, columns: int, size: int) -> None:
    """Refuse a table with far more cells than a file of `size` bytes can fill.

    Short rows are padded, so a small file could otherwise ask for a huge table.
    """
    if rows * columns > 16 * size + 10**6:
        raise ValueError(f"it is no table: {rows} rows have far fewer than its {columns} columns")


def _encoding(data: bytes) -> str:
    """The encoding that charset-normalizer finds. A file that is not text raises ValueError."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("it is a workbook or an archive, not text; save the table as CSV")
    # The library is tuned for prose, and takes rows of figures for noise. So it is told to reject
    # nothing as noisy, and to rank by the first 128 bytes only. All of the file must still decode.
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
    # These two are found only by their byte-order marks, which show that the file is text.
    if match.encoding not in ("utf_16", "utf_32") and "\0" in str(match):
        raise ValueError(f"it is damaged, or not text: byte {data.index(0)} is zero")
    return match.encoding


def _lines(data: bytes, encoding: str) -> Iterator[str]:
    """The lines of a file, without byte-order marks and DOS's end-of-file mark."""
    text = io.TextIOWrapper(io.BytesIO(data), encoding, newline=None)
    return (line.strip("\ufeff\x1a") for line in text)


def _rows(data: bytes, encoding: str, separator: str, strict: bool = True) -> Iterator[Row]:
    """The rows that are not blank. Unless `strict`, bad quoting is no error, and may end them."""
    lines = _lines(data, encoding)
    if separator == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    elif strict:  # A strict reader would refuse spaces after a quoted cell.
        padding = re.compile(rf'" +(?=[{re.escape(separator)}\n]|$)')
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
    """The cells that are not blank, without the spaces around them."""
    return [cell for cell in map(str.strip, cells) if cell]


def is_comment(first: str) -> bool:
    """Whether a row with this first cell is a comment. Neither #DIV/0! nor #12 starts one."""
    return first.startswith("#") and not re.fullmatch(r"#[\w/#]+[!?]?", first)


def excerpt(cells: list[str]) -> str:
    """The start of a row, in quotes, for a note that says that it was skipped."""
    return repr(" ".join(filled(cells))[:40])


def _head(rows: Iterator[Row]) -> list[Row]:
    """Take the rows that decide the layout."""
    head = []
    count = 0
    for line, cells in rows:
        head.append((line, cells))
        count += len(cells)
        if len(head) >= HEAD_ROWS or (count > HEAD_CELLS and len(head) >= FEWEST_HEAD_ROWS):
            break
    return head


def _commonest(numbers: Iterable[int]) -> int:
    """The number that occurs most often. Of several, it is the one that comes first."""
    [(number, _)] = Counter(numbers).most_common(1)
    return number


def _rows_alike(rows: list[list[str]], separator: str) -> int:
    """How many rows a separator splits into the same number of cells; or 0 if it fits too few."""
    split = Counter(len(cells) for cells in rows if len(cells) > 1)
    splits_most_rows = 2 * split.total() > len(rows)
    splits_them_alike = 2 * max(split.values(), default=0) > split.total()
    if not splits_most_rows or not (splits_them_alike or separator == ","):
        return 0
    # A cell with one quote shows that the mark lay within quotes.
    whole = [cells for cells in rows if not any(cell.count('"') % 2 for cell in cells)]
    return max(Counter(len(cells) for cells in whole if len(cells) > 1).values(), default=1)


def _separator(data: bytes, encoding: str) -> str:
    """The separator that the file declares, or else the one that splits the most rows alike.

    Cells hold no tabs, so those come first. They often hold spaces, so those come last.
    """
    first = next(_lines(data, encoding), "")
    if declared := re.match(r'"?sep=([,;|\t])', first, re.I):
        return declared[1]

    @functools.cache
    def head(mark: str) -> list[list[str]]:
        return [cells for _, cells in _head(_rows(data, encoding, mark, strict=False))]

    for marks in ("\t", ";|,", " "):
        # The heads of a wide table differ in length, and only equally many rows compare.
        length = min(len(head(mark)) for mark in marks)
        fits = {mark: _rows_alike(head(mark)[:length], mark) for mark in marks}
        for mark in [mark for mark in marks if fits[mark] and mark != ","]:
            last_cells = (cell for cells in head(mark)[length // 2 : length] for cell in cells)
            if all(numeric(cell) for cell in last_cells if "," in cell):
                fits[","] = 0  # Those commas lie within numbers.
        best = [mark for mark, fit in fits.items() if fit and fit == max(fits.values())]
        if len(best) > 1:
            raise ValueError(
                f"{' and '.join(map(repr, best))} split its rows equally well; "
                "say with --separator which lies between the columns"
            )
        if best:
            return best[0]
    message = (
        "it holds no table: expected rows of two or more columns, "
        "separated by commas, semicolons, tabs, bars or spaces; --separator names another mark"
    )
    if encoding in ("utf_16_le", "utf_16_be"):
        message += (
            "; it looks like UTF-16, and if it is not, save it as UTF-8 with a byte-order mark"
        )
    raise ValueError(message)


def _names_columns(cells: list[str], below: list[list[str]], number_columns: list[int]) -> bool:
    """Whether a row is a header although it has no words above numbers, as in `0,1,2,label`."""
    texts = {i: [row[i] for row in below] for i in range(len(cells)) if i not in number_columns}
    recurring = {i for i, column in texts.items() if cells[i] in column}
    if any(cell.lower() in LABEL_NAMES and i not in recurring for i, cell in enumerate(cells)):
        return True

    numbers = [cells[i] for i in number_columns if numeric(cells[i])]
    counts_from_zero = numbers == [str(i) for i in range(len(numbers))]
    if len(numbers) > 2 and counts_from_zero and not recurring:
        if len(numbers) > 5:
            return True
        # A few small whole numbers can count up by chance, unless there are fractions below them.
        return any("." in row[i] or "," in row[i] for row in below for i in number_columns[:-1])

    # A column of categories repeats a few values. A first cell that is none of them is a name.
    categorical = {
        i for i, column in texts.items() if any(column) and 4 * len(set(column)) <= len(column)
    }
    are_whole = all(cell.isdecimal() for cell in numbers)
    are_rising = are_whole and numbers == sorted(set(numbers), key=int)
    return bool(categorical) and are_rising and categorical.isdisjoint(recurring)


def _number_columns(rows: list[list[str]], width: int) -> list[int]:
    """The columns that hold a number in at least half of these rows."""
    return [i for i in range(width) if 2 * sum(numeric(row[i]) for row in rows) >= len(rows)]


def _header(head: list[Row]) -> tuple[int | None, int]:
    """The positions in `head` of the header, if there is one, and of the first example."""
    lengths = [len(cells) for _, cells in head]
    width = max(lengths)
    rows = [[cell.strip() for cell in cells] + [""] * (width - len(cells)) for _, cells in head]
    usual = _commonest(len(filled(cells)) for cells in reversed(rows))
    full_rows = [cells for cells in rows if len(filled(cells)) >= usual]
    number_columns = _number_columns(full_rows[-20:], width)

    header = None
    for index, cells in enumerate(rows):
        values = filled(cells)
        # Count what this row has in the columns that usually hold numbers.
        own = [cells[i] for i in number_columns]
        words = sum(cell.lower() not in MISSING and not numeric(cell) for cell in own)
        numbers = sum(map(numeric, own))
        if 2 * len(values) <= usual or lengths[index] < usual - 1:
            # A sparse row is a title, unless it is an example with holes.
            most_in_a_title = 1 if header is None else 0
            if numeric(values[0]) or (numbers > most_in_a_title and not is_comment(values[0])):
                return header, index
        elif words > numbers and (header is None or not numbers):
            # Of several rows of words, such as groups above names, the fullest is the header.
            if header is None or len(values) > len(filled(rows[header])):
                header = index
        elif header is None and _names_columns(cells, rows[index + 1 :], number_columns):
            return index, index + 1
        else:
            is_units_or_dashes = header is not None and not numbers and len(number_columns) >= 2
            is_remark = is_comment(values[0]) and lengths[index] != lengths[-1]
            if not (is_units_or_dashes or is_remark):
                return header, index
    return header, len(rows)


def _column_names(header: Row, body: list[Row], width: int, separator: str) -> list[str]:
    """A name for each of the `width` columns, which is empty where the header gives none."""
    line, header_cells = header
    rows = [cells for _, cells in body]
    names = [tidy(cell) for cell in header_cells]
    if separator == " " and names[0] == "#":  # np.savetxt comments its header out.
        del names[0]
    names[0] = names[0].removeprefix("# ")
    if len(names) == width - 1 and all(cells[-1].strip() for cells in rows):
        # R writes a name before each row, and no name for that column.
        if len({cells[0] for cells in rows}) == len(rows):
            names.insert(0, "")
    if filled(rows[0][len(names) :]) or filled(names[width:]):
        raise ValueError(
            f"the header on line {line} has {len(names)} columns, but the rows have {width}; "
            "see --header and --separator"
        )
    return (names + [""] * width)[:width]


def _decimal(body: list[Row], separator: str) -> str:
    """The decimal mark. If no cell settles it, one that could be read two ways is an error."""
    first_lines = {cell.strip(): line for line, cells in reversed(body) for cell in cells}
    if mark := decimal_mark(first_lines):
        return mark
    # Semicolons are the habit of places that write decimal commas.
    doubtful_marks = {",": "", ";": ".,"}.get(separator, ",")
    for cell in sorted(first_lines, key=lambda cell: first_lines[cell]):
        text = bare(cell)
        if AMBIGUOUS.fullmatch(text) and text[-4] in doubtful_marks:
            raise ValueError(
                f"line {first_lines[cell]}: {cell!r} may have thousands or decimals; write it as "
                f"{text[:-4]}{text[-3:]} or as {text}0"
            )
    return "."


def _without_markup(rows: Iterator[Row]) -> Iterator[Row]:
    """Drop Excel's hint of the separator, and the fences that are left from Markdown."""
    for line, cells in rows:
        if len(filled(cells)) > 1 or not cells[0].lower().startswith(("sep=", "```")):
            yield line, cells


def _given_header(head: list[Row], header: bool | int) -> tuple[int | None, int]:
    """What `_header` returns, where the user has said whether there is a header, or on which line."""
    if isinstance(header, bool):
        return (0, 1) if header else (None, 0)
    lines = [line for line, _ in head]
    if header not in lines:
        raise ValueError(f"line {header} is blank or too far down, so it cannot be the header")
    return lines.index(header), lines.index(header) + 1


def lay_out(
    data: bytes, separator: str | None = None, header_line: bool | int | None = None
) -> TableLayout:
    """Find the table in the bytes of a file. If there is none, a ValueError says why.

    The separator and the header are found too, unless they are given.
    """
    encoding = _encoding(data)
    separator = separator or _separator(data, encoding)
    rows = _without_markup(_rows(data, encoding, separator))
    head = _head(rows)
    if not head:
        raise ValueError("it has no rows of data")
    _check_cells(len(head), max(len(cells) for _, cells in head), len(data))
    header, start = _header(head) if header_line is None else _given_header(head, header_line)
    body = head[start:]
    if not body or len(head) == 1:
        raise ValueError("it has no rows of data, or only one")
    notes = [
        f"skipped line {line}, above the table: {excerpt(cells)}"
        for index, (line, cells) in enumerate(head[:start])
        if index != header
    ]
    width = _commonest(len(cells) for _, cells in body)
    line_count = sum(1 for _ in re.finditer(rb"[^\r\n]+", data))
    _check_cells(line_count, width, len(data))
    names = None if header is None else _column_names(head[header], body, width, separator)
    decimal = _decimal(body, separator)
    if decimal == ",":
        notes.append("decimals are written with commas")
    return TableLayout(itertools.chain(body, rows), names, width, decimal, notes)
