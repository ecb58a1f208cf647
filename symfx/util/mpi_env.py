"""What an MPI launcher tells a process through its environment, before MPI itself starts."""

from __future__ import annotations

import os


def _first(*names: str) -> int | None:
    """The number in the first of these environment variables that holds one."""
    texts = (os.environ.get(name, "") for name in names)
    return next((int(text) for text in texts if text.isdecimal()), None)


def launched() -> bool:
    """Whether this process is one of several ranks, under Open MPI, MPICH, Slurm or PALS."""
    rank = _first("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID")
    return rank is not None and size() != 1


def size() -> int | None:
    """The number of ranks in the job, if the launcher says."""
    return _first("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def local_rank() -> int:
    """The number of this process among the ranks on its machine."""
    names = "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "SLURM_LOCALID"
    return (_first(*names) or 0) if launched() else 0


def local_size() -> int:
    """The number of ranks on this machine."""
    return _first("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE") or 1
