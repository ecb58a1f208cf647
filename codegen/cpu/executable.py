"""A plan's kernels, bound to host memory and listed as tasks for the pool."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import time
from collections.abc import Mapping

import numpy as np

from symfx.graph import Variable
from symfx.graph.shared import SharedVariable
from symfx.ir.extent import ceil_div
from symfx.util.dtypes import Array
from symfx.util.memory import address_of, aligned_copy

from ..errors import GuardFailed
from ..kernel import ExternalCall, Kernel
from ..memory import MemoryLayout, constants_of, nbytes
from ..schedule import Region, Schedule, kernels_of
from ..static_graph import StaticGraph
from ..threads import thread_count
from ..work import work_of
from .arena import ARENA
from .loader import definition, load_kernels
from .pool import ENTRY, Job, LongJob, Phase, PoolTask, TaskLoop, entry_address
from .templates import emit_kernel

HEADER = "# The CPU's kernels. A loop over `vectors` does `lanes` iterations at once.\n"

OPERAND_COST = 24
"""A product loads each operand about once, so it may as well round it then."""
TASK_WORK = 100_000
"""The scalar operations of a kernel that make it worth using another core."""
CALL_WORK = 2_000_000
"""The scalar operations of a call that make it worth waking other threads."""
LONG_WORK = 10**10
"""The scalar operations of a call that Ctrl-C should not have to wait for."""
STEP_WORK = 1000
"""The scalar operations that a task takes the time of, however little it does."""
LARGEST_TASK = 2**30
"""The most iterations of one task, whose side reductions count in an int32."""


class CpuExecutable:
    """Compiles a graph's kernels, and runs them on the pool.

    `slots` holds every address and integer that a kernel takes. Its first entries change: they are
    for the arguments, the outputs, the state and the temporaries, in that order. `indices` says
    which slot each parameter of each kernel reads.
    """

    def __init__(self, graph: StaticGraph, schedule: Schedule | None = None) -> None:
        self.graph = graph
        self.schedule = schedule or Schedule(graph, OPERAND_COST)
        works = {kernel: work_of(kernel).operations for kernel in self.schedule.kernels}
        threads = _threads_for(works)
        self.sources = {kernel: emit_kernel(kernel, threads[kernel]) for kernel in works}
        self.output_types = [(x.static_shape, np.dtype(x.dtype)) for x in self.schedule.outputs]
        self.workspace = max((source.scratch for source in self.sources.values()), default=0)

        self._callbacks: list[object] = []  # They run users' kernels, and must be kept alive.
        self._errors: list[BaseException] = []  # What those kernels raised.
        slot_of = self._fill_slots(self._allocate())
        self.tasks = self._tasks(slot_of, threads)
        total = sum(work + STEP_WORK * kernel.repeats for kernel, work in works.items())
        self.job = self._job(total > LONG_WORK, max(threads.values(), default=1))

        # `_bind_state` sets these, and runs again whenever the state or the arena has moved.
        self._state_moves = -1
        self._arena_address = 0
        self._exposed: list[Array] = []  # The updated values that the user may hold.

    def _allocate(self) -> dict[Variable, int]:
        """Find memory for every buffer. Returns their addresses, with 0 for those that change."""
        schedule = self.schedule
        outside = [*self.graph.arguments, *schedule.outputs, *self.graph.state]
        constants = constants_of(schedule.kernels)
        cleared = [schedule.flag, *schedule.totals]

        layout = MemoryLayout()
        steps = [kernels_of(item) for item in schedule.region.items]
        layout.share(steps, elsewhere={*outside, *cleared, *constants})
        self.offsets = list(layout.offsets.values())
        self.arena_size = layout.size

        # Each call clears these words. Memoryviews are much quicker at that than NumPy is.
        words = np.zeros(len(cleared), "int64")
        self._cleared = words.data.cast("B")
        self._zeros = bytes(words.nbytes)
        self._flag = self._cleared.cast("i")

        addresses = dict.fromkeys([*outside, *layout.offsets], 0)
        addresses.update((x, address_of(x.data)) for x in constants)
        addresses.update((x, address_of(words) + i * words.itemsize) for i, x in enumerate(cleared))
        return addresses

    def _fill_slots(self, addresses: Mapping[Variable, int]) -> dict[Variable | int, int]:
        """Make `slots` and `indices`, and return the slot of each buffer and each integer."""
        values = [each.value for source in self.sources.values() for each in source.parameters]
        integers = dict.fromkeys(value for value in values if isinstance(value, int))
        keys: list[Variable | int] = [*addresses, *integers]
        slot_of = {key: slot for slot, key in enumerate(keys)}
        self.slots = np.array([*addresses.values(), *integers], "int64")
        self.indices = np.array([slot_of[value] for value in values], "int64")
        return slot_of

    def _tasks(
        self, slot_of: Mapping[Variable | int, int], threads: Mapping[Kernel, int]
    ) -> dict[Kernel, list[PoolTask]]:
        """Load the kernels, and cut the units of each into a task for each of its threads."""
        generated = [kernel for kernel in self.sources if not kernel.call]
        addresses = load_kernels([self.sources[kernel] for kernel in generated])
        entries = dict(zip(generated, addresses, strict=True))
        tasks = {}
        indices = address_of(self.indices)
        for kernel, source in self.sources.items():
            if kernel.call:
                entry = self._callback(kernel.call, [slot_of[x] for x in kernel.call.buffers])
            else:
                entry = entries[kernel]
            parts = min(source.units, max(threads[kernel], ceil_div(kernel.size, LARGEST_TASK)))
            cuts = [source.units * part // parts for part in range(parts + 1)]
            spans = itertools.pairwise(cuts)
            tasks[kernel] = [PoolTask(entry, start, stop, indices) for start, stop in spans]
            indices += len(source.parameters) * self.indices.itemsize
        return tasks

    def _callback(self, call: ExternalCall, places: list[int]) -> int:
        """Make an entry point that runs a user's kernel. If that raises, nothing is updated."""
        kernel = call.op.kernel("cpu")
        # The task holds these, and not `self`, so that it forms no cycle.
        slots = self.slots
        flag = self._flag
        errors = self._errors

        def task(*_: int) -> None:
            try:
                pairs = zip(call.tensors, slots[places].tolist(), strict=True)
                kernel(*(_array_at(address, x) for x, address in pairs))
            except BaseException as error:
                errors.append(error)
                flag[0] = 1

        entry = ENTRY(task)
        self._callbacks.append(entry)
        return entry_address(entry)

    def _job(self, is_long: bool, threads: int) -> Job:
        """List the tasks of a call. A long one can be stopped until it first writes the state."""
        items = self.schedule.region.items
        if not is_long:
            return Job(self._phases(items), self.slots, self.workspace, threads)
        harmless = list(itertools.takewhile(self._leaves_state, items))
        first = self._phases(harmless)
        final = self._phases(items[len(harmless) :])
        return LongJob(first, final, self.slots, self.workspace, threads)

    def _leaves_state(self, item: Kernel | Region) -> bool:
        written = [x for kernel in kernels_of(item) for x in kernel.written]
        return not any(x in self.graph.updates for x in written)

    def _phases(
        self, items: list[Kernel | Region], after: Mapping[Kernel, Phase] = {}
    ) -> list[Phase]:
        """Make a phase of each kernel's tasks. `after` may give one more to follow it."""
        phases: list[Phase] = []
        for item in items:
            if isinstance(item, Region):
                phases.append(TaskLoop(item.count, self._phases(item.items, after)))
                continue
            phases.append(self.tasks[item])
            if item in after:
                phases.append(after[item])
        return phases

    def _bind_state(self, arena: int) -> None:
        """Point the kernels at the arena and the shared values. None may overlap one that is updated."""
        state = self.graph.state
        updated = [state[x] for x in self.graph.updates if state[x].borrowed]
        _separate([source for source in state.values() if source.borrowed], set(updated))

        places = [address_of(source.on_host()) for source in state.values()]
        places += [arena + offset for offset in self.offsets]
        first = len(self.graph.arguments) + len(self.graph.outputs)
        self.slots[first : first + len(places)] = places
        self._exposed = [target.on_host() for target in updated]
        self._state_moves = SharedVariable.moves
        self._arena_address = arena

    def run(self, arguments: list[Array]) -> list[Array]:
        temporaries = ARENA.take(self.arena_size, self)
        arena = address_of(temporaries)
        if self._state_moves != SharedVariable.moves or self._arena_address != arena:
            self._bind_state(arena)
        for buffer in self._exposed:  # No argument may change while the kernels read it.
            arguments = [a.copy() if np.may_share_memory(a, buffer) else a for a in arguments]
        outputs = [np.empty(shape, dtype) for shape, dtype in self.output_types]
        slots = self.slots.data
        for i, array in enumerate(arguments + outputs):
            slots[i] = address_of(array)
        self._cleared[:] = self._zeros
        self.job.run()
        if self._flag[0]:
            raise self._failure()
        return outputs

    def _failure(self) -> BaseException:
        """Why the flag was raised: the first error of a user's kernel, or else a guard."""
        if not self._errors:
            return GuardFailed(self.graph.guards[self._flag[0] - 1])
        error = self._errors[0]
        self._errors.clear()
        return error

    def timed(self, arguments: list[Array]) -> list[float]:
        """Make a call in which a task after each kernel reads the clock."""
        times: list[float] = []
        numbers: list[int] = []

        def stamp(number: int, *_: int) -> None:
            times.append(time.perf_counter())
            numbers.append(number)

        clock = ENTRY(stamp)

        def stamping(number: int) -> Phase:
            return [PoolTask(entry_address(clock), start=number, stop=0, indices=0)]

        # The first reading only warms the clock up, and the second starts the first kernel's time.
        after = {kernel: stamping(number) for number, kernel in enumerate(self.tasks)}
        phases = [stamping(0), stamping(0), *self._phases(self.schedule.region.items, after)]
        ordinary = self.job
        self.job = Job(phases, self.slots, self.workspace, ordinary.threads)
        try:
            with contextlib.suppress(GuardFailed):
                self.run(arguments)
        finally:
            self.job = ordinary
        seconds = np.bincount(numbers[2:], weights=np.diff(times[1:]), minlength=len(self.tasks))
        return [float(each) for each in seconds]

    def listing(self) -> list[tuple[list[Kernel], str]]:
        return [
            ([kernel], source.comment + definition(source))
            for kernel, source in self.sources.items()
        ]

    def source(self) -> str:
        """Print every kernel. One whose code equals an earlier one's only refers to that."""
        names: dict[str, str] = {}
        parts = [HEADER]
        for source in self.sources.values():
            code = definition(source)
            if code in names:
                parts.append(f"{source.comment}# {names[code]} again\n")
            else:
                names[code] = f"kernel{len(names)}"
                parts.append(source.comment + definition(source, names[code]))
        return "\n\n".join(parts)


def _separate(borrowed: list[SharedVariable], updated: set[SharedVariable]) -> None:
    """Give memory of its own to each updated variable that overlaps another borrowed one."""
    furthest: SharedVariable | None = None  # Of those so far, its memory ends last.
    end = 0
    for x in sorted(borrowed, key=lambda x: address_of(x.on_host())):
        value = x.on_host()
        start = address_of(value)
        if start < end and value.size:
            if x in updated:
                x.move(aligned_copy(value))
                continue
            if furthest is not None and furthest in updated:
                furthest.move(aligned_copy(furthest.on_host()))
                end = 0
        if start + value.nbytes > end:
            furthest, end = x, start + value.nbytes


def _threads_for(works: Mapping[Kernel, int]) -> dict[Kernel, int]:
    """How many threads each kernel is worth, given its scalar operations in a call."""
    most = thread_count() if sum(works.values()) > CALL_WORK else 1
    return {
        kernel: max(1, min(most, work // kernel.repeats // TASK_WORK))
        for kernel, work in works.items()
    }


def _array_at(address: int, x: Variable) -> Array:
    """View the memory at an address as the value of `x`."""
    memory = (ctypes.c_char * nbytes(x)).from_address(address)
    return np.frombuffer(memoryview(memory), x.dtype).reshape(x.static_shape)
