"""Running a search for widths."""

from __future__ import annotations

import functools
import math
import numbers
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from symfx.formats import DynamicFixed, Format
from symfx.precision import Precision
from symfx.search.costs import Workload, workload_of
from symfx.search.descent import upcoming
from symfx.search.record import MULTIPLIED, STORED, Search, Trial, Widths
from symfx.search.workers import Where, Workers
from symfx.util.checks import check_integer

Score = Callable[[Precision | None], float]
"""Trains a model with a precision, or with None for float32, and returns its error."""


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
    executor: Where = 1,
    **options: Any,
) -> Search:
    """Search for the narrowest widths whose error is at most `tolerance` above that of float32.

    `score(precision)` builds a model, trains it and returns its error; `None` stands for float32.
    `format(bits)` gives the format of a width, and `options` go to each `Precision`. Every trial is
    saved in the file `path`, from which the search resumes.

    `executor` is as in `sweep`, but is this process by default. Further workers run the trials that
    may come next, so the search is the same, and ends sooner.
    """
    if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number of 0 or more, not {tolerance!r}")
    check_integer("narrowest", narrowest, 1, 64)
    check_integer("widest", widest, narrowest, 64)
    check_integer("trials", trials, 1, 10**6)
    search = Search(tolerance, format, options, None if path is None else Path(path))
    for bits in (narrowest, widest):  # A bad format or option fails now, before any training.
        search.precision(dict.fromkeys((*MULTIPLIED, *STORED), bits))
    search.resume(widest)
    with Workers(executor) as workers:
        if search.baseline is None:
            [(_, error)] = workers.run(functools.partial(_error, score), [None])
            if not math.isfinite(error):
                raise FloatingPointError(f"the model's error in float32 is {error}")
            search.baseline = error
            search.save()
        while len(search.trials) < trials:
            left = trials - len(search.trials)
            wanted = upcoming(search, narrowest, widest, workers.width, left)
            if not wanted:
                break
            if search.spare_error(wanted[0]) is None:
                _run_trials(search, score, workers, wanted)
            trial = search.adopt(wanted[0])
            if on_trial is not None:
                on_trial(trial)
    return search


def _run_trials(search: Search, score: Score, workers: Workers, wanted: list[Widths]) -> None:
    """Train at each of these widths, and save the errors as the search's spares."""
    attempt = functools.partial(_error_and_workload, score, search.workload)
    precisions = [search.precision(widths) for widths in wanted]
    for i, (error, workload) in workers.run(attempt, precisions):
        search.workload = workload
        search.spares.append((wanted[i], error))
        search.save()


def _error_and_workload(
    score: Score, known: Workload | None, precision: Precision
) -> tuple[float, Workload]:
    """Run one trial. Its workload is measured unless it is `known` already."""
    return _error(score, precision), known or workload_of(precision)


def _error(score: Score, precision: Precision | None) -> float:
    """The error that `score` gives. That of a model which diverges is infinite."""
    try:
        error = score(precision)
    except FloatingPointError:
        return math.inf
    if error is None:
        raise TypeError("score must return the model's error, not None")
    return math.inf if math.isnan(error) else float(error)
