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
from symfx.paper.tasks import TASKS, Settings, settings_for
from symfx.paper.training import Epoch, Run

SAMPLE_EPOCHS = 10


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """A first Ctrl-C or SIGTERM is only noted, so that the step can end and be saved."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    main = threading.current_thread() is threading.main_thread()
    before = {x: signal.signal(x, note) for x in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class Session:
    """Runs on one data set. It says nothing on a worker, or on any rank of a job but the first."""

    def __init__(self, args: argparse.Namespace, on_worker: bool = False) -> None:
        self.args, self.chosen = args, dict(args.chosen)
        self.ranks = None if on_worker else parallel.world()  # mpiexec may have started workers too
        if self.ranks and args.command != "train":
            raise sx.RankError(f"only train runs under MPI; {args.command} takes --workers")
        self.leads = self.ranks is None or self.ranks.rank == 0
        self.quiet = on_worker or not self.leads
        self.name = args.table.stem if args.table else args.task
        self.source = args.table or args.data or self._usual_place()
        kind = TASKS[args.task].data
        self.data = (
            data.load(kind, self.source) if kind else data.load_table(args.table, args.label)
        )
        for note in self.data.notes if self.source != data.SAMPLE else ():
            self.say(f"Data: {note}")
        parts = (len(part) for part in (self.data.train, self.data.valid, self.data.test))
        self.say("Data: {:,} training, {:,} validation and {:,} test examples".format(*parts))

    def _usual_place(self) -> Path:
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
        if not self.quiet:
            print(text, file=sys.stderr if self.args.json else sys.stdout, flush=True)

    def conclude(self, result: Any, text: str) -> None:
        self.say(text)
        if self.args.json and not self.quiet:
            print(json.dumps(result))

    def settings(self, format: str, **changes: Any) -> Settings:
        return settings_for(self.args.task, format, self.data, self.chosen | changes)

    def train(
        self, settings: Settings, checkpoint: Path | None, out: Path | None, watched: bool = False
    ) -> tuple[Run, dict[str, Any]]:
        """The finished run and its result. `out` gets what there is, however the run ends.
        If `watched`, it also gets the viewer's page, with a sample of the sites for each epoch."""
        start, title = time.perf_counter(), f"{self.name} in {settings.describe()}"
        run, out = self._run(settings, checkpoint), out if self.leads else None
        if watched and out and run.network.precision:
            run.network.precision.diagnostics = run.batches
        history = run.progress.history
        place = run.device + (f" with {self.ranks.size} ranks" if self.ranks else "")
        self.say(f"{title}, on {place}" + ", streaming the data" * run.feed.streams)
        if run.resumed:
            self.say(f"Resuming from {checkpoint}, after {run.progress.steps:,} steps.")
            if (planned := run.progress.schedule_epochs) != settings.epochs:
                self.say(f"The schedules stay those of {planned} epochs, with which the run began.")
        if out:
            out.mkdir(parents=True, exist_ok=True)
            results.write_metrics(out, history)
        try:
            self._epochs(run, out)
        finally:
            if out and history:
                results.write_plots(out, title, history)
        result = results.summary(run) | {
            "data": "sample" if self.source == data.SAMPLE else str(self.source),
            "seconds": round(time.perf_counter() - start, 2),
        }
        if out:
            results.write_result(out, result)
            if watched:
                sx.show(run.network.train, out / "graph.html")
        return run, result

    def _run(
        self, settings: Settings, checkpoint: Path | None, precision: sx.Precision | None = None
    ) -> Run:
        memory = None if self.args.data_memory is None else int(self.args.data_memory * 1e6)
        return Run(settings, self.data, self.args.device, checkpoint, memory, precision, self.ranks)

    def best_epoch(self, settings: Settings, precision: sx.Precision | None) -> Epoch:
        """Of a run that says and keeps nothing. Without a precision, it is in float32."""
        if precision is None:
            settings = self.settings("float32", seed=settings.seed)
        run = self._run(settings, None, precision)
        for _ in run.epochs():
            pass
        return run.best

    def _epochs(self, run: Run, out: Path | None) -> None:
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
