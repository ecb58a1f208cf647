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

COMMANDS = {
    "train": commands.train,
    "reproduce": commands.reproduce,
    "compare": commands.compare,
    "sweep": commands.sweep,
    "search": commands.search,
    "data": commands.data,
    "selftest": commands.selftest,
}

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
"""The errors that a user can cause. They are reported without a traceback."""

PATIENCE = 3
"""The seconds in which the first rank may report a failure that all ranks share."""

# A shell gives these statuses to a process that a signal has ended.
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or with the program's own, and return its exit status."""
    try:
        args = arguments.parse(argv)
        COMMANDS[args.command](args)
    except KeyboardInterrupt as interrupt:
        return _fail(INTERRUPTED, f"interrupted{''.join(interrupt.args)}")
    except BrokenPipeError:  # The reader has left, as in `symfx train ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _fail(BROKEN_PIPE, None)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        return _fail(1, f"error: {cause}")
    except EXPECTED as error:
        return _fail(1, f"error: {str(error) or 'out of memory'}")
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        advice = "run it with PYTHONDEVMODE=1 to see where"
        return _fail(1, f"unexpected error: {type(error).__name__}: {error}; {advice}")
    return 0


def _fail(status: int, message: str | None) -> int:
    """Print the message, and return the status. Under MPI, end the whole job instead of returning."""
    ranks = None
    with suppress(sx.RankError):
        ranks = parallel.world()
    if ranks and ranks.rank > 0:
        time.sleep(PATIENCE)
        if message:
            message = f"rank {ranks.rank}: {message}"
    if message:
        print(f"symfx: {message}", file=sys.stderr)
    if ranks:
        ranks.abort(status)
    return status
