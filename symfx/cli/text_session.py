"""The session of the language task."""

from __future__ import annotations

import argparse
import time
from pathlib import Path
from typing import Any

from symfx.cli.base_session import BaseSession
from symfx.gpt.text import load_text
from symfx.gpt.training import TextRun, TextSettings
from symfx.paper import results
from symfx.paper.progress import Epoch, is_first_rank
from symfx.paper.results import Result


class TextSession(BaseSession):
    """Trains GPTs on one text."""

    measure = results.Measure("valid_loss", "validation loss", ".4f")

    def __init__(self, args: argparse.Namespace, on_worker: bool = False) -> None:
        super().__init__(args, on_worker)
        self.name = "gpt"
        self.source = args.data
        self.data = text = load_text(args.data)
        if args.data is None:
            self.say(
                "Training on Python's language reference. For a text of your own, give --data."
            )
        self.say(
            f"Data: {len(text.train):,} training and {len(text.valid):,} validation characters, "
            f"of {len(text.alphabet)} kinds"
        )

    def with_recipe(self, recipe: str, **changes: Any) -> TextSettings:
        return TextSettings.of(self.data, recipe, self.chosen | changes)

    def train(
        self,
        settings: TextSettings,
        checkpoint: Path | None,
        out: Path | None,
        with_viewer: bool = False,
    ) -> tuple[TextRun, Result]:
        start = time.perf_counter()
        title = f"gpt in {settings.describe()}"
        run = TextRun(settings, self.data, self.args.device, checkpoint, self.ranks)
        out = out if is_first_rank(self.ranks) else None
        if with_viewer and out and run.precision:
            run.precision.diagnostics = run.batches
        self._announce(run, title)
        history = run.progress.history
        with self._holding(out, run, run.train if with_viewer else None, run.state_sha256):
            try:
                self._train_epochs(run, out)
            finally:
                if out and history:
                    results.write_losses(out / "curves.png", title, history)
        best = min(history, key=lambda epoch: epoch["valid_loss"])
        result = {
            "version": results.VERSION,
            **settings.used(),
            "device": run.device,
            "ranks": self.ranks.size if self.ranks else 1,
            "best_epoch": best["epoch"],
            **{key: best.get(key) for key in ("train_loss", "valid_loss")},
            "state_sha256": run.state_sha256(),
            "data": str(self.source or "python"),
            "seconds": round(time.perf_counter() - start, 2),
        }
        if out:
            results.write_result(out, result)
        return run, result

    def epoch_line(self, epoch: Epoch, epochs: int) -> str:
        train = f"training {epoch['train_loss']:.4f}" if "train_loss" in epoch else ""
        number = f"{epoch['epoch']:{len(str(epochs))}}"
        return f"epoch {number}  losses: {train:15}  validation {epoch['valid_loss']:.4f}"

    def outcome(self, result: Result) -> str:
        return f"validation loss {result['valid_loss']:.4f}"
