"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

MISSING = frozenset("|?|-|--|.|na|n/a|#n/a|nan|<na>|null|none|\\n|inf|-inf".split("|"))
SWAP = str.maketrans(",.", ".,")
# Either a number with three decimals, or one of thousands.
AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([, '’])(\d{2,3}\1)*\d{3}(\.\d*)?")
_INVISIBLE = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))
_UNIT = re.compile(r"\s*([$€£¥₹%]|\b(USD|EUR|GBP|CHF)\b)\s*")


def tidy(cell: str) -> str:
    """One spelling for text that looks the same."""
    return " ".join(unicodedata.normalize("NFKC", cell).translate(_INVISIBLE).split())


def bare(cell: str) -> str:
    """Without currency, Excel's guards around text, or a typographer's or accountant's minus."""
    text = _UNIT.sub("", tidy(cell)).lstrip("'=").strip('"')
    return re.sub(r"^[−–](.+)|^\((.+)\)$|^(.+)-$", r"-\1\2\3", text)


def number(cell: str, decimal: str) -> float | None:
    """The finite value of a cell, if it has one with this decimal mark.

    >>> number("$1,234.50", "."), number("1 234,5", ","), number("12%", "."), number("1,5", ".")
    (1234.5, 1234.5, 0.12, None)
    """
    # NFKC would make 10² into 102.
    text = "" if re.search("[²³¹⁰-₉]", cell) else bare(cell)
    text = text.translate(SWAP) if decimal == "," else text
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    if not _PLAIN.fullmatch(text):
        return None
    value = float(text) / (100 if "%" in cell else 1)
    return value if math.isfinite(value) else None


def numeric(cell: str) -> bool:
    """With either decimal mark."""
    return cell.isdecimal() or any(number(cell, mark) is not None for mark in ".,")


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that more of the cells need, if any does."""
    votes: Counter[str] = Counter()
    for cell in cells:
        if not cell.isdecimal():
            marks = [mark for mark in ".," if number(cell, mark) is not None]
            votes.update(marks if len(marks) == 1 else [])
    return max(".,", key=lambda mark: votes[mark]) if votes else None
