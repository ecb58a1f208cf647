"""The `symfx` command."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from contextlib import suppress

import symfx as sx
from symfx import parallel
from symfx.cli import arguments, commands
from symfx.data import DataError
from symfx.passes.accumulators import AccumulatorError

__all__ = ["main"]

EXPECTED = (
    AccumulatorError,
    BrokenExecutor,
    DataError,
    FloatingPointError,
    ImportError,
    MemoryError,
    sx.CheckpointError,
    sx.DeviceError,
    sx.RankError,
)


PATIENCE = 3  # seconds in which the first rank may report a failure that all ranks share


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(argv)
    try:
        getattr(commands, args.command)(args)
    except KeyboardInterrupt as interrupt:
        return _fail(130, f"interrupted{''.join(interrupt.args)}")
    except BrokenPipeError:  # as in `symfx train ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _fail(141, None)
    except OSError as error:
        return _fail(
            1, f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
    except EXPECTED as error:
        return _fail(1, f"error: {str(error) or 'out of memory'}")
    return 0


def _fail(status: int, message: str | None) -> int:
    """Under MPI, it ends the whole job."""
    ranks = None
    with suppress(sx.RankError):
        ranks = parallel.world()
    if ranks and ranks.rank:
        time.sleep(PATIENCE)
        message = message and f"rank {ranks.rank}: {message}"
    if message:
        print(f"symfx: {message}", file=sys.stderr)
    if ranks:
        ranks.abort(status)
    return status
