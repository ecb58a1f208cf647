"""One run: calibration, epochs, evaluation and checkpoints."""

from __future__ import annotations

import itertools
import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

import symfx as sx
from symfx import codegen
from symfx.data import Dataset
from symfx.ir.extent import ceil_div
from symfx.paper import protocol
from symfx.paper.feed import Feed
from symfx.paper.model import Network
from symfx.paper.progress import (
    Diverged,
    Epoch,
    Progress,
    is_first_rank,
    read_progress,
    restore_samples,
    saved_samples,
)
from symfx.paper.tasks import TASKS, Settings
from symfx.parallel import Ranks
from symfx.util import files
from symfx.util.dtypes import Array

CHECK_STEPS = 100
"""The steps between checks for NaN, each of which waits for the device."""

SAVE_SECONDS = 600
"""The time between checkpoints within a long epoch."""

T = TypeVar("T")


class Run:
    """The training of one network, from calibration to the last epoch.

    `path` is its checkpoint. If that exists, the run goes on from there. Data of more than `memory`
    bytes is streamed to the device. A `precision` takes the place of the settings' own.

    Each of the `ranks` has a `Run` and reads `path`. The first alone writes it.
    """

    def __init__(
        self,
        settings: Settings,
        data: Dataset,
        device: str,
        path: str | os.PathLike[str] | None = None,
        memory: int | None = None,
        precision: sx.Precision | None = None,
        ranks: Ranks | None = None,
    ) -> None:
        self.settings = settings
        self.data = data
        self.path = path = None if path is None else Path(path)
        self.ranks = ranks
        self.task = TASKS[settings.task]
        self.device = codegen.choose_device(device)
        self.batches = len(data.train) // settings.batch
        """The number of steps in an epoch."""
        self.resumed = self._from_first_rank(path is not None and path.exists())
        if path and self.resumed:
            self.progress = read_progress(
                path, self._identity, self.batches, settings.epochs, settings.calibration_epochs
            )
        else:
            self.progress = Progress(settings.epochs)
        if memory is None and (free := codegen.free_memory(self.device)) is not None:
            memory = free // 2
        self.feed = Feed(data, settings.batch, self._from_first_rank(memory))
        precision = precision or settings.precision()
        self.network = Network(
            self.task, settings, self.feed, self.device, precision, divides=ranks is not None
        )
        self._saved_at = time.monotonic()

    @property
    def precision(self) -> sx.Precision | None:
        """That of the network."""
        return self.network.precision

    def _from_first_rank(self, value: T) -> T:
        """The value that the first rank has, so that all ranks decide alike."""
        if self.ranks:
            value = self.ranks.first(value)
        return value

    @property
    def _identity(self) -> dict[str, Any]:
        """What must not change when a run resumes, as it reads back from JSON."""
        identity = self.settings.identity() | {"data": self.data.digest[:16]}
        del identity["epochs"]
        return dict(json.loads(json.dumps(identity)))

    def epochs(self, stopping: Callable[[], bool] = lambda: False) -> Iterator[Epoch]:
        """Train to the end, and yield each new epoch's metrics once it is saved.

        If `stopping()` after a step, the run is saved and raises KeyboardInterrupt.
        """
        self._stopping = stopping
        settings = self.settings
        history = self.progress.history
        endless = protocol.schedule(settings.rate, self.progress.schedule_epochs, self.task.warming)
        schedule = list(itertools.islice(endless, max(1, settings.epochs)))
        if history:
            self._start()
        else:
            self._calibrate(*schedule[0])
            yield self._finish_epoch({"epoch": 0})
        for epoch in range(len(history), settings.epochs + 1):
            rate, momentum = schedule[epoch - 1]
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
        if is_first_rank(self.ranks):
            files.remove_drafts(self.path, age=0)
        if self.resumed:
            sx.load(self.path, self.network.train, [self.feed.inputs, self.feed.labels])
            restore_samples(self.path, self.network.precision)
        else:
            self._save()

    def _calibrate(self, rate: float, momentum: float) -> None:
        """Find ranges by training at 32 bits, then go back to the first weights."""
        network = self.network
        settings = self.settings
        leaks = "calibration-leak" in settings.oddities
        block: AbstractContextManager[None] = nullcontext()
        if settings.calibration_epochs and network.precision:
            restore = list(network.model.params)
            if not leaks:
                restore += network.momenta
            block = network.precision.calibrating("paper", restore)
        else:  # The user has chosen the initial ranges, so they need no warning.
            for site in network.sites:
                site.stats.is_fitted = True
        with block:
            self._start()
            batches = protocol.whole_batches(self.data.train, settings.batch)
            for number in range(settings.calibration_epochs):
                self._train(number, batches, rate, momentum)
                self._save()
        if not leaks:
            for site in network.sites:
                site.over = site.over_half = 0.0

    def _title(self, number: int) -> str:
        """What to call an epoch, given its number from 0 with those of calibration counted in."""
        before = self.settings.calibration_epochs
        if number < before:
            return f"calibration epoch {number + 1}/{before}"
        return f"epoch {number - before + 1}/{self.settings.epochs}"

    def _train(self, number: int, batches: Array, rate: float, momentum: float) -> None:
        """Take the steps that remain of an epoch, which is numbered as for `_title`."""
        network = self.network
        progress = self.progress
        interval = self.settings.interval
        interval_start = self._interval_start(number)
        done = progress.steps - number * self.batches
        if done == 0:
            network.mistakes.set_value(0)
        bar = tqdm(
            self.feed.rows(batches[done:]),
            self._title(number),
            initial=min(done, self.batches),
            total=self.batches,
            unit="step",
            leave=False,
            disable=None if is_first_rank(self.ranks) else True,
        )
        with bar:
            for rows in bar:
                network.train(rows, rate, momentum)
                progress.steps += 1
                if interval and (progress.steps - interval_start) % interval == 0:
                    assert network.precision is not None
                    network.precision.update_ranges(interval)
                if progress.steps % CHECK_STEPS == 0:
                    self._check_output()
                if self._should_stop():
                    self._save()
                    raise KeyboardInterrupt
                if time.monotonic() > self._saved_at + SAVE_SECONDS:
                    self._save()

    def _interval_start(self, number: int) -> int:
        """The step from which the intervals between range updates are counted in an epoch."""
        if "epoch-interval" in self.settings.oddities:
            return number * self.batches
        if number < self.settings.calibration_epochs:
            return 0
        return self.settings.calibration_epochs * self.batches

    def _should_stop(self) -> bool:
        """Whether this process, or any other rank, has been asked to stop."""
        asked = self._stopping()
        return self.ranks.any(asked) if self.ranks else asked

    def _finish_epoch(self, metrics: Epoch) -> Epoch:
        """Check the state, add the errors and the ranges to `metrics`, and save the run."""
        self._check_state()
        if self.ranks:
            params = {param: param.get_value() for param in self.network.model.params}
            self.ranks.check_same(params, "they round differently; use like machines, or --exact")
        metrics["valid_error"] = self._error(self.data.valid)
        metrics["test_error"] = self._error(self.data.test)
        sites = self.network.sites
        metrics["ranges"] = {site.name: site.range for site in sites if site.range is not None}
        self.progress.history.append(metrics)
        self._save()
        return metrics

    def _error(self, part: range) -> float:
        """The share of these rows that the network gets wrong.

        The paper counts whole batches only. A table, or a part smaller than a batch, counts in full.
        """
        batch = self.settings.batch
        whole = len(part) // batch * batch
        counted = part[:whole] if whole and self.task.data else part
        # A short last batch is filled with rows from the start, so that every batch has one shape.
        shape = ceil_div(len(counted), batch), batch
        batches = np.resize(np.asarray(counted, "int32"), shape)
        found = np.concatenate([self.network.predict(rows) for rows in self.feed.rows(batches)])
        return float(np.mean(found[: len(counted)] != self.data.labels[counted]))

    def _save(self) -> None:
        """Write the checkpoint, if there is one. A state that has diverged is never written."""
        self._saved_at = time.monotonic()
        if self.path is not None and is_first_rank(self.ranks):
            self._check_state()
            extra = {"run": self._identity, "progress": vars(self.progress)}
            extra |= saved_samples(self.network.precision)
            sx.save(self.path, self.network.train, extra, [self.feed.inputs, self.feed.labels])

    def _check_output(self) -> None:
        """Raise `Diverged` if the output of any step has held NaN."""
        sound = int(self.network.sound_steps.get_value())
        if sound < self.progress.steps:
            raise self._diverged(sound, "the network's output")

    def _check_state(self) -> None:
        """Raise `Diverged` also if a parameter or a momentum is not finite."""
        self._check_output()
        for state in (*self.network.momenta, *self.network.model.params):
            if not np.isfinite(state.get_value()).all():
                raise self._diverged(self.progress.steps - 1, str(state))

    def _diverged(self, step: int, tensor: str) -> Diverged:
        """The error for a divergence that was seen in this step and tensor.

        If a site saw it no later, the error names that site, which is closer to where it began.
        """
        precision = self.network.precision
        if precision and precision.first_nonfinite:
            first_step, site = precision.first_nonfinite
            if first_step <= step:
                step, tensor = first_step, site
        number, within = divmod(step, self.batches)
        return Diverged(
            f"training diverged in {self._title(number)}, at step {within + 1} of {self.batches}: "
            f"{tensor} held NaN or infinity"
        )

    @property
    def best(self) -> Epoch:
        """The first epoch with the lowest validation error."""
        return min(self.progress.history, key=lambda epoch: epoch["valid_error"])
