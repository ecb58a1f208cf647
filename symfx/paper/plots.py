"""Plots of runs and sweeps, as PNG files."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from symfx.paper.progress import Epoch
from symfx.util.files import atomic

Line = tuple[Sequence[float], Sequence[float | None]]
"""The x of each point, and its error rate or None."""

MOST_MARKERS = 40
"""A line with more points than this is drawn without markers."""


def _axes(title: str, label: str, height: float = 4.5) -> Axes:
    """The axes of a new figure, with `label` on an x axis of whole numbers."""
    axes = Figure((8, height), dpi=120, layout="constrained").subplots()
    axes.set_title(title, parse_math=False)
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return axes


def _save(axes: Axes, path: Path) -> None:
    figure = axes.figure
    assert isinstance(figure, Figure)
    with atomic(path) as file:
        figure.savefig(file, format="png")


def _draw_errors(axes: Axes, lines: Mapping[str, Line], level: Mapping[str, float] = {}) -> None:
    """Draw lines of error rates, and a dashed line at each `level`. A missing rate leaves a gap.

    The scale is logarithmic if the rates differ by more than four times and none is zero.
    """
    shown = list(level.values())
    for name, (x, errors) in lines.items():
        y = [math.nan if error is None else error for error in errors]
        axes.plot(x, y, label=name, marker="o" if len(x) <= MOST_MARKERS else None, markersize=4)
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
    """Plot a run's training, validation and test errors against the epoch."""
    axes = _axes(title, "epoch")
    epochs = [row["epoch"] for row in history]
    keys = {
        "training, with dropout": "train_error",
        "validation": "valid_error",
        "test": "test_error",
    }
    lines = {name: (epochs, [row.get(key) for row in history]) for name, key in keys.items()}
    _draw_errors(axes, lines)
    axes.set_ylabel("error")
    _save(axes, path)


def comparison(path: Path, title: str, histories: Mapping[str, Sequence[Epoch]]) -> None:
    """Plot the test errors of several runs against the epoch."""
    axes = _axes(title, "epoch")
    errors = {name: [row["test_error"] for row in rows] for name, rows in histories.items()}
    _draw_errors(axes, {name: (range(len(line)), line) for name, line in errors.items()})
    axes.set_ylabel("test error")
    _save(axes, path)


def _by_layer(site: str) -> tuple[str, str]:
    """A key that sorts the sites of a layer, such as "W1.weight" and "b1.bias", next to each other."""
    parameter, _, _ = site.partition(".")
    return parameter[1:], site


def ranges(path: Path, title: str, history: Sequence[Epoch]) -> None:
    """Plot each site's range against the epoch.

    A site is a row of colours, since lines at whole numbers would hide one another.
    """
    sites = sorted(history[0]["ranges"], key=_by_layer)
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
    """Plot the test error against a setting, with a dashed line at each `level`."""
    axes = _axes(title, label)
    _draw_errors(axes, lines, level)
    values = [x for xs, _ in lines.values() for x in xs]
    if any(isinstance(x, float) for x in values):
        axes.set_xscale("symlog", linthresh=min((x for x in values if x), default=1))
    axes.set_ylabel("test error")
    _save(axes, path)


def by_epoch(
    path: Path, title: str, label: str, lines: Mapping[str, Sequence[float | None]]
) -> None:
    """Plot a value for each epoch. Epoch 0 is left out if there are others, since it would dwarf them."""
    axes = _axes(title, "epoch")
    first = 1 if any(len(line) > 1 for line in lines.values()) else 0
    for number, (name, line) in enumerate(lines.items()):
        y = [math.nan if value is None else value for value in line[first:]]
        marker = "o" if len(y) <= MOST_MARKERS else None
        style = "-" if number < 10 else "--"  # The colours start again after ten lines.
        axes.plot(range(first, first + len(y)), y, style, label=name, marker=marker, markersize=4)
    axes.set_ylabel(label)
    axes.grid(alpha=0.3)
    axes.figure.legend(loc="outside right upper")
    _save(axes, path)
