"""What an MPI launcher tells a process through its environment, before MPI itself starts."""

from __future__ import annotations

import os


def _first(*names: str) -> int | None:
    texts = (os.environ.get(name, "") for name in names)
    return next((int(text) for text in texts if text.isdecimal()), None)


def launched() -> bool:
    """Whether this process is one of several ranks, under Open MPI, MPICH, Slurm or PALS."""
    rank = _first("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "PALS_RANKID")
    return rank is not None and size() != 1


def size() -> int | None:
    return _first("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def local_rank() -> int:
    """Among the ranks on this machine."""
    names = "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "PALS_LOCAL_RANKID", "SLURM_LOCALID"
    return (_first(*names) or 0) if launched() else 0


def local_size() -> int:
    return _first("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE") or 1
