"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

MISSING = frozenset("|?|-|--|.|na|n/a|#n/a|nan|<na>|null|none|\\n|inf|-inf".split("|"))
"""The ways of writing that a value is missing, in lower case."""

SWAP_MARKS = str.maketrans(",.", ".,")
"""Turns decimal commas into points, and points between thousands into commas."""

AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
"""Matches what is either a number with three decimals, or one of thousands."""

_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([, '’])(\d{2,3}\1)*\d{3}(\.\d*)?")
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_UNIT = re.compile(r"\s*([$€£¥₹%]|\b(USD|EUR|GBP|CHF)\b)\s*")


def tidy(cell: str) -> str:
    """Normalise a cell, so that text which looks the same has one spelling."""
    return " ".join(unicodedata.normalize("NFKC", cell).translate(_INVISIBLE).split())


def bare(cell: str) -> str:
    """Strip currency, a percent sign and Excel's guards around text from a cell.

    A typographer's or an accountant's minus becomes a plain one.
    """
    text = _UNIT.sub("", tidy(cell)).lstrip("'=").strip('"')
    return re.sub(r"^[−–](.+)|^\((.+)\)$|^(.+)-$", r"-\1\2\3", text)


def number(cell: str, decimal: str) -> float | None:
    """The finite value of a cell, if it has one with this decimal mark.

    >>> number("$1,234.50", "."), number("1 234,5", ","), number("12%", "."), number("1,5", ".")
    (1234.5, 1234.5, 0.12, None)
    """
    if re.search("[²³¹⁰-₉]", cell):  # NFKC would make 10² into 102.
        return None
    text = bare(cell)
    if decimal == ",":
        text = text.translate(SWAP_MARKS)
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    if not _PLAIN.fullmatch(text):
        return None
    value = float(text)
    if "%" in cell:
        value /= 100
    return value if math.isfinite(value) else None


def numeric(cell: str) -> bool:
    """Whether a cell is a number, with either decimal mark."""
    return cell.isdecimal() or any(number(cell, mark) is not None for mark in ".,")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark that more of the cells need, or None if no cell needs either."""
    votes: Counter[str] = Counter()
    for cell in cells:
        if not cell.isdecimal():
            marks = [mark for mark in ".," if number(cell, mark) is not None]
            if len(marks) == 1:
                votes.update(marks)
    return max(".,", key=lambda mark: votes[mark]) if votes else None
