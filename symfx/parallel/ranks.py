"""The processes of an MPI job, and what passes between them. Only this package knows mpi4py."""

from __future__ import annotations

import functools
import itertools
import sys
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from symfx import ops
from symfx.parallel.exits import end_job_on_failure
from symfx.util import mpi_env
from symfx.util.dtypes import Array

SMALL = 1 << 14
"""Below this many bytes, sending a message costs more than its contents do."""


if mpi_env.launched():  # A program may start MPI itself, and fail before symfx first needs it.
    end_job_on_failure()


class RankError(RuntimeError):
    """MPI is missing, another rank has failed, or the ranks do not hold the same values."""


class Message(NamedTuple):
    """What an `ops.Exchange` of this kind sends and receives. The arrays are one unless it gathers."""

    kind: str
    sent: Array
    received: Array


def travels_alone(kind: str, sent: Array) -> bool:
    """Whether a message has an MPI call of its own. The others are packed into one."""
    is_large_sum = kind == "sum" and sent.itemsize >= 4 and sent.nbytes >= SMALL
    return is_large_sum or kind == "gather"


@functools.cache
def _mpi() -> Any:
    """Start MPI, and return its module."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise RankError(
            f"an MPI job needs mpi4py and an MPI library: pip install 'symfx[mpi]' ({error})"
        ) from None
    if mpi_env.launched() and mpi_env.size() and MPI.COMM_WORLD.size == 1:
        raise RankError(
            f"mpiexec started {mpi_env.size()} ranks, but mpi4py sees one: "
            "it uses another MPI library than this mpiexec's"
        )
    if MPI.COMM_WORLD.size > 1:
        end_job_on_failure()
    return MPI


def world(comm: Any = None) -> Ranks | None:
    """The ranks of a communicator, or of the whole job. None if this process works alone."""
    if comm is None and not mpi_env.launched() and "mpi4py.MPI" not in sys.modules:
        return None
    comm = _mpi().COMM_WORLD if comm is None else comm
    if not isinstance(comm, _mpi().Intracomm):
        raise TypeError(f"comm must be a communicator of mpi4py, not {comm!r}")
    return Ranks(comm) if comm.size > 1 else None


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view("uint8")


def _checksum(array: Array) -> int:
    return zlib.crc32(_bytes(array).data, zlib.crc32(repr(array.shape).encode()))


class Ranks:
    """The processes of a job, as one of them sees them.

    Every rank must call the methods that communicate, and in the same order.
    `sent` counts the bytes that this rank has put into exchanges, and `seconds` their time.
    """

    def __init__(self, comm: Any) -> None:
        self.comm = comm
        self.sent = 0
        self.seconds = 0.0
        self.rank: int = comm.rank
        self.size: int = comm.size

    def __reduce__(self) -> Any:
        return world, (self.comm,)

    def bounds(self, count: int) -> list[int]:
        """Where each rank's part of so many rows starts, and the end."""
        return [count * rank // self.size for rank in range(self.size + 1)]

    def first(self, value: Any) -> Any:
        """The value that rank 0 has given."""
        return self.comm.bcast(value)

    def any(self, flag: bool) -> bool:
        """Whether the flag is set on any rank."""
        return bool(self._largest(flag)[0])

    def _largest(self, *numbers: int) -> list[int]:
        words = np.array(numbers, "int64")
        self.comm.Allreduce(_mpi().IN_PLACE, words, _mpi().MAX)
        return [int(word) for word in words]

    def abort(self, status: int) -> None:
        """End the whole job, with an exit status."""
        sys.stdout.flush()
        sys.stderr.flush()
        self.comm.Abort(status)

    def check_same(self, arrays: Mapping[Any, Array], advice: str) -> None:
        """Raise RankError, with some advice, unless all ranks hold the same arrays."""
        checksums = [_checksum(array) for array in arrays.values()]
        total = zlib.crc32(repr(checksums).encode())
        highest, negated_lowest = self._largest(total, -total)
        if highest == -negated_lowest:
            return
        by_array = zip(*self.comm.allgather(checksums), strict=False)
        names = [
            str(name) for name, own in zip(arrays, by_array, strict=False) if len(set(own)) > 1
        ]
        raise RankError(f"the ranks differ in {', '.join(names[:3]) or 'their calls'}: {advice}")

    def exchange(self, prepare: Callable[[], Sequence[Message]], room: int) -> Sequence[Message]:
        """Prepare some messages, deliver them and return them. If that fails on one rank, all raise.

        Those that do not travel alone share `room` bytes, which one more byte for failure follows.
        """
        packed = np.zeros(room + 1, "uint8")
        failure = None
        try:
            messages = prepare()
        except Exception as error:
            messages = []
            failure = error
            packed[-1] = 1

        start = time.perf_counter()
        small = [message for message in messages if not travels_alone(message.kind, message.sent)]
        ends = itertools.accumulate((message.sent.nbytes for message in small), initial=0)
        spans = [slice(first, stop) for first, stop in itertools.pairwise(ends)]
        for message, span in zip(small, spans, strict=True):
            packed[span] = _bytes(message.sent)
        by_rank = np.empty((self.size, room + 1), "uint8")
        self.comm.Allgather(packed, by_rank)
        if by_rank[:, -1].any():
            raise self._first_failure(failure)

        for (kind, sent, received), span in zip(small, spans, strict=True):
            parts = by_rank[:, span].copy().view(sent.dtype)
            with np.errstate(all="ignore"):
                ops.UFUNCS[kind].reduce(parts, axis=0, dtype=sent.dtype, out=received.reshape(-1))
        for kind, sent, received in messages:
            if kind == "gather":
                self._gather(sent, received)
            elif travels_alone(kind, sent):
                self.comm.Allreduce(_mpi().IN_PLACE, sent)
        self.sent += sum(message.sent.nbytes for message in messages)
        self.seconds += time.perf_counter() - start
        return messages

    def _gather(self, sent: Array, received: Array) -> None:
        counts = np.diff(self.bounds(len(received))) * received[0].nbytes
        self.comm.Allgatherv(_bytes(sent), [_bytes(received), counts.tolist()])

    def _first_failure(self, own: Exception | None) -> Exception:
        """The error to raise here: this rank's own, or else one that quotes the first to fail."""
        reports = self.comm.allgather(own and f"{type(own).__name__}: {own}")
        rank, report = next((rank, report) for rank, report in enumerate(reports) if report)
        return own or RankError(f"rank {rank} failed, and nothing was updated: {report}")
