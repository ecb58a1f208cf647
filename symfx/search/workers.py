"""Running trials side by side: in local processes, on a Dask cluster, or on any executor."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, as_completed
from contextlib import ExitStack
from types import ModuleType
from typing import Any, TypeVar

from symfx import codegen
from symfx.util.checks import check_integer

Where = Executor | int | str | None
"""An executor, the address of a Dask scheduler, or a number of local processes.

None is one process for each GPU, or without one, for each core; and 1 is this process.
"""

RESTARTS = 3
"""How often local processes are started again without a trial finishing in between."""

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class Workers(ExitStack):
    """A context manager that runs trials wherever `where` says. What it starts ends with the block.

    `width` is the number of trials that can run at once.
    """

    def __init__(self, where: Where) -> None:
        super().__init__()
        self._where = (codegen.gpu_count() or codegen.thread_count()) if where is None else where
        self._executor: Executor | None = None
        if isinstance(self._where, Executor):
            self._executor = self._where
            # Executors have no public way to tell their size.
            self.width: int = getattr(where, "_max_workers", 4)
        elif isinstance(self._where, str):
            client = self.enter_context(_dask().Client(self._where, set_as_default=False))
            self._executor = client.get_executor(pure=False)
            self.width = max(1, sum(client.nthreads().values()))
        else:
            check_integer("executor, unless it is one or an address,", self._where, 1, 4096)
            self.width = self._where

    @property
    def are_elsewhere(self) -> bool:
        """Whether trials go to an executor, rather than being called directly."""
        return self._where != 1

    def _start_processes(self) -> Executor:
        """Start a pool of local processes, which share the cores equally and take the GPUs in turn."""
        from loky import ProcessPoolExecutor  # Unlike Python's own, it can send closures.
        from loky.backend import get_context

        threads = str(max(1, codegen.thread_count() // self.width))
        limits = dict.fromkeys(["NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS"], threads)
        options: dict[str, Any] = {}
        if len(gpus := codegen.visible_gpus()) > 1:
            turns = get_context().SimpleQueue()
            for gpu in gpus:
                turns.put(gpu)
            options = {"initializer": _take_a_gpu, "initargs": (turns,)}
        executor = ProcessPoolExecutor(self.width, env=limits, **options)
        self.callback(executor.shutdown, kill_workers=True)
        assert isinstance(executor, Executor)
        return executor

    def run(
        self, trial: Callable[[Item], Outcome], items: Sequence[Item]
    ) -> Iterator[tuple[int, Outcome]]:
        """Call `trial` on each item, and yield the item's position and result as it finishes.

        On an executor, a failure is raised only after the other trials have finished.
        """
        if not self.are_elsewhere:
            yield from enumerate(map(trial, items))
            return
        pending = dict(enumerate(items))
        restarts = 0
        while pending:
            self._executor = self._executor or self._start_processes()
            errors: list[Exception] = []
            futures = {self._executor.submit(trial, item): i for i, item in pending.items()}
            try:
                for future in as_completed(futures):
                    try:
                        result = future.result()
                    except Exception as error:
                        errors.append(error)
                        continue
                    del pending[futures[future]]
                    restarts = 0
                    yield futures[future], result
            finally:
                for future in futures:
                    future.cancel()
            if failures := [error for error in errors if not isinstance(error, BrokenExecutor)]:
                raise failures[0]
            if errors:
                # One lost process breaks a whole pool. Only a pool that was started here is replaced.
                if restarts == RESTARTS or not isinstance(self._where, int):
                    raise errors[0]
                self._executor = None
                restarts += 1


def _take_a_gpu(turns: Any) -> None:
    """Let this worker see only the GPU at the head of a queue, and put that at the end."""
    gpu = os.environ["CUDA_VISIBLE_DEVICES"] = turns.get()
    turns.put(gpu)


def _dask() -> ModuleType:
    """Import Dask's `distributed`, or say how to install it."""
    try:
        return importlib.import_module("distributed")
    except ImportError:
        raise ImportError("a Dask cluster needs an extra: pip install 'symfx[dask]'") from None
