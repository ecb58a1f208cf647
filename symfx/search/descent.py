"""The order of trials. It follows from their errors alone, so a search resumes by replaying them."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from symfx.checks import check_integer
from symfx.formats import DynamicFixed, Format
from symfx.precision import Precision

from .costs import workload_of
from .record import MULTIPLIED, STORED, Search, Trial, Widths

Score = Callable[[Precision | None], float]
WORTH = 0.02  # of the bit-operations: the least share for which a layer gets a width of its own


class _Spent(Exception):
    """The search has had all its trials."""


def search_widths(
    score: Score,
    tolerance: float,
    format: Callable[[int], Format] = DynamicFixed,
    *,
    widest: int = 16,
    narrowest: int = 2,
    trials: int = 40,
    path: str | os.PathLike[str] | None = None,
    on_trial: Callable[[Trial], object] | None = None,
    **options: Any,
) -> Search:
    """The narrowest widths whose error is at most `tolerance` above that of float32.

    `score(precision)` builds a model, trains it and returns its error; `None` stands for float32.
    `format(bits)` gives the format of a width, and `options` go to each `Precision`. Every trial is
    saved in the file `path`, from which the search resumes.
    """
    if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number of 0 or more, not {tolerance!r}")
    check_integer("narrowest", narrowest, 1, 64)
    check_integer("widest", widest, narrowest, 64)
    check_integer("trials", trials, 1, 10**6)
    search = Search(tolerance, format, options, None if path is None else Path(path))
    for bits in (narrowest, widest):  # fails now, if it is going to
        search.precision(dict.fromkeys((*MULTIPLIED, *STORED), bits))
    search.resume(widest)
    if search.baseline is None:
        if not math.isfinite(error := _error(score, None)):
            raise FloatingPointError(f"the model's error in float32 is {error}")
        search.baseline = error
        search.save()
    try:
        _Descent(search, score, narrowest, trials, on_trial).run(widest)
    except _Spent:
        pass
    return search


def _error(score: Score, precision: Precision | None) -> float:
    try:
        error = score(precision)
    except FloatingPointError:
        return math.inf
    if error is None:
        raise TypeError("score must return the model's error, not None")
    return math.inf if math.isnan(error) else float(error)


class _Descent:
    def __init__(
        self,
        search: Search,
        score: Score,
        narrowest: int,
        budget: int,
        on_trial: Callable[[Trial], object] | None,
    ) -> None:
        self.search, self.score, self.narrowest = search, score, narrowest
        self.budget, self.on_trial = budget, on_trial
        self.widths: Widths = {}  # the narrowest that have passed

    def run(self, widest: int) -> None:
        """All multiplied roles together, then each, then each layer's, and last what is stored."""
        if not self._passes(dict.fromkeys((*MULTIPLIED, *STORED), widest)):
            return
        self._bisect(MULTIPLIED)
        for knob in self._by_share(MULTIPLIED, 0):
            self._step_down(knob)
        for knob in self._by_share(self.search.layer_knobs(), WORTH):
            self._step_down(knob)
        for role in STORED:
            if self.search.sites_of(role):
                self._bisect([role])

    def _passes(self, changes: Widths) -> bool:
        search, widths = self.search, self.widths | changes
        trial = next((t for t in search.trials if t.widths == widths), None)
        if trial is None:
            if len(search.trials) >= self.budget:
                raise _Spent
            precision = search.precision(widths)
            error = _error(self.score, precision)
            search.workload = search.workload or workload_of(precision)
            search.trials.append(trial := Trial(widths, error, *search.costs(widths)))
            search.save()
            if self.on_trial is not None:
                self.on_trial(trial)
        if search.accepts(trial):
            self.widths = widths
        return search.accepts(trial)

    def _bisect(self, knobs: Sequence[str]) -> None:
        low, high = self.narrowest, self.widths[knobs[0]]
        while low < high:
            middle = (low + high) // 2
            passes = self._passes(dict.fromkeys(knobs, middle))
            low, high = (low, middle) if passes else (middle + 1, high)

    def _width(self, knob: str) -> int:
        return self.widths.get(knob) or self.widths[knob.rpartition(":")[2]]

    def _step_down(self, knob: str) -> None:
        while self._width(knob) > self.narrowest and self._passes({knob: self._width(knob) - 1}):
            pass

    def _by_share(self, knobs: Sequence[str], least: float) -> list[str]:
        """Those whose sites take part in more than `least` of the bit-operations, dearest first."""
        total = self.search.costs(self.widths)[0] or 1
        shares = {k: 1 - self.search.costs(self.widths | {k: 0})[0] / total for k in knobs}
        return sorted((k for k in knobs if shares[k] > least), key=lambda k: -shares[k])
