"""The runs of `reproduce`, `sweep` and `search`, in this process or on workers."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import symfx as sx
from symfx import codegen
from symfx.cli.session import Session
from symfx.data import DataError
from symfx.paper import results
from symfx.paper.results import Result
from symfx.paper.tasks import Settings
from symfx.paper.training import Diverged, Epoch
from symfx.search.workers import Where, Workers

Job = tuple[Settings, Path]


def executor_for(args: argparse.Namespace, most: int) -> Where:
    """Processes would have to share a GPU, so by default there is one for each core only without."""
    usual = 1 if codegen.choose_device(args.device) == "cuda" else codegen.thread_count()
    return args.cluster or min(args.workers or usual, max(1, most))


def bound(task: Callable[..., Any], session: Session, executor: Where, *given: Any) -> Any:
    """`task` with its first arguments. A worker gets a session of its own, and so reads the data."""
    if executor == 1:
        return functools.partial(task, session, *given)
    paths = {name: x.absolute() for name, x in vars(session.args).items() if isinstance(x, Path)}
    args = argparse.Namespace(**vars(session.args) | paths)
    return functools.partial(_on_worker, task, args, session.data.digest, *given)


def _on_worker(task: Callable[..., Any], args: argparse.Namespace, digest: str, *given: Any) -> Any:
    session = Session(args, on_worker=True)
    if session.data.digest != digest:
        raise DataError(f"a worker found other data in {session.source}")
    return task(session, *given)


def validation_error(session: Session, settings: Settings, precision: sx.Precision | None) -> float:
    return session.best_epoch(settings, precision)["valid_error"]


def _train(session: Session, job: Job) -> tuple[Result, list[Epoch]]:
    settings, folder = job
    folder.mkdir(parents=True, exist_ok=True)
    try:
        result = session.train(settings, folder / "checkpoint.npz", folder)[1]
    except Diverged as error:
        results.write_result(folder, result := results.divergence(settings, str(error)))
    return result, results.read_metrics(folder)


def run_all(session: Session, every: Sequence[Settings], parent: Path) -> list[Result]:
    """Each has a folder, named by all that decides it, from which it resumes."""
    folders = [parent / results.trial_name(settings, session.data) for settings in every]
    found = {folder: results.read_result(folder) for folder in folders}
    jobs = {f: settings for f, settings in zip(folders, every, strict=True) if found[f] is None}
    if done := len(found) - len(jobs):
        session.say(f"{done} of {len(found)} runs finished earlier.")
    executor, pending = executor_for(session.args, len(jobs)), list(jobs)
    with Workers(executor) as workers:
        if workers.are_elsewhere and jobs:
            session.say(
                f"{len(jobs)} runs on {workers.width} workers, with their progress in {parent}."
            )
        items = [(jobs[f], f.absolute() if workers.are_elsewhere else f) for f in pending]
        for i, (result, history) in workers.run(bound(_train, session, executor), items):
            folder, found[pending[i]] = pending[i], result
            folder.mkdir(parents=True, exist_ok=True)  # a worker's disk may be its own
            results.write_metrics(folder, history)
            results.write_result(folder, result)
            outcome = result.get("diverged") or f"test error {result['test_error']:.2%}"
            session.say(f"{session.name} in {jobs[folder].describe()}: {outcome}")
    return [(found[folder] or {}) | {"folder": str(folder)} for folder in folders]
