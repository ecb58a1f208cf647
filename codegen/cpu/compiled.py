"""A graph's kernels as machine code, with all the sizes that it takes to bind them to memory."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from symfx.graph import Constant, Variable
from symfx.util.traced import computed

from ..emitter import KernelSource
from ..kernel import Kernel
from ..memory import nbytes
from ..policy import FusionPolicy
from ..schedule import Region, Schedule
from ..static_graph import StaticGraph
from ..threads import thread_count
from ..work import operations_of
from .loader import definition, load_kernels
from .rows import chains_of, emit_chain
from .templates import emit_kernel

HEADER = "# The CPU's kernels. A loop over `vectors` does `lanes` iterations at once.\n"

POLICY = FusionPolicy(operand_cost=24)
"""A product loads each operand about once, so it may as well round it then."""
TASK_WORK = 100_000
"""The scalar operations of a kernel that make it worth using another core."""
CALL_WORK = 2_000_000
"""The scalar operations of a call that make it worth waking other threads."""
STEP_WORK = 1000
"""The scalar operations that a task takes the time of, however little it does."""


@dataclass(eq=False)
class CpuLaunch:
    """One function of machine code, and the kernels that it does."""

    kernels: list[Kernel]
    source: KernelSource
    threads: int
    iterations: int
    buffers: list[Variable]
    entry: int = 0
    """Its address, unless it stands for a user's kernel."""


class LaunchLoop(NamedTuple):
    """Launches that run `times` times in a row."""

    times: int
    body: list[CpuLaunch | LaunchLoop]


def launches_in(items: Sequence[CpuLaunch | LaunchLoop]) -> Iterator[CpuLaunch]:
    """Yield each launch once, those within loops included."""
    for item in items:
        if isinstance(item, LaunchLoop):
            yield from launches_in(item.body)
        else:
            yield item


class CompiledKernels:
    """Writes and compiles the kernels of a graph. Its numbers may be traced, and so serve other sizes."""

    def __init__(self, graph: StaticGraph, schedule: Schedule) -> None:
        self.graph = graph
        self.schedule = schedule
        self._works = {kernel: operations_of(kernel) for kernel in schedule.kernels}
        self._total = sum(work * kernel.repeats for kernel, work in self._works.items())
        self.work = self._total + STEP_WORK * sum(kernel.repeats for kernel in self._works)
        """Roughly the scalar operations that a call takes the time of."""

        self.outside = [*graph.arguments, *schedule.outputs, *graph.state]
        """The buffers whose memory is not the plan's own."""
        self._users = Counter(x for kernel in schedule.kernels for x in set(kernel.buffers))
        self._users.update(self.outside)
        self.program = self._program(schedule.region)
        self.launches = list(launches_in(self.program))

        generated = [launch for launch in self.launches if not launch.kernels[0].call]
        entries = load_kernels([launch.source for launch in generated])
        for launch, entry in zip(generated, entries, strict=True):
            launch.entry = entry

        buffers = dict.fromkeys(x for launch in self.launches for x in launch.buffers)
        self.constants = [x for x in buffers if isinstance(x, Constant)]
        self.sizes = {x: nbytes(x) for x in buffers}
        self.cleared = [schedule.flag, *schedule.totals]
        """The buffers that start each call at zero."""

    def _program(self, region: Region) -> list[CpuLaunch | LaunchLoop]:
        program: list[CpuLaunch | LaunchLoop] = []
        for are_loops, group in itertools.groupby(region.items, lambda x: isinstance(x, Region)):
            items = list(group)
            if are_loops:
                loops = [item for item in items if isinstance(item, Region)]
                program += [LaunchLoop(loop.count, self._program(loop)) for loop in loops]
            else:
                kernels = [item for item in items if isinstance(item, Kernel)]
                chains = chains_of(kernels) if self.graph.fused else [[x] for x in kernels]
                program += map(self._launch, chains)
        return program

    def _launch(self, chain: list[Kernel]) -> CpuLaunch:
        threads = 1
        if thread_count() > 1:
            threads = computed(_threads_for, sum(map(self._works.__getitem__, chain)), self._total)
        if len(chain) == 1:
            source = emit_kernel(chain[0], threads)
        else:
            users = Counter(x for kernel in chain for x in set(kernel.buffers))
            # A carry is also used by the kernel that starts its loop, so none of these outlives a row.
            source = emit_chain(chain, {x for x, n in users.items() if 1 < n == self._users[x]})
        buffers = [x.value for x in source.parameters if isinstance(x.value, Variable)]
        return CpuLaunch(chain, source, threads, sum(kernel.size for kernel in chain), buffers)

    def listing(self) -> list[tuple[list[Kernel], str]]:
        """List the kernels and the source of each launch."""
        return [(x.kernels, x.source.comment + definition(x.source)) for x in self.launches]

    def source(self, first: int = 0) -> str:
        """Print every kernel. One whose code equals an earlier one's only refers to that."""
        names: dict[str, str] = {}
        parts = [HEADER]
        for number, source in enumerate((launch.source for launch in self.launches), first):
            code = definition(source)
            if code in names:
                parts.append(f"{source.comment}# kernel{number} is {names[code]} again\n")
            else:
                names[code] = f"kernel{number}"
                parts.append(source.comment + definition(source, names[code]))
        return "\n\n".join(parts)


def _threads_for(work: int, total: int) -> int:
    """How many threads a launch is worth, given its scalar operations and those of the whole call."""
    return max(1, min(thread_count(), work // TASK_WORK)) if total > CALL_WORK else 1
