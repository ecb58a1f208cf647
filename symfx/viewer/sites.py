"""The sites as the page shows them: the report's row, their health over time, and their curves."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from symfx.precision.diagnostics import Sample
from symfx.precision.health import TROUBLES, health_of, trouble_in
from symfx.precision.report import NUMBER_COLUMNS, site_table
from symfx.precision.site import Site
from symfx.viewer.nodes import Item

MOST_INTERVALS = 100
"""Into how many intervals a long history is divided. A curve keeps the extremes of each."""

FIELDS = ("nonfinite", "limit", "peak", "overflow", "underflow", "snr")


def _intervals(count: int) -> list[range]:
    length = max(1, math.ceil(count / MOST_INTERVALS))
    return [range(start, min(start + length, count)) for start in range(0, count, length)]


def _curve(samples: Sequence[Sample], field: str) -> list[tuple[int, float | str]]:
    """The steps and the values of one figure. JSON has only text for a value that is not finite."""
    values = [getattr(sample, field) for sample in samples]
    kept = {0, len(values) - 1} if values else set()
    kept.update([place for place, value in enumerate(values) if value][:1])  # where it began
    for interval in _intervals(len(values)):
        kept.update(extreme(interval, key=values.__getitem__) for extreme in (min, max))
    points = ((samples[place].step, values[place]) for place in sorted(kept))
    return [(step, value if math.isfinite(value) else str(value)) for step, value in points]


def _strip(
    site: Site, samples: Sequence[Sample], columns: Sequence[Sequence[int]]
) -> list[str | None]:
    """The worst that the samples show in each column of steps, or None if it has no sample."""
    found: dict[int, list[str]] = {}
    for sample in samples:
        found.setdefault(sample.step, []).append(trouble_in(site, sample) or "fine")
    order = [*TROUBLES, "fine"]
    groups = ([state for step in steps for state in found.get(step, ())] for steps in columns)
    return [min(group, key=order.index, default=None) for group in groups]


def _about_steps(sites: Sequence[Site], others: Mapping[str, Sample]) -> str:
    """Say of which steps the figures of the sites are."""
    if taken := [site.samples[-1].step for site in sites if site.samples]:
        return f"Health, shares and SNR are of step {max(taken)}, the last that was sampled."
    advice = "Precision(diagnostics=n) samples every nth step."
    if others:
        step = max(sample.step for sample in others.values())
        return f"Health, shares and SNR are of step {step}, if it had the latest arguments again. {advice}"
    return f"No step has been sampled. {advice}"


def site_data(
    sites: Sequence[Site], others: Mapping[str, Sample], layers: Mapping[str, str]
) -> tuple[Item, list[Item]]:
    """What the tables of sites need, and apart from it each site's curves.

    A site that diagnostics have not sampled takes its sample from `others`.
    """
    histories = [x.samples or ([others[x.name]] if x.name in others else []) for x in sites]
    steps = sorted({sample.step for samples in histories for sample in samples})
    columns = [steps[interval.start : interval.stop] for interval in _intervals(len(steps))]
    heads, rows = site_table(sites, others)
    items = []
    for site, cells, samples in zip(sites, rows, histories, strict=True):
        item = {
            "name": site.name,
            "layer": layers[site.name],
            "cells": cells,
            "health": health_of(site, samples)._asdict(),
            "strip": _strip(site, samples, columns),
            "limit": samples[-1].limit if samples and math.isfinite(samples[-1].limit) else None,
            "exponents": sorted(samples[-1].exponents.items()) if samples else [],
        }
        items.append(item)
    data = {
        "sites": items,
        "heads": heads,
        "numberHeads": NUMBER_COLUMNS,
        "troubles": TROUBLES,
        "columns": [(column[0], column[-1]) for column in columns],
        "steps": _about_steps(sites, others),
    }
    return data, [{field: _curve(samples, field) for field in FIELDS} for samples in histories]
