"""How many threads run kernels, and how many processes compile them."""

import functools
import os

from symfx.util import mpi_env


@functools.cache
def thread_count() -> int:
    """The number that `NUMBA_NUM_THREADS` gives, or else this process's share of the cores."""
    text = os.environ.get("NUMBA_NUM_THREADS")
    if not text:
        return _share_of_cores()
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"NUMBA_NUM_THREADS must be a positive integer, not {text!r}")
    return int(text)


def _share_of_cores() -> int:
    # The ranks of an MPI job may not be bound to cores, so affinity alone could give each of them all.
    cores = os.cpu_count() or 1
    share = max(1, cores // mpi_env.local_size())
    if hasattr(os, "sched_getaffinity"):
        return min(share, len(os.sched_getaffinity(0)))
    return share
