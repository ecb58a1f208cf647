"""The text of `Precision.report`."""

from __future__ import annotations

from collections.abc import Sequence

from symfx.formats import FixedPoint
from symfx.precision.site import Site


def notes(site: Site) -> str:
    found = []
    if not site.steps and not site.peak:
        found.append("never counted")
    elif site.peak == 0:
        found.append("rounds wholly to zero")
    if site.first_nonfinite is not None:
        found.append(f"NaN or infinity at step {site.first_nonfinite}")
    elif site.first_overflow is not None:
        found.append(f"first overflow at step {site.first_overflow}")
    if isinstance(site.format, FixedPoint) and site.bits - site.format.signed > 24:
        found.append("wider than float32 holds exactly")
    return "; ".join(found)


def report(sites: Sequence[Site], floats: Sequence[str], nonfinite: tuple[int, str] | None) -> str:
    if not sites:
        return "No function has been compiled with this precision."
    sampled = any(site.samples for site in sites)
    heads = ["overflow", "underflow", "SNR"] * sampled
    rows = [("site", "role", "format", "bits", "range", "peak", *heads, "notes")]
    for site in sites:
        numbers = [
            str(site.bits),
            "" if site.range is None else str(site.range),
            f"{site.peak:.4g}",
        ]
        if site.samples:
            last = site.samples[-1]
            numbers += [f"{last.overflow:.2%}", f"{last.underflow:.2%}", f"{last.snr:.1f} dB"]
        numbers += [""] * (3 + len(heads) - len(numbers))
        rows.append((site.name, site.role, str(site.format), *numbers, notes(site)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = "<<<>>>" + ">" * len(heads) + "<"
    lines = [
        "  ".join(f"{cell:{a}{w}}" for cell, a, w in zip(row, aligns, widths, strict=True)).rstrip()
        for row in rows
    ]
    if nonfinite:
        lines += ["", "The first NaN or infinity was at step {}, in {}.".format(*nonfinite)]
    if floats:
        lines += ["", "Left in float:", *(f"  {line}" for line in floats)]
    return "\n".join(lines)
