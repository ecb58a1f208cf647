"""The session of the tasks that classify: the paper's, and a user's table."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

import symfx as sx
from symfx import data
from symfx.cli.base_session import BaseSession
from symfx.paper import results
from symfx.paper.progress import Epoch, is_first_rank
from symfx.paper.results import Result
from symfx.paper.tasks import TASKS, Settings, settings_for
from symfx.paper.training import Run

SAMPLE_EPOCHS = 10
"""The default number of epochs on the bundled sample of MNIST."""


class Session(BaseSession):
    """Trains maxout networks on one data set."""

    measure = results.Measure("valid_error", "validation error", ".2%")

    def __init__(self, args: argparse.Namespace, on_worker: bool = False) -> None:
        super().__init__(args, on_worker)
        self.name = args.table.stem if args.table else args.task
        self.source = args.table or args.data or self._default_source()
        if kind := TASKS[args.task].data:
            self.data = data.load(kind, self.source)
        else:
            self.data = data.load_table(args.table, **args.reading)
        if self.source != data.SAMPLE:
            for note in self.data.notes:
                self.say(f"Data: {note}")
        self.say(
            f"Data: {len(self.data.train):,} training, {len(self.data.valid):,} validation "
            f"and {len(self.data.test):,} test examples"
        )

    def _default_source(self) -> Path:
        """The folder that `symfx data` fills. If MNIST has none, it is the bundled sample."""
        kind = TASKS[self.args.task].data or ""
        if (folder := data.default_folder(kind)).exists():
            return folder
        advice = f"give --data, or download it with `symfx data {kind}`"
        if kind != "mnist":
            raise data.DataError(f"there is no {kind} in {folder}; {advice}")
        self.say(f"Training on a small bundled sample of MNIST. For all of it, {advice}.")
        self.chosen.setdefault("epochs", SAMPLE_EPOCHS)
        return data.SAMPLE

    def settings(self, format: str, **changes: Any) -> Settings:
        """The settings of a run in this format: the paper's, then the user's, then `changes`."""
        return settings_for(self.args.task, format, self.data, self.chosen | changes)

    def with_recipe(self, recipe: str, **changes: Any) -> Settings:
        if recipe == "float32":
            return self.settings(recipe, **changes)
        return self.settings("recipe", recipe=recipe, **changes)

    def epoch_line(self, epoch: Epoch, epochs: int) -> str:
        return results.epoch_line(epoch, epochs)

    def outcome(self, result: Result) -> str:
        return f"test error {result['test_error']:.2%}"

    def train(
        self,
        settings: Settings,
        checkpoint: Path | None,
        out: Path | None,
        with_viewer: bool = False,
    ) -> tuple[Run, Result]:
        start = time.perf_counter()
        title = f"{self.name} in {settings.describe()}"
        run = self._new_run(settings, checkpoint)
        if not is_first_rank(self.ranks):
            out = None
        if with_viewer and out and run.network.precision:
            run.network.precision.diagnostics = run.batches
        self._announce(run, title, ", streaming the data" if run.feed.streams else "")
        history = run.progress.history
        shown = run.network.train if with_viewer else None
        with self._holding(out, run, shown, run.network.state_sha256):
            try:
                self._train_epochs(run, out)
            finally:
                if out and history:
                    results.write_plots(out, title, history)
        result = results.summary(run) | {
            "data": "sample" if self.source == data.SAMPLE else str(self.source),
            "seconds": round(time.perf_counter() - start, 2),
        }
        if out:
            results.write_result(out, result)
        return run, result

    def best_epoch(self, settings: Settings, precision: sx.Precision | None) -> Epoch:
        """Train without printing or saving, and return the best epoch. None stands for float32."""
        if precision is None:
            settings = self.settings("float32", seed=settings.seed)
        run = self._new_run(settings, None, precision)
        for _ in run.epochs():
            pass
        return run.best

    def _new_run(
        self, settings: Settings, checkpoint: Path | None, precision: sx.Precision | None = None
    ) -> Run:
        megabytes = self.args.data_memory
        memory = None if megabytes is None else int(megabytes * 1e6)
        return Run(settings, self.data, self.args.device, checkpoint, memory, precision, self.ranks)
