"""Plots of runs and sweeps, as PNG files."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from symfx.paper.training import Epoch
from symfx.util.files import atomic

Line = tuple[Sequence[float], Sequence[float | None]]


def _axes(title: str, label: str, height: float = 4.5) -> Any:
    axes = Figure((8, height), dpi=120, layout="constrained").subplots()
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return axes


def _save(axes: Any, path: Path) -> None:
    with atomic(path) as file:
        axes.figure.savefig(file, format="png")


def _errors(axes: Any, lines: Mapping[str, Line], level: Mapping[str, float] = {}) -> None:
    """Error rates, on a logarithmic scale unless one is zero. A missing one leaves a gap."""
    shown = list(level.values())
    for name, (x, errors) in lines.items():
        y = [math.nan if error is None else error for error in errors]
        axes.plot(x, y, label=name, marker="o" if len(x) <= 40 else None, markersize=4)
        shown += [error for error in errors if error is not None]
    for name, error in level.items():
        axes.axhline(error, label=name, color="gray", linestyle="--")
    if shown and 0 < 4 * min(shown) < max(shown):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda error, _: f"{100 * error:g}%"))
    axes.grid(alpha=0.3)
    axes.legend()


def learning_curves(path: Path, title: str, history: Sequence[Epoch]) -> None:
    axes, epochs = _axes(title, "epoch"), [row["epoch"] for row in history]
    names = {"train": "training, with dropout", "valid": "validation", "test": "test"}
    _errors(
        axes, {n: (epochs, [row.get(f"{k}_error") for row in history]) for k, n in names.items()}
    )
    axes.set_ylabel("error")
    _save(axes, path)


def comparison(path: Path, title: str, histories: Mapping[str, Sequence[Epoch]]) -> None:
    axes = _axes(title, "epoch")
    errors = {name: [row["test_error"] for row in rows] for name, rows in histories.items()}
    _errors(axes, {name: (range(len(line)), line) for name, line in errors.items()})
    axes.set_ylabel("test error")
    _save(axes, path)


def ranges(path: Path, title: str, history: Sequence[Epoch]) -> None:
    """A row of colours for each site, since lines at whole numbers would hide one another."""
    sites = sorted(history[0]["ranges"], key=lambda name: (name.split(".")[0][1:], name))
    table = np.array([[row["ranges"][site] for row in history] for site in sites])
    low, high = table.min(), table.max()
    axes = _axes(title, "epoch", 1.2 + 0.17 * len(sites))
    colours = colormaps["turbo"].resampled(high - low + 1)
    image = axes.imshow(table, colours, aspect="auto", interpolation="nearest")
    image.set_clim(low - 0.5, high + 0.5)
    axes.set_yticks(range(len(sites)), sites, fontsize=8)
    axes.secondary_yaxis("right").set_yticks(range(len(sites)), table[:, -1], fontsize=8)
    label = "range: values lie below 2 to this power"
    axes.figure.colorbar(image, label=label, ticks=MaxNLocator(integer=True), aspect=40)
    _save(axes, path)


def sweep(
    path: Path, title: str, label: str, lines: Mapping[str, Line], level: Mapping[str, float]
) -> None:
    axes = _axes(title, label)
    _errors(axes, lines, level)
    values = [x for xs, _ in lines.values() for x in xs]
    if any(isinstance(x, float) for x in values):
        axes.set_xscale("symlog", linthresh=min((x for x in values if x), default=1))
    axes.set_ylabel("test error")
    _save(axes, path)
