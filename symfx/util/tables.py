"""Tables that read well both in a terminal and as Markdown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def markdown(heads: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """A table whose columns are padded to one width each."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in (heads, *rows)]
    widths = [max(1, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)
