"""The `symfx` command."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

import symfx as sx
from symfx.cli import arguments, commands
from symfx.data import DataError
from symfx.planning.accumulating import AccumulatorError

__all__ = ["main"]

EXPECTED = (
    AccumulatorError,
    DataError,
    FloatingPointError,
    MemoryError,
    sx.CheckpointError,
    sx.DeviceError,
)


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(argv)
    try:
        getattr(commands, args.command)(args)
    except KeyboardInterrupt as interrupt:
        print(f"symfx: interrupted{''.join(interrupt.args)}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `symfx train ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        print(f"symfx: error: {cause}", file=sys.stderr)
        return 1
    except EXPECTED as error:
        print(f"symfx: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    return 0
