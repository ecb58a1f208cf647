"""Compiling kernels side by side, in processes that leave their results in the cache.

This only saves time: whatever a worker fails to deliver, the caller compiles and reports itself.
"""

from __future__ import annotations

import gc
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import symfx

from . import cache
from .threads import thread_count

MOST = 8  # each holds a compiler of a few hundred megabytes
WORTH = 400  # lines of source that repay a worker's start

CompileJob = Sequence[Any]
"""The arguments of a compiler, as JSON can hold them: the cache's key, the source, and any more."""


def compile_all(compiler: str, jobs: Sequence[CompileJob]) -> dict[str, bytes]:
    """Machine code by key. `compiler` names a module with `compile_kernel(*job)`."""
    found = {key: code for key, *_ in jobs if (code := cache.load(key)) is not None}
    missing = list({job[0]: job for job in jobs if job[0] not in found}.values())
    missing.sort(key=lambda job: -job[1].count("\n"))
    lines = sum(job[1].count("\n") for job in missing)
    count = min(thread_count(), MOST, len(missing), 1 + lines // WORTH) if sys.executable else 1
    with ExitStack() as stack:
        workers = [_start(compiler, missing[n::count], stack) for n in range(count - 1)]
        own = missing[count - 1 :: count] if missing else []
        for job in own:
            found[job[0]] = _compile(compiler, job)
        for worker in workers:
            worker()
    return found | {job[0]: _compile(compiler, job) for job in missing if job[0] not in found}


def _compile(compiler: str, job: CompileJob) -> bytes:
    code = cache.load(job[0])
    if code is None:
        collecting = gc.isenabled()
        gc.disable()  # a compiler makes millions of objects, and few of them are garbage
        try:
            cache.save(job[0], code := importlib.import_module(compiler).compile_kernel(*job))
        finally:
            if collecting:
                gc.enable()
    return code


def _start(compiler: str, jobs: Sequence[CompileJob], stack: ExitStack) -> Callable[[], object]:
    """Returns a function that waits. The worker is killed if `stack` unwinds first."""
    path = [str(Path(symfx.__file__).parent.parent), *filter(None, sys.path)]
    command = [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve()"]
    try:
        orders = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        orders.write(json.dumps([compiler, jobs]).encode())
        orders.seek(0)
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(
            command, stdin=orders, stdout=quiet, stderr=quiet, env=environment
        )
    except OSError:
        return lambda: None
    stack.enter_context(process)
    stack.callback(process.kill)
    return process.wait


def serve() -> None:
    compiler, jobs = json.load(sys.stdin)
    for job in jobs:
        _compile(compiler, job)
