"""A search's trials: their widths and costs, their file, and the table and plot of them."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from symfx.compile.checkpoint import CheckpointError
from symfx.formats import Format
from symfx.precision import Precision
from symfx.search.costs import Workload
from symfx.search.versioned import read_versioned
from symfx.util import files
from symfx.util.tables import markdown

VERSION = 1
"""The version of the layout of a search's file."""

MULTIPLIED = "weights", "activations", "gradients", "inputs"
"""The keywords of `Precision` whose widths decide the bit-operations."""

STORED = "momentum", "storage"
"""The keywords whose widths decide the bits that are stored."""

KEYWORDS = {
    "weight": "weights",
    "bias": "weights",
    "gradient": "gradients",
    "input": "inputs",
    "preactivation": "activations",
    "activation": "activations",
}
"""The keyword of `Precision` for each role of a site, where the two differ."""

SITE_SUFFIX = re.compile(r"\.\w+(#\d+)?(\.grad)?$")
"""Matches what follows the layer in the name of a site."""

Widths = dict[str, int]
"""Bits by a keyword of `Precision`; or by "LAYER:keyword", which overrides that in one layer."""


class Trial(NamedTuple):
    """One training at some widths, with its error and its costs."""

    widths: Widths
    """The bits for each keyword of `Precision`, and for each "LAYER:keyword" that overrides one."""

    error: float
    """The model's error. It is infinite if training diverged."""

    bit_operations: int
    """The cost of one step's multiplications, where `a` by `b` bits cost `a * b`."""

    bits_stored: int
    """The size of the state that is kept between steps."""

    def __str__(self) -> str:
        return ", ".join(f"{key} {bits}" for key, bits in self.widths.items())


def _costs(trial: Trial) -> tuple[int, int]:
    return trial.bit_operations, trial.bits_stored


def _dominates(a: Trial, b: Trial) -> bool:
    """Whether `a` is at least as good as `b` in its error and in both costs."""
    is_as_cheap = a.bit_operations <= b.bit_operations and a.bits_stored <= b.bits_stored
    return is_as_cheap and a.error <= b.error


def _error_as_json(error: float) -> float | str:
    """JSON has no infinity, so that is written as text."""
    return error if math.isfinite(error) else "inf"


class Search:
    """The record of a search for widths, which `search_widths` returns.

    `baseline` is the error in float32, and `trials` are in the order in which they ran.
    """

    def __init__(
        self,
        tolerance: float,
        format: Callable[[int], Format],
        options: Mapping[str, Any],
        path: Path | None,
    ) -> None:
        self.tolerance = tolerance
        """How far above the baseline an error may lie."""
        self.baseline: float | None = None
        """The error in float32, once it is known."""
        self.trials: list[Trial] = []
        """The trials that the search has come to, in order."""
        self.spares: list[tuple[Widths, float]] = []
        """The errors of widths that were tried ahead, and that the search has not come to."""
        self.workload: Workload | None = None
        """What a training step multiplies and stores. The first trial finds it."""
        self._format = format
        self._options = options
        self._path = path
        self._identity = ""

    def spare_error(self, widths: Widths) -> float | None:
        """The error of these widths if they were tried ahead of their turn, and otherwise None."""
        return next((error for tried, error in self.spares if tried == widths), None)

    def adopt(self, widths: Widths) -> Trial:
        """Make widths that were tried ahead the next trial, and save the search."""
        position = [tried for tried, _ in self.spares].index(widths)
        _, error = self.spares.pop(position)
        trial = Trial(widths, error, *self.costs(widths))
        self.trials.append(trial)
        self.save()
        return trial

    def accepts(self, error: float) -> bool:
        """Whether an error is within the tolerance."""
        assert self.baseline is not None
        # The slack keeps rounding from failing an error that lies exactly at the limit.
        return error <= self.baseline + self.tolerance * (1 + 1e-9)

    @property
    def best(self) -> Trial | None:
        """The cheapest trial within the tolerance: by bit-operations, then by bits stored."""
        accepted = [trial for trial in self.trials if self.accepts(trial.error)]
        return min(accepted, key=_costs, default=None)

    @property
    def frontier(self) -> list[Trial]:
        """The trials that no other matches in error and both costs, dearest first."""
        finite = [trial for trial in self.trials if math.isfinite(trial.error)]
        # Of trials with the same error and costs, the last stands for all.
        distinct = {(trial.error, _costs(trial)): trial for trial in finite}.values()
        kept = []
        for trial in distinct:
            if not any(other is not trial and _dominates(other, trial) for other in distinct):
                kept.append(trial)
        return sorted(kept, key=_costs, reverse=True)

    def _site_keys(self) -> dict[str, tuple[str, str]]:
        """For each site, the two keys that can set its width: "keyword" and "LAYER:keyword"."""
        if not self.workload:
            return {}
        keys = {}
        for site, role in self.workload.roles.items():
            layer = SITE_SUFFIX.sub("", site)
            keyword = KEYWORDS.get(role, role)
            keys[site] = keyword, f"{layer}:{keyword}"
        return keys

    def sites_of(self, knob: str) -> list[str]:
        """The names of the sites that a key of a trial's widths applies to."""
        return [site for site, keys in self._site_keys().items() if knob in keys]

    def layer_knobs(self) -> list[str]:
        """The keys of the form "LAYER:keyword" that apply to fewer sites than their keyword does."""
        pairs = dict.fromkeys(self._site_keys().values())
        return [key for keyword, key in pairs if self.sites_of(key) != self.sites_of(keyword)]

    def precision(self, widths: Widths, **options: Any) -> Precision:
        """A new `Precision` with these widths, such as `best.widths`."""
        formats = {key: self._format(bits) for key, bits in widths.items()}
        sites = {}
        for site, (_, layer_key) in self._site_keys().items():
            if layer_key in formats:
                sites[site] = formats[layer_key]
        roles = {role: formats[role] for role in (*MULTIPLIED, *STORED)}
        keywords = {**roles, **self._options, **options}
        keywords["sites"] = sites | dict(keywords.get("sites") or {})
        return Precision(formats["weights"], **keywords)

    def costs(self, widths: Widths) -> tuple[int, int]:
        """The bit-operations and the bits stored at these widths."""
        assert self.workload is not None
        bits = {
            site: widths.get(layer_key, widths[keyword])
            for site, (keyword, layer_key) in self._site_keys().items()
        }
        return self.workload.bit_operations(bits), self.workload.bits_stored(bits)

    def resume(self, widest: int) -> None:
        """Load the search's file, or create it.

        A file with another format, other options or another `widest` raises CheckpointError.
        """
        self._identity = f"{self._format(widest)} {sorted(map(str, self._options.items()))}"
        if self._path is None:
            return
        try:
            identity = read_versioned(self._path, "search", VERSION, self._restore)
        except FileNotFoundError:
            self.save()  # A bad path fails now, before any work is done.
            return
        if identity != self._identity:
            raise CheckpointError(
                f"{self._path} is a search of {identity}, not of {self._identity}"
            )

    def _restore(self, saved: dict[str, Any]) -> object:
        """Take over the content of a file, and return what it says that it is a search of."""
        baseline = saved["baseline"]
        self.baseline = None if baseline is None else float(baseline)
        workload = saved["workload"]
        self.workload = Workload(*workload) if workload else None
        self.trials = [
            Trial(dict(widths), float(error), bit_operations, bits_stored)
            for widths, error, bit_operations, bits_stored in saved["trials"]
        ]
        self.spares = [(dict(widths), float(error)) for widths, error in saved.get("spares", ())]
        for trial in self.trials:
            if self.costs(trial.widths) != _costs(trial) or not math.isfinite(baseline):
                raise ValueError(f"the figures of {trial} do not agree")
        return saved["search"]

    def save(self) -> None:
        """Write the search to its file, if it has one."""
        if self._path is None:
            return
        saved = {
            "version": VERSION,
            "search": self._identity,
            "baseline": self.baseline,
            "workload": self.workload,
            "trials": [
                (trial.widths, _error_as_json(trial.error), *_costs(trial)) for trial in self.trials
            ],
            "spares": [(widths, _error_as_json(error)) for widths, error in self.spares],
        }
        files.write_text(self._path, json.dumps(saved) + "\n")

    def table(self) -> str:
        """The frontier in Markdown. Costs are shares of float32's, whose operands count as 32 bits."""
        rows = [["float32", f"{self.baseline:.4g}", "100%", "100%", ""]]
        for trial in self.frontier:
            shares = (f"{share:.2%}" for share in self._shares(trial))
            remark = "best" if trial is self.best else ""
            rows.append([str(trial), f"{trial.error:.4g}", *shares, remark])
        return markdown(["Widths", "Error", "Bit-operations", "Bits stored", ""], rows)

    __str__ = table

    def _shares(self, trial: Trial) -> list[float]:
        """A trial's two costs, as shares of what they are at 32 bits."""
        at_32_bits = self.costs(dict.fromkeys((*MULTIPLIED, *STORED), 32))
        return [cost / max(1, full) for cost, full in zip(_costs(trial), at_32_bits, strict=True)]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write a PNG of each trial's error against each cost."""
        from matplotlib.figure import Figure  # Matplotlib is slow to load.
        from matplotlib.ticker import MaxNLocator, PercentFormatter

        assert self.baseline is not None
        limit = self.baseline + self.tolerance
        ceiling = limit + 6 * (self.tolerance or abs(limit))  # Worse trials are drawn at the top.
        finite = [t for t in self.trials if math.isfinite(t.error)]
        groups: list[tuple[str, list[Trial], dict[str, Any]]] = [
            ("trial", [t for t in finite if t.error <= ceiling], dict(color="silver")),
            ("frontier", [t for t in self.frontier if t.error <= ceiling], dict(color="C0")),
            ("best", [self.best] if self.best else [], dict(color="C3", marker="*", s=160)),
            ("worse", [t for t in self.trials if t.error > ceiling], dict(color="k", marker="^")),
        ]
        figure = Figure((9, 4), dpi=120, layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        for i, label in enumerate(("multiplier bit-operations", "bits stored")):
            panel = panels[i]
            for name, trials, style in groups:
                if trials:
                    shares = [self._shares(trial)[i] for trial in trials]
                    errors = [min(trial.error, ceiling) for trial in trials]
                    panel.scatter(shares, errors, label=name, **style)
            panel.axhspan(self.baseline, limit, alpha=0.15, label="float32 to the tolerance")
            panel.set_xlabel(f"{label}, as a share of float32's")
            panel.xaxis.set_major_locator(MaxNLocator(5))
            panel.xaxis.set_major_formatter(PercentFormatter(1))
            panel.grid(alpha=0.3)
        panels[0].set_ylabel("error")
        panels[0].legend()
        with files.atomic(Path(path)) as file:
            figure.savefig(file, format="png")
