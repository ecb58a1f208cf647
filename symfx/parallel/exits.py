"""Ending the whole job when one rank fails. The others would otherwise wait for it for ever."""

from __future__ import annotations

import atexit
import functools
import inspect
import sys
from typing import Any, NoReturn


class RankExit(SystemExit):
    """What `sys.exit` raises on a rank. Unless its status is 0 or it is caught, it ends the job.

    Python has no hook for an exit status. But it reads `code` as it leaves, and only then is no
    Python function running.
    """

    @property
    def code(self) -> Any:  # type: ignore[override]
        status = self.args[0] if self.args else None
        frame = inspect.currentframe()
        if status not in (None, 0) and frame is not None and frame.f_back is None:
            atexit.register(_abort, status if isinstance(status, int) else 1)
        return status


def _abort(status: int) -> None:
    """Abort the job if MPI is running. Before and after that, the launcher sees the status itself."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized():
        sys.stdout.flush()
        sys.stderr.flush()
        mpi.COMM_WORLD.Abort(status)


@functools.cache
def end_job_on_failure() -> None:
    """From now on, an uncaught exception or a failing `sys.exit` in this process ends the job."""
    report = sys.excepthook

    def hook(*details: Any) -> None:
        report(*details)
        _abort(1)

    def exit(status: Any = None, /) -> NoReturn:
        raise RankExit() if status is None else RankExit(status)

    sys.excepthook = hook
    sys.exit = exit
