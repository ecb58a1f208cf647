"""From a schedule to the commands of a call: launches, calls of cuBLAS, and users' kernels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from symfx.graph import Variable

from ..kernel import Kernel
from ..work import bytes_moved
from . import blas
from .device import get_device
from .external import UserLaunch
from .launch import FusedLaunch
from .launch_fusion import Chain
from .mapping import MANY_BYTES
from .templates import emit_kernel


class Clear(NamedTuple):
    """The zeroing of `size` bytes, from the start of a buffer."""

    first: Variable
    size: int

    @property
    def buffers(self) -> list[Variable]:
        """The buffers whose addresses it needs."""
        return [self.first]

    def launch(self, addresses: Mapping[Variable, int]) -> None:
        """Queue the work."""
        get_device().clear(addresses[self.first], self.size)


class Command(NamedTuple):
    """One piece of work for the device's stream, and the kernels that it does."""

    kernels: list[Kernel]
    work: FusedLaunch | blas.Gemm | UserLaunch | Clear


class CommandLoop(NamedTuple):
    """Commands that run so many `times` in a row."""

    times: int
    body: Commands


Commands = Sequence[Command | CommandLoop]


def commands_of(levels: Sequence[list[Chain]]) -> Commands:
    """List the commands of a call, or of one step of a loop."""
    program: list[Command | CommandLoop] = []
    for chains in levels:
        program += _of_level([chain for chain in chains if chain.kernels])
        program += [CommandLoop(loop.times, commands_of(loop.body)) for loop in chains if loop.body]
    return program


def _of_level(chains: list[Chain]) -> list[Command]:
    """Make one launch of the small chains, and a command of each of the others.

    No other chain's registers and shared memory then limit a large one, and equal layers compile once.
    """
    small = []
    commands = []
    for chain in chains:
        first = chain.kernels[0]
        if work := UserLaunch(first) if first.call else blas.gemm_of(first):
            commands.append(Command([first], work))
        elif sum(map(bytes_moved, chain.kernels)) > MANY_BYTES:
            commands.append(_launch([chain]))
        else:
            small.append(chain)
    return [_launch(small), *commands] if small else commands


def _launch(chains: list[Chain]) -> Command:
    device = get_device()
    sources = [
        [emit_kernel(kernel, device.multiprocessors, chain.mapping) for kernel in chain.kernels]
        for chain in chains
    ]
    kernels = [kernel for chain in chains for kernel in chain.kernels]
    return Command(kernels, FusedLaunch(sources, starts_early=device.capability >= (9, 0)))


def flattened(program: Commands, unroll: bool) -> Iterator[Command]:
    """Yield a program's commands. Those of a loop come once, or with `unroll` once for each step."""
    for item in program:
        if isinstance(item, Command):
            yield item
        else:
            for _ in range(item.times if unroll else 1):
                yield from flattened(item.body, unroll)
