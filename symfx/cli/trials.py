"""The runs of `reproduce`, `compare`, `sweep` and `search`, in this process or on workers."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import symfx as sx
from symfx import codegen
from symfx.cli.base_session import BaseSession
from symfx.cli.session import Session
from symfx.cli.text_session import TextSession
from symfx.data import DataError
from symfx.paper import results
from symfx.paper.progress import Diverged, Epoch
from symfx.paper.results import Result, RunSettings
from symfx.paper.tasks import Settings
from symfx.search.workers import Where, Workers

Job = tuple[RunSettings, Path]
"""The settings of a run, and the folder for its results."""

T = TypeVar("T")


def session_for(args: argparse.Namespace, on_worker: bool = False) -> BaseSession:
    """The session that suits the task of a command."""
    return (TextSession if args.task == "gpt" else Session)(args, on_worker)


def executor_for(args: argparse.Namespace, most: int) -> Where:
    """Where to run trials: on the cluster that was given, or in up to `most` local processes.

    By default there is a process for each GPU, or without one, for each core.
    """
    usual = codegen.gpu_count(args.device) or codegen.thread_count()
    return args.cluster or min(args.workers or usual, max(1, most))


def with_session(
    task: Callable[..., T], session: BaseSession, executor: Where, *given: object
) -> Callable[..., T]:
    """Bind a session and `given` as the first arguments of `task`.

    A worker makes a session of its own, and so reads the data itself.
    """
    if executor == 1:
        return functools.partial(task, session, *given)
    options = vars(session.args)
    paths = {name: value.absolute() for name, value in options.items() if isinstance(value, Path)}
    args = argparse.Namespace(**(options | paths))
    return functools.partial(_on_worker, task, args, session.data.digest, *given)


def _on_worker(task: Callable[..., T], args: argparse.Namespace, digest: str, *given: object) -> T:
    """Call `task` with a new session, whose data must have this digest."""
    session = session_for(args, on_worker=True)
    if session.data.digest != digest:
        raise DataError(f"a worker found other data in {session.source}")
    return task(session, *given)


def validation_error(session: Session, settings: Settings, precision: sx.Precision | None) -> float:
    """Train with a precision, and return the lowest validation error. It is what a search scores."""
    return float(session.best_epoch(settings, precision)["valid_error"])


def _train(session: BaseSession, job: Job) -> tuple[Result, list[Epoch]]:
    """Train in a job's folder, and return the result and the metrics. Divergence is a result."""
    settings, folder = job
    folder.mkdir(parents=True, exist_ok=True)
    try:
        _, result = session.train(settings, folder / "checkpoint.npz", folder)
    except Diverged as error:
        result = results.divergence(settings, str(error))
        results.write_result(folder, result)
    return result, results.read_metrics(folder)


def run_all(
    session: BaseSession, all_settings: Sequence[RunSettings], parent: Path
) -> list[Result]:
    """Train with each of the settings, unless that was done earlier, and return the results.

    Each run has a folder in `parent`, named after all that decides it, from which it resumes.
    """
    folders = [parent / results.trial_name(settings, session.data) for settings in all_settings]
    settings_in = dict(zip(folders, all_settings, strict=True))
    finished = {}
    pending = []
    for folder in settings_in:
        if (result := results.read_result(folder)) is not None:
            finished[folder] = result
        else:
            pending.append(folder)
    if finished:
        session.say(f"{len(finished)} of {len(settings_in)} runs finished earlier.")

    executor = executor_for(session.args, len(pending))
    with Workers(executor) as workers:
        if workers.are_elsewhere and pending:
            session.say(
                f"{len(pending)} runs on {workers.width} workers, with their progress in {parent}."
            )
        jobs = [
            (settings_in[folder], folder.absolute() if workers.are_elsewhere else folder)
            for folder in pending
        ]
        for i, (result, history) in workers.run(with_session(_train, session, executor), jobs):
            folder = pending[i]
            finished[folder] = result
            if workers.are_elsewhere:  # What a worker wrote may be on a disk of its own.
                folder.mkdir(parents=True, exist_ok=True)
                results.write_metrics(folder, history)
                results.write_result(folder, result)
            outcome = result.get("diverged") or session.outcome(result)
            session.say(f"{session.name} in {settings_in[folder].describe()}: {outcome}")
    return [finished[folder] | {"folder": str(folder)} for folder in folders]
