"""Compiling kernels side by side, in processes that leave their results in the cache.

This only saves time: whatever a worker fails to deliver, the caller compiles and reports itself.
"""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

import symfx
from symfx.util.memory import collecting_afterwards

from . import cache
from .threads import thread_count

MOST = 8
"""The most processes that compile at once. Each holds a compiler of a few hundred megabytes."""


class CompileJob(NamedTuple):
    """One kernel to compile. It reaches a worker as JSON."""

    key: str
    """The name of its entry in the cache."""
    source: str
    options: Sequence[object]
    """The further arguments of the target's `compile_kernel`."""

    @property
    def lines(self) -> int:
        """The length of the source, which the time of compiling grows with."""
        return self.source.count("\n")


def compile_all(compiler: str, jobs: Sequence[CompileJob], worth: int) -> dict[str, bytes]:
    """Return the machine code of each job by its key, from the cache or by compiling.

    `compiler` names a module that has `compile_kernel(key, source, *options)`. Starting a
    further process is `worth` so many lines of source.
    """
    codes: dict[str, bytes] = {}
    missing = []
    for job in {job.key: job for job in jobs}.values():
        code = cache.load(job.key)
        if code is None:
            missing.append(job)
        else:
            codes[job.key] = code
    if not missing:
        return codes

    # The jobs are dealt out in turn, the longest first. This process takes the last share.
    missing.sort(key=lambda job: -job.lines)
    count = _process_count(missing, worth)
    *shares, own = [missing[n::count] for n in range(count)]
    with ExitStack() as stack:
        workers = [_start(compiler, share, stack) for share in shares]
        # The shares are about equal, so this process's own shows how far all have come.
        for job in stack.enter_context(_with_progress(own, len(missing))):
            codes[job.key] = _load_or_compile(compiler, job)
        for worker in workers:
            if worker is not None:
                worker.wait()
    for job in missing:
        if job.key not in codes:
            codes[job.key] = _load_or_compile(compiler, job)
    return codes


def _with_progress(jobs: Sequence[CompileJob], count: int) -> tqdm[CompileJob]:
    """A bar that appears on a terminal if the jobs take a while, and is wiped afterwards."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
    return tqdm(
        jobs, f"compiling {count} kernels", bar_format=layout, delay=0.1, leave=False, disable=None
    )


def _process_count(jobs: Sequence[CompileJob], worth: int) -> int:
    """How many processes, this one included, are worth using."""
    if not sys.executable:  # An embedded Python cannot start another.
        return 1
    lines = sum(job.lines for job in jobs)
    return min(thread_count(), MOST, len(jobs), 1 + lines // worth)


def _load_or_compile(compiler: str, job: CompileJob) -> bytes:
    cached = cache.load(job.key)
    if cached is not None:
        return cached
    with collecting_afterwards():
        module = importlib.import_module(compiler)
        code: bytes = module.compile_kernel(job.key, job.source, *job.options)
        cache.save(job.key, code)
    return code


def _start(
    compiler: str, jobs: Sequence[CompileJob], stack: ExitStack
) -> subprocess.Popen[bytes] | None:
    """Start a worker, if that is possible. It is killed if `stack` unwinds before it ends."""
    command = [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve()"]
    try:
        orders = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        orders.write(json.dumps([compiler, jobs]).encode())
        orders.seek(0)
        process = subprocess.Popen(
            command,
            stdin=orders,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=_environment(),
        )
    except OSError:
        return None
    stack.enter_context(process)
    stack.callback(process.kill)
    return process


def _environment() -> dict[str, str]:
    """The environment in which another Python finds the modules that this one does."""
    path = [str(Path(symfx.__file__).parent.parent), *filter(None, sys.path)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(path)}


def run_apart(module: str, args: Sequence[str], data: bytes) -> subprocess.CompletedProcess[bytes]:
    """Run a module as a program, with `data` as its standard input."""
    command = [sys.executable, "-P", "-m", module, *args]
    return subprocess.run(command, input=data, capture_output=True, env=_environment())


def serve() -> None:
    """Be a worker: compile the jobs on standard input into the cache."""
    compiler, jobs = json.load(sys.stdin)
    for fields in jobs:
        _load_or_compile(compiler, CompileJob(*fields))
