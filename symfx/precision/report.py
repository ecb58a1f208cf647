"""The text of `Precision.report`."""

from __future__ import annotations

from collections.abc import Sequence

from symfx.formats import FixedPoint
from symfx.precision.site import Site


def _notes(site: Site) -> str:
    notes = []
    if not site.steps and not site.peak:
        notes.append("never counted")
    elif site.peak == 0:
        notes.append("rounds wholly to zero")
    if site.first_nonfinite is not None:
        notes.append(f"NaN or infinity at step {site.first_nonfinite}")
    elif site.first_overflow is not None:
        notes.append(f"first overflow at step {site.first_overflow}")
    if isinstance(site.format, FixedPoint) and site.bits - site.format.signed > 24:
        notes.append("wider than float32 holds exactly")
    return "; ".join(notes)


def report(sites: Sequence[Site], floats: Sequence[str]) -> str:
    if not sites:
        return "No function has been compiled with this precision."
    rows = [("site", "role", "format", "bits", "range", "peak", "notes")]
    for site in sites:
        span = "" if site.range is None else str(site.range)
        numbers = (str(site.bits), span, f"{site.peak:.4g}")
        rows.append((site.name, site.role, str(site.format), *numbers, _notes(site)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<<<>>><"
    lines = [
        "  ".join(f"{cell:{a}{w}}" for cell, a, w in zip(row, aligns, widths, strict=True)).rstrip()
        for row in rows
    ]
    if floats:
        lines += ["", "Left in float:", *(f"  {line}" for line in floats)]
    return "\n".join(lines)
