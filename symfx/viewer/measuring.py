"""Repeating a function's latest call, for the times and the samples that its page shows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from symfx.inspection.profile import TimedLaunch, launches, time_on_host
from symfx.precision.diagnostics import Sample
from symfx.runtime.program import Program
from symfx.util.dtypes import Array

Calls = list[tuple[Program, list[Array]]]
"""The programs that make up a step, each with its arguments."""


class Measured(NamedTuple):
    """What repeating a function's latest call showed."""

    programs: Sequence[Program]
    launches: Sequence[TimedLaunch]
    host_seconds: float = 0.0

    samples: Mapping[str, Sample] = {}
    """Those of the sites, if diagnostics have taken none."""

    failure: str | None = None
    """Why the launches have no times."""


def untimed(programs: Sequence[Program], failure: str) -> Measured:
    """List the launches of the latest call, without times."""
    plans = (plan for program in programs for plan in program.every_plan())
    listed = [TimedLaunch(*launch, math.nan) for plan in plans for launch in plan.listing()]
    return Measured(programs, listed, failure=failure)


def measure(
    programs: Sequence[Program],
    calls: Callable[[], Calls],
    diagnose: Callable[[], Mapping[str, Sample]],
) -> Measured:
    """Time the calls of some programs. If that fails, the result has the cause, and no times."""
    timed: list[TimedLaunch] = []
    host_seconds = 0.0
    try:
        for program, arguments in calls():
            own = launches(program, arguments)
            host_seconds += time_on_host(program, own)
            timed += own
        return Measured(programs, timed, host_seconds, diagnose())
    except Exception as error:  # A user's op may raise anything.
        return untimed(programs, f"the latest call cannot be repeated: {error}")
