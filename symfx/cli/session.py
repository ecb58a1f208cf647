"""What the commands that train share: finding the data, stopping safely, and saying how it goes."""

from __future__ import annotations

import argparse
import json
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import symfx as sx
from symfx import data, parallel
from symfx.paper import results
from symfx.paper.results import Result
from symfx.paper.tasks import TASKS, Settings, settings_for
from symfx.paper.training import Epoch, Run, is_first_rank

SAMPLE_EPOCHS = 10
"""The default number of epochs on the bundled sample of MNIST."""


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Only note a first Ctrl-C or SIGTERM in a list, so that the step can end and be saved.

    A second one interrupts as soon as no function is running.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    before = {}
    if threading.current_thread() is threading.main_thread():  # No other may set a handler.
        for number in (signal.SIGINT, signal.SIGTERM):
            before[number] = signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Session:
    """A command's options and data set, from which it starts runs and reports on them.

    It prints nothing on a worker, or on any rank of an MPI job but the first.
    """

    def __init__(self, args: argparse.Namespace, on_worker: bool = False) -> None:
        self.args = args
        self.chosen = dict(args.chosen)
        # Workers act alone, even if mpiexec started them.
        self.ranks = None if on_worker else parallel.world()
        if self.ranks and args.command != "train":
            raise sx.RankError(f"only train runs under MPI; {args.command} takes --workers")
        self.quiet = on_worker or not is_first_rank(self.ranks)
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

    def say(self, text: str) -> None:
        """Print a line for people. With --json it goes to stderr."""
        if not self.quiet:
            print(text, file=sys.stderr if self.args.json else sys.stdout, flush=True)

    def conclude(self, result: Result, text: str) -> None:
        """Print the last words of a command and, with --json, its result."""
        self.say(text)
        if self.args.json and not self.quiet:
            print(json.dumps(result))

    def settings(self, format: str, **changes: Any) -> Settings:
        """The settings of a run in this format: the paper's, then the user's, then `changes`."""
        return settings_for(self.args.task, format, self.data, self.chosen | changes)

    def train(
        self,
        settings: Settings,
        checkpoint: Path | None,
        out: Path | None,
        with_viewer: bool = False,
    ) -> tuple[Run, Result]:
        """Train to the end, and return the run and its result.

        The folder `out` gets the metrics and the plots, however the run ends. `with_viewer` adds the
        viewer's page, with a sample of the sites for each epoch.
        """
        start = time.perf_counter()
        title = f"{self.name} in {settings.describe()}"
        run = self._new_run(settings, checkpoint)
        if not is_first_rank(self.ranks):
            out = None
        if with_viewer and out and run.network.precision:
            run.network.precision.diagnostics = run.batches
        self._announce(run, title)
        history = run.progress.history
        if out:
            out.mkdir(parents=True, exist_ok=True)
            results.write_metrics(out, history)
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
            if with_viewer:
                sx.show(run.network.train, out / "graph.html")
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

    def _announce(self, run: Run, title: str) -> None:
        """Say where a run trains, and from what point it resumes."""
        line = f"{title}, on {run.device}"
        if self.ranks:
            line += f" with {self.ranks.size} ranks"
        if run.feed.streams:
            line += ", streaming the data"
        self.say(line)
        if run.resumed:
            self.say(f"Resuming from {run.path}, after {run.progress.steps:,} steps.")
            planned = run.progress.schedule_epochs
            if planned != run.settings.epochs:
                self.say(f"The schedules stay those of {planned} epochs, with which the run began.")

    def _train_epochs(self, run: Run, out: Path | None) -> None:
        """Train, and report each epoch. An interruption says how to resume."""
        try:
            with _stop_requests() as received:
                for epoch in run.epochs(lambda: bool(received)):
                    self.say(results.epoch_line(epoch, run.settings.epochs))
                    if out:
                        results.write_metrics(out, run.progress.history)
                if received:
                    raise KeyboardInterrupt
        except KeyboardInterrupt:
            if run.path and run.path.exists():
                raise KeyboardInterrupt(f"; the same command resumes from {run.path}") from None
            raise
