"""What runs leave behind: metrics, summaries, tables and plots.

`plots` is imported where it is used, since Matplotlib takes half a second to load.
"""

from __future__ import annotations

import hashlib
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from symfx.paper.progress import Epoch
from symfx.paper.training import Run
from symfx.util.files import write_text
from symfx.util.tables import markdown
from symfx.util.untrusted import read_json

VERSION = 1
"""The version of the layout of result.json."""

Result = dict[str, Any]
"""What result.json holds: the settings of a run, and its errors."""

NAMES = {
    "float32": "Single-precision floating point",
    "float16": "Half-precision floating point",
    "fixed": "Fixed point",
    "dfxp": "Dynamic fixed point",
}
"""What tables call each format."""

LABELS = {
    "bits": "bits in propagations, with the sign",
    "storage_bits": "bits of stored parameters, with the sign",
    "initial_range": "initial range: values lie below 2 to this power",
    "max_overflow": "share of values that may overflow",
}
"""What the axis of a sweep's plot calls each setting."""

FORMAT_HEADS = ("Format", "Propagations", "Updates")
FLOAT_BITS = {"float32": 32, "float16": 16}


def summary(run: Run) -> Result:
    """The result of a run: its settings, its errors at the best epoch, and a hash of its last state."""
    return {
        "version": VERSION,
        **run.settings.used(),
        "device": run.device,
        "ranks": run.ranks.size if run.ranks else 1,
        "best_epoch": run.best["epoch"],
        **{key: run.best.get(key) for key in ("train_error", "valid_error", "test_error")},
        "state_sha256": run.network.state_sha256(),
    }


class RunSettings(Protocol):
    """The settings of a run of any task."""

    @property
    def label(self) -> str:
        """The start of the name of the run's folder."""

    def used(self) -> dict[str, Any]:
        """What a result lists."""

    def identity(self) -> dict[str, Any]:
        """All that decides the result, but the data."""

    def describe(self) -> str:
        """The format or the recipe, in words."""


class Measure(NamedTuple):
    """A figure by which runs are compared: its `key` in a result, its name, and how it is written."""

    key: str
    name: str
    style: str


def divergence(settings: RunSettings, where: str) -> Result:
    """The result of a run that diverged. It has no errors, and says where that happened."""
    errors = dict.fromkeys(("best_epoch", "valid_error", "test_error"))
    return {"version": VERSION, **settings.used(), **errors, "diverged": where}


def trial_name(settings: RunSettings, data: Any) -> str:
    """A name for a run's folder, with a hash of all that decides its result. `data` has a `digest`."""
    digest = hashlib.sha256(json.dumps([settings.identity(), data.digest]).encode()).hexdigest()
    return f"{settings.label}-{digest[:8]}"


def read_result(folder: Path) -> Result | None:
    """Read result.json. If it is absent or damaged, return None: the checkpoint gives it again."""
    try:
        result = read_json(folder / "result.json")
    except (FileNotFoundError, ValueError):
        return None
    return result if isinstance(result, dict) and result.get("version") == VERSION else None


def write_result(folder: Path, result: Result) -> None:
    """Write result.json, which marks a run as finished."""
    write_text(folder / "result.json", json.dumps(result) + "\n")


def read_metrics(folder: Path) -> list[Epoch]:
    """Read metrics.jsonl, which has a line for each epoch."""
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def epoch_line(epoch: Epoch, epochs: int) -> str:
    """The line that reports an epoch, aligned for a run of so many `epochs`."""
    if "train_error" in epoch:
        train = f"training {epoch['train_error']:6.2%}"
    else:
        train = " " * len("training 00.00%")
    rest = "validation {valid_error:6.2%}  test {test_error:6.2%}".format(**epoch)
    digits = len(str(epochs))
    return f"epoch {epoch['epoch']:{digits}}  errors: {train}  {rest}"


def write_metrics(folder: Path, history: Sequence[Epoch]) -> None:
    """Write metrics.jsonl anew, with a line for each epoch."""
    write_text(folder / "metrics.jsonl", "".join(json.dumps(epoch) + "\n" for epoch in history))


def write_plots(folder: Path, title: str, history: Sequence[Epoch]) -> None:
    """Write a run's learning curves and, if it has ranges, a plot of those."""
    from symfx.paper import plots

    plots.learning_curves(folder / "curves.png", title, history)
    if history[0]["ranges"]:
        plots.ranges(folder / "ranges.png", title, history)
    else:
        (folder / "ranges.png").unlink(missing_ok=True)  # Another run may have left one.


def write_comparison(path: Path, title: str, trials: Sequence[Result]) -> None:
    """Plot the test errors of runs in different formats, from the metrics in their folders."""
    from symfx.paper import plots

    histories = {trial["format"]: read_metrics(Path(trial["folder"])) for trial in trials}
    plots.comparison(path, title, histories)


def _markdown(heads: Sequence[str], trials: Sequence[Result], cells: Sequence[list[Any]]) -> str:
    """A table with a row for each trial: its `cells`, then its best epoch and its errors."""
    rows = []
    for trial, row in zip(trials, cells, strict=True):
        if "diverged" in trial:
            rows.append([*row, "", "diverged", "diverged"])
        else:
            errors = (f"{trial[key]:.2%}" for key in ("valid_error", "test_error"))
            rows.append([*row, trial["best_epoch"], *errors])
    return markdown([*heads, "Best epoch", "Validation error", "Test error"], rows)


def _format_cells(trial: Result) -> list[Any]:
    """The cells under `FORMAT_HEADS`: a trial's format, and its two widths."""
    format = trial["format"]
    if format in FLOAT_BITS:
        return [NAMES[format], FLOAT_BITS[format], FLOAT_BITS[format]]
    return [NAMES[format], trial["bits"], trial["storage_bits"]]


def formats_table(trials: Sequence[Result]) -> str:
    """The paper's table of errors by format, in Markdown."""
    return _markdown(FORMAT_HEADS, trials, [_format_cells(trial) for trial in trials])


def write_sweep(
    stem: Path, title: str, setting: str, baseline: Result, trials: list[Result]
) -> str:
    """Write a sweep's table and plot to `stem` with .md and .png, and return the table."""
    from symfx.paper import plots

    heads = list(FORMAT_HEADS)
    listed = [baseline, *trials]
    cells = [_format_cells(trial) for trial in listed]
    if not setting.endswith("bits"):
        heads.append(setting.replace("_", " ").capitalize())
        for row, trial in zip(cells, listed, strict=True):
            row.append(trial.get(setting, ""))
    table = _markdown(heads, listed, cells)
    write_text(stem.with_suffix(".md"), table + "\n")
    lines: dict[str, tuple[list[float], list[float | None]]] = {}
    for trial in trials:
        values, errors = lines.setdefault(trial["format"], ([], []))
        values.append(trial[setting])
        errors.append(trial["test_error"])
    level = {} if "diverged" in baseline else {"float32": baseline["test_error"]}
    plots.sweep(stem.with_suffix(".png"), title, LABELS[setting], lines, level)
    return table


def write_losses(path: Path, title: str, history: Sequence[Epoch]) -> None:
    """Plot a run's training and validation losses."""
    from symfx.paper import plots

    keys = {"training": "train_loss", "validation": "valid_loss"}
    lines = {name: [epoch.get(key) for epoch in history] for name, key in keys.items()}
    plots.by_epoch(path, title, "loss", lines)


def write_recipes(
    stem: Path, title: str, measure: Measure, trials: Mapping[str, Sequence[Result]]
) -> str:
    """Write a table and a plot of some recipes to `stem` with .md and .png, and return the table.

    Each recipe has a run for each seed, and the first is float32.
    """
    from symfx.paper import plots

    def shown(value: float | None, sign: str = "") -> str:
        return "diverged" if value is None else format(value, sign + measure.style)

    means: dict[str, float | None] = {}
    rows, lines = [], {}
    for name, runs in trials.items():
        values = [run.get(measure.key) for run in runs]
        finite = [value for value in values if value is not None]
        means[name] = mean = statistics.fmean(finite) if finite == values else None
        baseline = next(iter(means.values()))
        excess = "" if mean is None or baseline is None else shown(mean - baseline, "+")
        rows.append([name, shown(mean), excess, ", ".join(map(shown, values))])
        histories = [read_metrics(Path(run["folder"])) for run in runs]
        epochs = zip(*histories, strict=False)  # A line ends where the first of its runs diverged.
        lines[name] = [statistics.fmean(own[measure.key] for own in epoch) for epoch in epochs]
    table = markdown(["Recipe", measure.name.capitalize(), "Above float32", "By seed"], rows)
    write_text(stem.with_suffix(".md"), table + "\n")
    plots.by_epoch(stem.with_suffix(".png"), title, measure.name, lines)
    return table
