"""A search's trials: their widths and costs, their file, and the table and plot of them."""

from __future__ import annotations

import json
import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from symfx.compile.checkpoint import CheckpointError
from symfx.formats import Format
from symfx.precision import Precision
from symfx.search.costs import Workload
from symfx.util import files, untrusted
from symfx.util.tables import markdown

VERSION = 1
MULTIPLIED = "weights", "activations", "gradients", "inputs"
STORED = "momentum", "storage"
KEYWORDS = {"weight": "weights", "bias": "weights", "gradient": "gradients", "input": "inputs"}
KEYWORDS |= {"preactivation": "activations", "activation": "activations"}

Widths = dict[str, int]
"""By a keyword of `Precision`; or by "LAYER:keyword", which overrides that."""


class Trial(NamedTuple):
    widths: Widths
    error: float  # infinite if training diverged
    bit_operations: int  # of the multipliers, in one step
    bits_stored: int  # between steps

    def __str__(self) -> str:
        return ", ".join(f"{knob} {bits}" for knob, bits in self.widths.items())


class Search:
    """`baseline` is the error in float32, and `trials` are in the order in which they ran."""

    def __init__(
        self,
        tolerance: float,
        format: Callable[[int], Format],
        options: Mapping[str, Any],
        path: Path | None,
    ) -> None:
        self.tolerance, self._format, self._options, self._path = tolerance, format, options, path
        self.baseline: float | None = None
        self.trials: list[Trial] = []
        self.spares: list[tuple[Widths, float]] = []
        """The errors of widths that were tried ahead, and that the search has not come to."""
        self.workload: Workload | None = None
        self._identity = ""

    def spare_error(self, widths: Widths) -> float | None:
        return next((error for own, error in self.spares if own == widths), None)

    def adopt(self, widths: Widths) -> Trial:
        """Make a spare the next trial."""
        _, error = self.spares.pop([own for own, _ in self.spares].index(widths))
        self.trials.append(trial := Trial(widths, error, *self.costs(widths)))
        self.save()
        return trial

    def accepts(self, error: float) -> bool:
        assert self.baseline is not None
        return error <= self.baseline + self.tolerance * (1 + 1e-9)

    @property
    def best(self) -> Trial | None:
        """The cheapest trial within the tolerance: by bit-operations, then by bits stored."""
        return min(
            (t for t in self.trials if self.accepts(t.error)), key=lambda t: t[2:], default=None
        )

    @property
    def frontier(self) -> list[Trial]:
        """The trials that no other matches in error and both costs, dearest first."""
        finite = {t[1:]: t for t in self.trials if math.isfinite(t.error)}
        kept = [
            trial
            for own, trial in finite.items()
            if not any(other != own and all(map(operator.le, other, own)) for other in finite)
        ]
        return sorted(kept, key=lambda t: t[2:], reverse=True)

    def _knobs(self) -> dict[str, tuple[str, str]]:
        """For each site, its keyword and its layer's."""
        knobs = {}
        for name, role in self.workload.roles.items() if self.workload else ():
            layer, keyword = re.sub(r"\.\w+(#\d+)?(\.grad)?$", "", name), KEYWORDS.get(role, role)
            knobs[name] = keyword, f"{layer}:{keyword}"
        return knobs

    def sites_of(self, knob: str) -> list[str]:
        return [name for name, knobs in self._knobs().items() if knob in knobs]

    def layer_knobs(self) -> list[str]:
        """Those that are not the whole of their role."""
        pairs = dict.fromkeys(self._knobs().values())
        return [own for role, own in pairs if self.sites_of(own) != self.sites_of(role)]

    def precision(self, widths: Widths, **options: Any) -> Precision:
        """A new `Precision` with these widths, such as `best.widths`."""
        formats: dict[str, Any] = {knob: self._format(bits) for knob, bits in widths.items()}
        sites = {name: formats[own] for name, (_, own) in self._knobs().items() if own in formats}
        roles = {role: formats[role] for role in (*MULTIPLIED, *STORED)}
        options = {**self._options, **options}
        sites |= options.get("sites") or {}
        return Precision(formats["weights"], **{**roles, **options, "sites": sites})

    def costs(self, widths: Widths) -> tuple[int, int]:
        """The bit-operations and the bits stored at these widths."""
        assert self.workload is not None
        bits = {name: widths.get(own, widths[role]) for name, (role, own) in self._knobs().items()}
        return self.workload.bit_operations(bits), self.workload.bits_stored(bits)

    def resume(self, widest: int) -> None:
        self._identity = f"{self._format(widest)} {sorted(map(str, self._options.items()))}"
        if self._path is None:
            return
        try:
            saved = untrusted.read_json(self._path)
            version, identity = saved["version"], saved["search"]
            if version == VERSION:
                self.baseline = saved["baseline"] and float(saved["baseline"])
                self.workload = saved["workload"] and Workload(*saved["workload"])
                self.trials = [Trial(dict(w), float(e), a, b) for w, e, a, b in saved["trials"]]
                self.spares = [(dict(w), float(e)) for w, e in saved.get("spares", ())]
                for trial in self.trials:
                    if self.costs(trial.widths) != trial[2:] or not math.isfinite(
                        saved["baseline"]
                    ):
                        raise ValueError(f"the figures of {trial} do not agree")
        except FileNotFoundError:
            return self.save()  # so that a bad path fails before any work is done
        except (
            ValueError,
            KeyError,
            TypeError,
            AssertionError,
            ArithmeticError,
            AttributeError,
        ) as error:
            raise CheckpointError(
                f"{self._path} is damaged, or is not a search: {error!r}"
            ) from None
        if version != VERSION:
            raise CheckpointError(
                f"{self._path} has version {version!r}; this symfx reads {VERSION}"
            )
        if identity != self._identity:
            raise CheckpointError(
                f"{self._path} is a search of {identity}, not of {self._identity}"
            )

    def save(self) -> None:
        if self._path is not None:
            trials, spares = (
                [(w, e if math.isfinite(e) else "inf", *costs) for w, e, *costs in rows]
                for rows in (self.trials, self.spares)
            )
            saved = dict(version=VERSION, search=self._identity, baseline=self.baseline)
            saved |= dict(workload=self.workload, trials=trials, spares=spares)
            files.write_text(self._path, json.dumps(saved) + "\n")

    def table(self) -> str:
        """The frontier in Markdown. Costs are shares of float32's, whose operands count as 32 bits."""
        rows = [["float32", f"{self.baseline:.4g}", "100%", "100%", ""]]
        for trial in self.frontier:
            shares = (f"{share:.2%}" for share in self._shares(trial))
            rows.append([str(trial), f"{trial.error:.4g}", *shares, "best" * (trial is self.best)])
        return markdown(["Widths", "Error", "Bit-operations", "Bits stored", ""], rows)

    __str__ = table

    def _shares(self, trial: Trial) -> list[float]:
        whole = self.costs(dict.fromkeys((*MULTIPLIED, *STORED), 32))
        return [own / max(1, full) for own, full in zip(trial[2:], whole, strict=True)]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Write a PNG of each trial's error against each cost."""
        from matplotlib.figure import Figure  # slow to load
        from matplotlib.ticker import PercentFormatter

        assert self.baseline is not None
        figure, limit = (
            Figure((9, 4), dpi=120, layout="constrained"),
            self.baseline + self.tolerance,
        )
        finite = [t for t in self.trials if math.isfinite(t.error)]
        ceiling = limit + 6 * (self.tolerance or abs(limit))  # worse trials are drawn at the top
        groups: list[tuple[str, list[Trial], dict[str, Any]]] = [
            ("trial", [t for t in finite if t.error <= ceiling], dict(color="silver")),
            ("frontier", [t for t in self.frontier if t.error <= ceiling], dict(color="C0")),
            ("best", [self.best] if self.best else [], dict(color="C3", marker="*", s=160)),
            ("worse", [t for t in self.trials if t.error > ceiling], dict(color="k", marker="^")),
        ]
        panels = figure.subplots(1, 2, sharey=True)
        for i, label in enumerate(("multiplier bit-operations", "bits stored")):
            for name, trials, style in (group for group in groups if group[1]):
                points = [(self._shares(t)[i], min(t.error, ceiling)) for t in trials]
                panels[i].scatter(*zip(*points, strict=True), label=name, **style)
            panels[i].axhspan(self.baseline, limit, alpha=0.15, label="float32 to the tolerance")
            panels[i].set_xlabel(f"{label}, as a share of float32's")
            panels[i].xaxis.set_major_formatter(PercentFormatter(1))
            panels[i].grid(alpha=0.3)
        panels[0].set_ylabel("error")
        panels[0].legend()
        with files.atomic(Path(path)) as file:
            figure.savefig(file, format="png")
