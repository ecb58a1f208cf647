"""How many threads run kernels, and how many processes compile them."""

import functools
import os

from symfx.util import mpi_env


@functools.cache
def thread_count() -> int:
    text = os.environ.get("NUMBA_NUM_THREADS")
    if not text:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = os.cpu_count() or 1
        share = max(1, cores // mpi_env.local_size())  # the ranks of a job may not be bound
        return min(share, len(affinity(0))) if affinity else share
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"NUMBA_NUM_THREADS must be a positive integer, not {text!r}")
    return int(text)
