"""One run of the language task: its settings, its epochs and its checkpoints."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import symfx as sx
import symfx.tensor as T
from symfx import codegen, nn, optim
from symfx.data import DataError
from symfx.gpt.model import Gpt
from symfx.gpt.text import CONTEXT, Text, windows
from symfx.paper.progress import (
    Diverged,
    Epoch,
    Progress,
    is_first_rank,
    read_progress,
    restore_samples,
    saved_samples,
)
from symfx.parallel import Ranks
from symfx.precision.spellings import recipe_named
from symfx.util import files
from symfx.util.dtypes import Array

BATCH = 32
"""The usual number of windows in a step."""

SAVE_STEPS = 1000
"""The steps between checkpoints within a long epoch."""


@dataclass(frozen=True)
class TextSettings:
    """Everything that decides a run's result, but the text. The rate is the schedule's highest."""

    recipe: str
    batch: int
    epochs: int = 3
    seed: int = 1234
    rate: float = 0.01
    task: str = "gpt"

    @staticmethod
    def of(text: Text, recipe: str, chosen: dict[str, Any]) -> TextSettings:
        """The usual settings for a text, with the `chosen` ones in their place."""
        count = _count_of_windows(text.train)
        settings = replace(TextSettings(recipe, min(BATCH, count)), **chosen)
        if settings.batch > count:
            raise DataError(f"the text has {count} windows, less than a batch of {settings.batch}")
        return settings

    def used(self) -> dict[str, Any]:
        """The settings by name."""
        return asdict(self)

    def identity(self) -> dict[str, Any]:
        """What tells a run's folder from the others."""
        return asdict(self)

    def describe(self) -> str:
        """The recipe, in words."""
        return self.recipe

    @property
    def label(self) -> str:
        """The start of the name of a run's folder."""
        return self.recipe.replace("/", "-")


def _count_of_windows(part: Array) -> int:
    return (len(part) - 1) // CONTEXT


class TextRun:
    """The training of one GPT with AdamW. `path` is its checkpoint, from which it goes on if that exists."""

    def __init__(
        self,
        settings: TextSettings,
        text: Text,
        device: str,
        path: Path | None,
        ranks: Ranks | None,
    ) -> None:
        self.settings, self.text, self.path, self.ranks = settings, text, path, ranks
        self.device = codegen.choose_device(device)
        self.batches = _count_of_windows(text.train) // settings.batch
        """The number of steps in an epoch."""
        self._identity = settings.used() | {"data": text.digest[:16]}
        del self._identity["epochs"]
        exists = path is not None and path.exists()
        self.resumed = ranks.first(exists) if ranks else exists
        self.progress = Progress(settings.epochs)
        if path and self.resumed:
            self.progress = read_progress(path, self._identity, self.batches, settings.epochs)

        self.precision = None
        if settings.recipe != "float32":
            self.precision = sx.Precision(recipe_named(settings.recipe), seed=settings.seed)
        self.model = Gpt(len(text.alphabet), settings.seed)
        self._loss_sum = sx.shared(np.float32(0), "loss_sum")
        self._compile()

    def _compile(self) -> None:
        batch = T.TensorType("int32", [self.settings.batch, CONTEXT + 1])("windows")
        rate = T.scalar("rate")
        losses = nn.softmax_cross_entropy(self.model(batch[:, :-1]), batch[:, 1:]).mean(1)
        loss = losses.mean()
        params = self.model.params
        gradients, _ = optim.clip_by_global_norm(sx.grad(loss, params), 1.0)
        decays = [0.1 if p.ndim > 1 else 0.0 for p in params]
        updates = optim.adamw(gradients, params, rate, beta2=0.95, weight_decay=decays)
        updates[self._loss_sum] = self._loss_sum + loss
        options: dict[str, Any] = dict(precision=self.precision, device=self.device)
        divided = [batch] if self.ranks else None
        self.train = sx.function([batch, rate], loss, updates, parallel=divided, **options)
        self._evaluate = sx.function([batch], losses, **options)

    def epochs(self, stopping: Callable[[], bool] = lambda: False) -> Iterator[Epoch]:
        """Train to the end, and yield each new epoch's metrics once it is saved.

        If `stopping()` after a step, the run is saved and raises KeyboardInterrupt.
        """
        if self.path and is_first_rank(self.ranks):
            files.remove_drafts(self.path, age=0)
        if self.path and self.resumed:
            sx.load(self.path, self.train)
            restore_samples(self.path, self.precision)
        for epoch in range(len(self.progress.history), self.settings.epochs + 1):
            metrics: Epoch = {"epoch": epoch}
            if epoch:
                self._train(epoch, stopping)
                metrics["train_loss"] = float(self._loss_sum.get_value()) / self.batches
                self._loss_sum.set_value(0)
            metrics["valid_loss"] = self._finite(self._validation_loss(), f"after epoch {epoch}")
            self.progress.history.append(metrics)
            self._save()
            yield metrics

    def _train(self, epoch: int, stopping: Callable[[], bool]) -> None:
        """Take the steps that remain of an epoch. Each epoch cuts the text at other places."""
        settings, progress = self.settings, self.progress
        rng = np.random.default_rng([settings.seed, epoch])
        count = _count_of_windows(self.text.train)
        starts = (rng.permutation(count) * CONTEXT + rng.integers(CONTEXT))[
            : self.batches * settings.batch
        ]
        starts = np.minimum(starts, len(self.text.train) - CONTEXT - 1).reshape(self.batches, -1)
        done = progress.steps - (epoch - 1) * self.batches
        length = max(1, progress.schedule_epochs) * self.batches
        bar = tqdm(
            starts[done:],
            f"epoch {epoch}/{settings.epochs}",
            initial=done,
            total=self.batches,
            unit="step",
            leave=False,
            disable=None if is_first_rank(self.ranks) else True,
        )
        with bar:
            for own in bar:
                rate = optim.warmup_cosine_schedule(
                    progress.steps + 1, settings.rate, length // 20, length, settings.rate / 10
                )
                loss = self.train(windows(self.text.train, own), rate)
                progress.steps += 1
                self._finite(float(loss), f"in epoch {epoch}, at step {progress.steps}")
                stops = self.ranks.any(stopping()) if self.ranks else stopping()
                if stops or progress.steps % SAVE_STEPS == 0:
                    self._save()
                if stops:
                    raise KeyboardInterrupt

    def _finite(self, loss: float, when: str) -> float:
        if math.isfinite(loss):
            return loss
        first = self.precision and self.precision.first_nonfinite
        tensor = first[1] if first else "the loss"
        raise Diverged(f"training diverged {when}: {tensor} held NaN or infinity")

    def _validation_loss(self) -> float:
        """The mean loss of a character, in nats. A short last batch is filled from the start."""
        count, batch = _count_of_windows(self.text.valid), self.settings.batch
        starts = np.resize(np.arange(count) * CONTEXT, (math.ceil(count / batch), batch))
        losses = np.concatenate([self._evaluate(windows(self.text.valid, own)) for own in starts])
        return float(losses[:count].mean(dtype="float64"))

    def _save(self) -> None:
        if self.path is not None and is_first_rank(self.ranks):
            extra = {"run": self._identity, "progress": vars(self.progress)}
            sx.save(self.path, self.train, extra | saved_samples(self.precision))

    def state_sha256(self) -> str:
        """A hash of the parameters."""
        values = b"".join(p.get_value().tobytes() for p in self.model.params)
        return hashlib.sha256(values).hexdigest()
