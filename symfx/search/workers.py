"""Running trials side by side: in local processes, on a Dask cluster, or on any executor."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, as_completed
from contextlib import ExitStack
from typing import Any

from symfx import codegen
from symfx.util.checks import check_integer

Where = Executor | int | str | None
RESTARTS = 3  # of local processes, without a trial finishing in between


class Workers(ExitStack):
    """`where` is an executor, the address of a Dask scheduler, or a number of local processes.

    None is one for each core, and 1 is this process. What is started here ends with the block.
    """

    def __init__(self, where: Where) -> None:
        super().__init__()
        self._where = codegen.thread_count() if where is None else where
        self._executor: Executor | None = None
        if isinstance(self._where, Executor):
            self._executor, self.width = self._where, getattr(where, "_max_workers", 4)
        elif isinstance(self._where, str):
            client = self.enter_context(_dask().Client(self._where, set_as_default=False))
            self._executor = client.get_executor(pure=False)
            self.width = max(1, sum(client.nthreads().values()))
        else:
            check_integer("executor, unless it is one or an address,", self._where, 1, 4096)
            self.width = self._where

    @property
    def are_elsewhere(self) -> bool:
        return self._where != 1

    def _processes(self) -> Executor:
        from loky import ProcessPoolExecutor  # unlike Python's own, it can send closures

        threads = str(max(1, codegen.thread_count() // self.width))
        limits = dict.fromkeys(["NUMBA_NUM_THREADS", "OPENBLAS_NUM_THREADS"], threads)
        executor = ProcessPoolExecutor(self.width, env=limits)
        self.callback(executor.shutdown, kill_workers=True)
        return executor

    def run(self, trial: Callable[[Any], Any], items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Each item's position and result, as it finishes. A failure is raised after the rest."""
        if not self.are_elsewhere:
            yield from enumerate(map(trial, items))
            return
        pending, losses = dict(enumerate(items)), 0
        while pending:
            executor = self._executor = self._executor or self._processes()
            errors: list[Exception] = []
            futures = {executor.submit(trial, item): i for i, item in pending.items()}
            try:
                for future in as_completed(futures):
                    try:
                        result = future.result()
                    except Exception as error:
                        errors.append(error)
                        continue
                    del pending[futures[future]]
                    losses = 0
                    yield futures[future], result
            finally:
                for future in futures:
                    future.cancel()
            others = [error for error in errors if not isinstance(error, BrokenExecutor)]
            if others or (errors and (losses == RESTARTS or not isinstance(self._where, int))):
                raise (others or errors)[0]
            if errors:  # one lost process breaks a whole pool
                self._executor, losses = None, losses + 1


def _dask() -> Any:
    try:
        import distributed
    except ImportError:
        raise ImportError("a Dask cluster needs an extra: pip install 'symfx[dask]'") from None
    return distributed
