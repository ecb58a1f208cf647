"""Judging from its samples whether a site's format holds its values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from symfx.precision.diagnostics import Sample
from symfx.precision.site import Site

MUCH_OVERFLOW = 0.1
"""Block formats clip by design: NVFP4 may do so to the peak of every 16 values."""

POOR_SNR = 10.0
"""Below so many decibels, the rounding error has over a tenth of the values' power."""

MUCH_UNDERFLOW = 0.5
FAIR_SNR = 20.0
"""Most of a softmax's gradient may round to zero without harm, if little of its power is lost."""

TROUBLES = {
    "not finite": "Some values are NaN or infinite.",
    "overflow": (
        f"At least {MUCH_OVERFLOW:.0%} of the values are beyond the range, "
        f"or some are and the SNR is below {POOR_SNR:.0f} dB."
    ),
    "underflow": (
        f"At least {MUCH_UNDERFLOW:.0%} of the values round to zero and the SNR is below "
        f"{FAIR_SNR:.0f} dB, or some do and it is below {POOR_SNR:.0f} dB."
    ),
    "coarse": f"The values are within the range, but the SNR is below {POOR_SNR:.0f} dB.",
    "no gradient": "The gradient is zero everywhere, even before it is rounded.",
}
"""What can be wrong at a site, the worst first."""


class Health(NamedTuple):
    """How a site is doing."""

    now: str | None
    """One of `TROUBLES`, or "fine"; or None if nothing is known."""

    first: tuple[int, str] | None
    """The first step that is known to have had trouble, and which it had."""

    snr: float | None
    """That of the last sample, unless nothing finite was changed by rounding."""


def trouble_in(site: Site, sample: Sample) -> str | None:
    """Which of `TROUBLES` a sample of a site shows, if any."""
    if sample.nonfinite:
        return "not finite"
    is_poor = sample.snr < POOR_SNR
    if sample.overflow >= MUCH_OVERFLOW or (sample.overflow and is_poor):
        return "overflow"
    if sample.underflow >= MUCH_UNDERFLOW and sample.snr < FAIR_SNR:
        return "underflow"
    if is_poor:
        return "underflow" if sample.underflow else "coarse"
    return "no gradient" if site.role == "gradient" and not sample.peak else None


def health_of(site: Site, samples: Sequence[Sample]) -> Health:
    """Judge a site by some samples, and by its counters, which see the steps between them."""
    found = [(x.step, trouble) for x in samples if (trouble := trouble_in(site, x))]
    now = (trouble_in(site, samples[-1]) or "fine") if samples else None
    if (step := site.first_nonfinite) is not None:
        found.insert(0, (step, "not finite"))
        if not samples or step > samples[-1].step:
            now = "not finite"
    snr = samples[-1].snr if samples and math.isfinite(samples[-1].snr) else None
    return Health(now, min(found, key=lambda pair: pair[0], default=None), snr)
