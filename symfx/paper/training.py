"""One run: calibration, epochs, evaluation and checkpoints."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import symfx as sx
from symfx import codegen
from symfx.compile import checkpoint
from symfx.data import Dataset
from symfx.paper import protocol
from symfx.paper.feed import Feed
from symfx.paper.model import Network
from symfx.paper.tasks import TASKS, Settings
from symfx.parallel import Ranks
from symfx.util import files
from symfx.util.dtypes import Array

CHECK_STEPS = 100  # between looks for NaN, each of which waits for the device
SAVE_SECONDS = 600  # between checkpoints within a long epoch

Epoch = dict[str, Any]
"""A line of metrics.jsonl."""


class Diverged(FloatingPointError):
    """Training produced NaN or infinity."""


@dataclass
class Progress:
    """What a checkpoint holds beside the network's state."""

    schedule_epochs: int  # those of the run's first start
    steps: int = 0  # with those of calibration
    history: list[Epoch] = field(default_factory=list)


def _is_a_run(extra: Any) -> bool:
    match extra:
        case {"run": dict(), "progress": dict(progress)}:
            kinds = {name: type(value) for name, value in progress.items()}
            return kinds == dict(schedule_epochs=int, steps=int, history=list)
    return False


class Run:
    """If `path` exists, the run goes on from there. Data of more than `memory` bytes streams.
    A `precision` takes the place of the settings' own.

    Each of the `ranks` has a `Run` and reads `path`. The first alone writes it.
    """

    def __init__(
        self,
        settings: Settings,
        data: Dataset,
        device: str,
        path: Path | None = None,
        memory: int | None = None,
        precision: sx.Precision | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.settings, self.data, self.path = settings, data, path
        self.task, self.device = TASKS[settings.task], codegen.choose_device(device)
        self.batches = len(data.train) // settings.batch  # in an epoch
        self.ranks, self.leads = ranks, ranks is None or ranks.rank == 0
        self.resumed = self._agreed(path is not None and path.exists())
        self.progress = self._earlier(path) if path and self.resumed else Progress(settings.epochs)
        if memory is None and (free := codegen.free_memory(self.device)) is not None:
            memory = free // 2
        self.feed = Feed(data, settings.batch, self._agreed(memory))
        precision = precision or settings.precision()
        self.network = Network(self.task, settings, self.feed, self.device, precision, bool(ranks))
        self._saved_at = time.monotonic()

    def _agreed(self, value: Any) -> Any:
        return self.ranks.first(value) if self.ranks else value

    @property
    def _identity(self) -> dict[str, Any]:
        """What must not change when a run resumes."""
        settings = {name: x for name, x in asdict(self.settings).items() if name != "epochs"}
        return json.loads(json.dumps(settings | {"data": self.data.digest[:16]}))

    def _earlier(self, path: Path) -> Progress:
        extra = checkpoint.read_extra(path)
        if not _is_a_run(extra):
            raise sx.CheckpointError(f"{path} was not written by the symfx command")
        for name, value in extra["run"].items():
            if (own := self._identity.get(name)) != value:
                raise sx.CheckpointError(
                    f"{path} belongs to another run: it has {name.replace('_', ' ')} {value}, "
                    f"and this one has {own}"
                )
        progress = Progress(**extra["progress"])
        begun = -(-progress.steps // self.batches) - self.settings.calibration_epochs
        if begun > self.settings.epochs:
            raise sx.CheckpointError(
                f"{path} is at epoch {begun}, past the {self.settings.epochs} that were asked for"
            )
        return progress

    def epochs(self, stopping: Callable[[], bool] = lambda: False) -> Iterator[Epoch]:
        """Train to the end, and yield each new epoch's metrics once it is saved.

        If `stopping()` after a step, the run is saved and raises KeyboardInterrupt.
        """
        settings, history, self._stopping = self.settings, self.progress.history, stopping
        schedule = protocol.schedule(
            settings.rate, self.progress.schedule_epochs, self.task.warming
        )
        steps = list(itertools.islice(schedule, max(1, settings.epochs)))
        if history:
            self._start()
        else:
            self._calibrate(*steps[0])
            yield self._finish_epoch({"epoch": 0})
        for epoch in range(len(history), settings.epochs + 1):
            rate, momentum = steps[epoch - 1]
            batches = protocol.shuffled_batches(
                self.data.train, settings.batch, self.task.block, settings.seed, epoch
            )
            self._train(settings.calibration_epochs + epoch - 1, batches, rate, momentum)
            error = int(self.network.mistakes.get_value()) / batches.size
            yield self._finish_epoch(
                dict(epoch=epoch, rate=rate, momentum=momentum, train_error=error)
            )

    def _start(self) -> None:
        """Load the checkpoint; or write one, so that a bad path fails before any work is done."""
        if self.path is None:
            return
        if self.leads:
            files.remove_drafts(self.path, age=0)
        if self.resumed:
            sx.load(self.path, self.network.train, [self.feed.inputs, self.feed.labels])
        else:
            self._save()

    def _calibrate(self, rate: float, momentum: float) -> None:
        """Find ranges by training at 32 bits, then go back to the first weights."""
        network, settings = self.network, self.settings
        leaks = "calibration-leak" in settings.oddities
        block: AbstractContextManager[None] = nullcontext()
        if settings.calibration_epochs and network.precision:
            restore = network.model.params + ([] if leaks else network.momenta)
            block = network.precision.calibrating("paper", restore)
        with block:
            self._start()
            batches = protocol.whole_batches(self.data.train, settings.batch)
            for number in range(settings.calibration_epochs):
                self._train(number, batches, rate, momentum)
                self._save()
        for site in () if leaks else network.sites:
            site.over = site.over_half = 0.0

    def _title(self, number: int) -> str:
        """Of a pass over the data, counted from 0 with those of calibration."""
        before = self.settings.calibration_epochs
        if number < before:
            return f"calibration epoch {number + 1}/{before}"
        return f"epoch {number - before + 1}/{self.settings.epochs}"

    def _train(self, number: int, batches: Array, rate: float, momentum: float) -> None:
        """Take those steps of one pass that remain."""
        network, settings, progress = self.network, self.settings, self.progress
        done = progress.steps - number * self.batches
        if done == 0:
            network.mistakes.set_value(0)
        if "epoch-interval" in settings.oddities:
            origin = number * self.batches
        else:
            origin = (
                0
                if number < settings.calibration_epochs
                else settings.calibration_epochs * self.batches
            )
        remaining = self.feed.rows(batches[done:])
        shown = dict(initial=min(done, self.batches), total=self.batches, unit="step", leave=False)
        with tqdm(
            remaining, self._title(number), disable=None if self.leads else True, **shown
        ) as bar:  # type: ignore[call-overload]
            for rows in bar:
                network.train(rows, rate, momentum)
                progress.steps += 1
                if settings.interval and (progress.steps - origin) % settings.interval == 0:
                    assert network.precision is not None
                    network.precision.update_ranges(settings.interval)
                if progress.steps % CHECK_STEPS == 0:
                    self._check_output()
                if self.ranks.any(self._stopping()) if self.ranks else self._stopping():
                    self._save()
                    raise KeyboardInterrupt
                if time.monotonic() > self._saved_at + SAVE_SECONDS:
                    self._save()

    def _finish_epoch(self, metrics: Epoch) -> Epoch:
        self._check_state()
        if self.ranks:
            params = {x: x.get_value() for x in self.network.model.params}
            self.ranks.check_same(params, "they round differently; use like machines, or --exact")
        metrics["valid_error"], metrics["test_error"] = map(
            self._error, (self.data.valid, self.data.test)
        )
        metrics["ranges"] = {x.name: x.range for x in self.network.sites if x.range is not None}
        self.progress.history.append(metrics)
        self._save()
        return metrics

    def _error(self, part: range) -> float:
        """The paper counts whole batches only. A table, or a part without one, counts in full."""
        batch = self.settings.batch
        whole = len(part) // batch * batch
        count = whole if whole and self.task.data else len(part)
        batches = np.resize(np.asarray(part[:count], "int32"), (-(-count // batch), batch))
        found = np.concatenate([self.network.predict(rows) for rows in self.feed.rows(batches)])
        return float(np.mean(found[:count] != self.data.labels[part[:count]]))

    def _save(self) -> None:
        self._saved_at = time.monotonic()
        if self.path is not None and self.leads:
            self._check_state()
            extra = {"run": self._identity, "progress": vars(self.progress)}
            sx.save(self.path, self.network.train, extra, [self.feed.inputs, self.feed.labels])

    def _check_output(self) -> None:
        if (sound := int(self.network.sound_steps.get_value())) < self.progress.steps:
            raise self._diverged(sound, "the network's output")

    def _check_state(self) -> None:
        self._check_output()
        for x in (*self.network.momenta, *self.network.model.params):
            if not np.isfinite(x.get_value()).all():
                raise self._diverged(self.progress.steps - 1, str(x))

    def _diverged(self, step: int, tensor: str) -> Diverged:
        """The sites' counters know better where it began."""
        precision = self.network.precision
        if precision and (first := precision.first_nonfinite) and first[0] <= step:
            step, tensor = first
        number, within = divmod(step, self.batches)
        return Diverged(
            f"training diverged in {self._title(number)}, at step {within + 1} of {self.batches}: "
            f"{tensor} held NaN or infinity"
        )

    @property
    def best(self) -> Epoch:
        """The first epoch with the lowest validation error."""
        return min(self.progress.history, key=lambda epoch: epoch["valid_error"])
