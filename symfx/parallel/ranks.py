"""The processes of an MPI job, and what passes between them. Only this module knows mpi4py."""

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
from symfx.util import mpi_env
from symfx.util.dtypes import Array

SMALL = 1 << 14  # bytes, below which a message costs more than its contents


class RankError(RuntimeError):
    """MPI is missing, another rank has failed, or the ranks do not hold the same values."""


class Message(NamedTuple):
    """The kind of an `ops.Exchange`, and its arrays, which are one unless it gathers."""

    kind: str
    sent: Array
    received: Array


def travels_alone(kind: str, sent: Array) -> bool:
    is_large_sum = kind == "sum" and sent.itemsize >= 4 and sent.nbytes >= SMALL
    return is_large_sum or kind == "gather"


@functools.cache
def _mpi() -> Any:
    """Started so that an uncaught exception ends the job. The others would wait for ever."""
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
    report = sys.excepthook

    def hook(*details: Any) -> None:
        report(*details)
        Ranks(MPI.COMM_WORLD).abort(1)

    if MPI.COMM_WORLD.size > 1:
        sys.excepthook = hook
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


class Ranks:
    """Every rank must call the methods that communicate, and in the same order.

    `sent` counts the bytes that this rank has put into exchanges, and `seconds` their time.
    """

    def __init__(self, comm: Any) -> None:
        self.comm, self.sent, self.seconds = comm, 0, 0.0
        self.rank: int = comm.rank
        self.size: int = comm.size

    def __reduce__(self) -> Any:
        return world, (self.comm,)

    def bounds(self, count: int) -> list[int]:
        """Where each rank's part of so many rows starts, and the end."""
        return [count * rank // self.size for rank in range(self.size + 1)]

    def first(self, value: Any) -> Any:
        """Rank 0's."""
        return self.comm.bcast(value)

    def any(self, flag: bool) -> bool:
        return bool(self._largest(flag)[0])

    def _largest(self, *numbers: int) -> list[int]:
        words = np.array(numbers, "int64")
        self.comm.Allreduce(_mpi().IN_PLACE, words, _mpi().MAX)
        return words.tolist()

    def abort(self, status: int) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        self.comm.Abort(status)

    def check_same(self, arrays: Mapping[Any, Array], advice: str) -> None:
        sums = [
            zlib.crc32(_bytes(a).data, zlib.crc32(repr(a.shape).encode())) for a in arrays.values()
        ]
        total = zlib.crc32(repr(sums).encode())
        high, low = self._largest(total, -total)
        if high != -low:
            columns = zip(arrays, zip(*self.comm.allgather(sums), strict=False), strict=False)
            names = [str(name) for name, column in columns if len(set(column)) > 1]
            raise RankError(
                f"the ranks differ in {', '.join(names[:3]) or 'their calls'}: {advice}"
            )

    def exchange(self, prepare: Callable[[], Sequence[Message]], room: int) -> Sequence[Message]:
        """The messages, delivered. If preparing them fails on one rank, all raise.

        Those that do not travel alone share `room` bytes, with a last byte for failure.
        """
        own, failure = np.zeros(room + 1, "uint8"), None
        try:
            messages = prepare()
        except Exception as error:
            messages, failure, own[-1] = [], error, 1
        start, every = time.perf_counter(), np.empty((self.size, room + 1), "uint8")
        small = [m for m in messages if not travels_alone(m.kind, m.sent)]
        ends = itertools.accumulate((m.sent.nbytes for m in small), initial=0)
        spans = list(itertools.starmap(slice, itertools.pairwise(ends)))
        for message, span in zip(small, spans, strict=True):
            own[span] = _bytes(message.sent)
        self.comm.Allgather(own, every)
        if every[:, -1].any():
            raise self._first_failure(failure)
        for (kind, sent, received), span in zip(small, spans, strict=True):
            with np.errstate(all="ignore"):
                parts = every[:, span].copy().view(sent.dtype)
                ops.UFUNCS[kind].reduce(parts, 0, sent.dtype, received.reshape(-1))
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
        reports = self.comm.allgather(own and f"{type(own).__name__}: {own}")
        rank, report = next((rank, report) for rank, report in enumerate(reports) if report)
        return own or RankError(f"rank {rank} failed, and nothing was updated: {report}")
