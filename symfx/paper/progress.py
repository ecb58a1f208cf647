"""How far a run of the command has come, as its checkpoint records it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from symfx.compile.checkpoint import CheckpointError, read_extra
from symfx.ir.extent import ceil_div
from symfx.parallel import Ranks
from symfx.precision import Precision
from symfx.precision.diagnostics import Sample

Epoch = dict[str, Any]
"""The metrics of an epoch, which make a line of metrics.jsonl."""


class Diverged(FloatingPointError):
    """Training produced NaN or infinity."""


@dataclass
class Progress:
    """What a checkpoint holds beside the network's state."""

    schedule_epochs: int
    """The number of epochs with which the run first began. The schedules keep to it."""

    steps: int = 0
    """The steps taken so far, with those of calibration."""

    history: list[Epoch] = field(default_factory=list)
    """The metrics of each finished epoch. Epoch 0 is the state before training."""


def saved_samples(precision: Precision | None) -> dict[str, Any]:
    """What diagnostics have seen, as a further entry for a checkpoint. Figures are kept as text."""
    sites = precision.sites.items() if precision else ()
    samples = {
        name: [[x.step, *map(repr, x[1:-1]), list(x.exponents.items())] for x in site.samples]
        for name, site in sites
        if site.samples
    }
    return {"samples": samples} if samples else {}


def restore_samples(path: Path, precision: Precision | None) -> None:
    """Give the sites the samples of a checkpoint, if it has any."""
    for name, rows in read_extra(path).get("samples", {}).items():
        if precision is None or name not in precision.sites:
            raise CheckpointError(f"{path} has samples of {name}, which is no site of this run")
        precision.sites[name].samples = [
            Sample._make([step, *map(float, figures), dict(exponents)])
            for step, *figures, exponents in rows
        ]


def is_first_rank(ranks: Ranks | None) -> bool:
    """Whether this process is the one that prints and writes files: it is alone, or rank 0."""
    return ranks is None or ranks.rank == 0


def _is_a_run(extra: object) -> bool:
    """Whether the extra data of a checkpoint has the form that a run writes."""
    match extra:
        case {"run": dict(), "progress": dict(progress)}:
            kinds = {name: type(value) for name, value in progress.items()}
            return kinds == dict(schedule_epochs=int, steps=int, history=list)
    return False


def read_progress(
    path: Path, identity: Mapping[str, Any], batches: int, epochs: int, calibration_epochs: int = 0
) -> Progress:
    """Read how far a checkpoint has come, and check that the run of this `identity` can go on from it.

    That run has `batches` steps in an epoch.
    """
    extra = read_extra(path)
    if not _is_a_run(extra):
        raise CheckpointError(f"{path} was not written by the symfx command")
    for name, value in extra["run"].items():
        if (own := identity.get(name)) != value:
            raise CheckpointError(
                f"{path} belongs to another run: it has {name.replace('_', ' ')} {value}, "
                f"and this one has {own}"
            )
    progress = Progress(**extra["progress"])
    begun = ceil_div(progress.steps, batches) - calibration_epochs
    if begun > epochs:
        raise CheckpointError(f"{path} is at epoch {begun}, past the {epochs} that were asked for")
    return progress
