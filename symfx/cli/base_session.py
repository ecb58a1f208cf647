"""What the commands that train share, whatever their task: stopping safely, and saying how it goes."""

from __future__ import annotations

import argparse
import json
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import symfx as sx
from symfx import parallel
from symfx.gpt.training import TextRun
from symfx.paper import results
from symfx.paper.progress import Diverged, Epoch, is_first_rank
from symfx.paper.results import Result
from symfx.paper.training import Run

OUTPUTS = ("result.json", "graph.html", "curves.png", "ranges.png")
"""The files of --out that an earlier run may have left, beside the metrics."""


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


class BaseSession:
    """A command's options and data, from which it starts runs and reports on them.

    It prints nothing on a worker, or on any rank of an MPI job but the first.
    """

    measure: ClassVar[results.Measure]
    """What runs are compared by."""

    name: str
    source: Path | None
    data: Any
    """It has a `digest`."""

    pace: tuple[int, float]
    """The steps that this command took in its latest run, and their seconds."""

    def __init__(self, args: argparse.Namespace, on_worker: bool = False) -> None:
        self.args = args
        self.chosen = dict(args.chosen)
        # Workers act alone, even if mpiexec started them.
        self.ranks = None if on_worker else parallel.world()
        if self.ranks and args.command != "train":
            raise sx.RankError(f"only train runs under MPI; {args.command} takes --workers")
        self.quiet = on_worker or not is_first_rank(self.ranks)

    def with_recipe(self, recipe: str, **changes: Any) -> Any:
        """The settings of a run under a recipe, or in "float32": the usual, the user's, and `changes`."""
        raise NotImplementedError

    def train(
        self, settings: Any, checkpoint: Path | None, out: Path | None, with_viewer: bool = False
    ) -> tuple[Any, Result]:
        """Train to the end, and return the run and its result.

        The folder `out` gets the metrics and the plots, however the run ends. `with_viewer` adds the
        viewer's page, with a sample of the sites for each epoch.
        """
        raise NotImplementedError

    def epoch_line(self, epoch: Epoch, epochs: int) -> str:
        """The line that reports an epoch, aligned for a run of so many `epochs`."""
        raise NotImplementedError

    def outcome(self, result: Result) -> str:
        """A run's result, in a few words."""
        raise NotImplementedError

    def say(self, text: str) -> None:
        """Print a line for people. With --json it goes to stderr."""
        if not self.quiet:
            print(text, file=sys.stderr if self.args.json else sys.stdout, flush=True)

    def conclude(self, result: Result, text: str) -> None:
        """Print the last words of a command and, with --json, its result."""
        self.say(text)
        if self.args.json and not self.quiet:
            print(json.dumps(result))

    def _announce(self, run: Run | TextRun, title: str, remark: str = "") -> None:
        """Say where a run trains, and from what point it resumes."""
        ranks = f" with {self.ranks.size} ranks" if self.ranks else ""
        self.say(f"{title}, on {run.device}{ranks}{remark}")
        if run.resumed:
            self.say(f"Resuming from {run.path}, after {run.progress.steps:,} steps.")
            planned = run.progress.schedule_epochs
            if planned != run.settings.epochs:
                self.say(f"The schedules stay those of {planned} epochs, with which the run began.")

    @contextmanager
    def _holding(
        self,
        out: Path | None,
        run: Run | TextRun,
        shown: sx.Function | None,
        state: Callable[[], str],
    ) -> Iterator[None]:
        """Clear an earlier run's files from `out`, and after training write the page of `shown` there.

        The page is written after divergence or an interrupt too, except under MPI.
        A finished run that is repeated takes no step, so the page of its real end is kept. `state`
        gives the hash by which that is known.
        """
        if out is None:
            yield
            return
        page = out / "graph.html"
        is_finished = len(run.progress.history) > run.settings.epochs
        earlier = results.read_result(out) if is_finished and page.exists() else None
        if earlier is None:
            for name in OUTPUTS:
                (out / name).unlink(missing_ok=True)
        try:
            yield
        except (Diverged, KeyboardInterrupt):
            if shown and not self.ranks:  # The other ranks would not wait for the page.
                sx.show(shown, page)
            raise
        if shown and (earlier is None or earlier.get("state_sha256") != state()):
            sx.show(shown, page)

    def _train_epochs(self, run: Run | TextRun, out: Path | None) -> None:
        """Train, and report each epoch. An interruption says how to resume."""
        steps, start = run.progress.steps, time.perf_counter()
        if out:
            out.mkdir(parents=True, exist_ok=True)
            results.write_metrics(out, run.progress.history)
        try:
            with _stop_requests() as received:
                for epoch in run.epochs(lambda: bool(received)):
                    self.say(self.epoch_line(epoch, run.settings.epochs))
                    if out:
                        results.write_metrics(out, run.progress.history)
                if received:
                    raise KeyboardInterrupt
            self.pace = run.progress.steps - steps, time.perf_counter() - start
        except KeyboardInterrupt:
            if run.path and run.path.exists():
                raise KeyboardInterrupt(f"; the same command resumes from {run.path}") from None
            raise
