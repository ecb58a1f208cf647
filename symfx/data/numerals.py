"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable

MISSING = frozenset("|?|-|--|.|na|n/a|#n/a|nan|<na>|null|none|\\n|inf|-inf".split("|"))
SWAP = str.maketrans(",.", ".,")
# Either a number with three decimals, or one of thousands.
AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([, '’])(\d{2,3}\1)*\d{3}(\.\d*)?")
_UNIT = re.compile(r"\s*([$€£¥₹%]|\b(USD|EUR|GBP|CHF)\b)\s*")


def bare(cell: str) -> str:
    """Without currency, Excel's guards around text, or a typographer's or accountant's minus."""
    text = _UNIT.sub("", " ".join(cell.split())).lstrip("'=").strip('"')
    return re.sub(r"^[−–](.+)|^\((.+)\)$|^(.+)-$", r"-\1\2\3", text)


def number(cell: str, decimal: str) -> float | None:
    """The finite value of a cell, if it has one with this decimal mark.

    >>> number("$1,234.50", "."), number("1 234,5", ","), number("12%", "."), number("1,5", ".")
    (1234.5, 1234.5, 0.12, None)
    """
    text = bare(cell)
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
