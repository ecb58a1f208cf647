"""A plan's kernels, bound to host memory and listed as tasks for the pool."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from symfx.graph import Variable
from symfx.graph.shared import SharedVariable
from symfx.ir.extent import ceil_div
from symfx.util.dtypes import Array
from symfx.util.memory import address_of, aligned_copy, aligned_empty
from symfx.util.traced import current

from ..errors import GuardFailed
from ..kernel import ExternalCall, Kernel
from ..memory import MemoryLayout
from ..work import KernelRecord, record_of
from .arena import ARENA
from .compiled import CompiledKernels, CpuLaunch, LaunchLoop, launches_in
from .pool import ENTRY, Job, LongJob, Phase, PoolTask, TaskLoop, entry_address

LONG_WORK = 10**10
"""The scalar operations of a call that Ctrl-C should not have to wait for."""
LARGEST_TASK = 2**30
"""The most iterations of one task, whose side reductions count in an int32."""
SMALL_OUTPUT = 2**14
"""The most elements of an output that is not worth aligning."""


class CpuExecutable:
    """Runs compiled kernels on the pool, for the sizes in which `value_of` gives their numbers.

    `slots` holds every address and integer that a kernel takes. Its first entries change: they are
    for the arguments, the outputs, the state and the temporaries, in that order. `indices` says
    which slot each parameter of each kernel reads.
    """

    def __init__(self, compiled: CompiledKernels, value_of: Callable[[int], int] = current) -> None:
        self.compiled = compiled
        self.graph = compiled.graph
        self._value_of = value_of
        launches = compiled.launches
        self.output_types = [(self._shape(x), np.dtype(x.dtype)) for x in compiled.schedule.outputs]
        self._allocations: list[tuple[Callable[..., Array], tuple[int, ...], Any]] = [
            (aligned_empty if math.prod(shape) > SMALL_OUTPUT else np.empty, shape, dtype)
            for shape, dtype in self.output_types
        ]
        self.workspace = max((value_of(launch.source.scratch) for launch in launches), default=0)

        self._callbacks: list[object] = []  # They run users' kernels, and must be kept alive.
        self._errors: list[BaseException] = []  # What those kernels raised.
        self.tasks = self._tasks(self._fill_slots(self._allocate()))
        threads = max((value_of(launch.threads) for launch in launches), default=1)
        self.job = self._job(value_of(compiled.work) > LONG_WORK, threads)

        # `_bind_state` sets these, and runs again whenever the state or the arena has moved.
        self._state_moves = -1
        self._arena_address = 0
        self._exposed: list[Array] = []  # The updated values that the user may hold.

    def resized(self, value_of: Callable[[int], int]) -> CpuExecutable:
        """The same kernels for other sizes."""
        return CpuExecutable(self.compiled, value_of)

    def _shape(self, x: Variable) -> tuple[int, ...]:
        return tuple(map(self._value_of, x.static_shape))

    def _allocate(self) -> dict[Variable, int]:
        """Find memory for every buffer. Returns their addresses, with 0 for those that change."""
        compiled = self.compiled
        cleared = compiled.cleared
        layout = MemoryLayout(lambda x: self._value_of(compiled.sizes[x]))
        steps = [list(launches_in([item])) for item in compiled.program]
        layout.share(steps, elsewhere={*compiled.outside, *cleared, *compiled.constants})
        self.offsets = list(layout.offsets.values())
        self.arena_size = layout.size

        # Each call clears these words. Memoryviews are much quicker at that than NumPy is.
        words = np.zeros(len(cleared), "int64")
        self._cleared = words.data.cast("B")
        self._zeros = bytes(words.nbytes)
        self._flag = self._cleared.cast("i")

        addresses = dict.fromkeys([*compiled.outside, *layout.offsets], 0)
        addresses.update((x, address_of(x.data)) for x in compiled.constants)
        start = address_of(words)
        addresses.update((x, start + i * words.itemsize) for i, x in enumerate(cleared))
        return addresses

    def _fill_slots(self, addresses: Mapping[Variable, int]) -> dict[Variable | int, int]:
        """Make `slots` and `indices`, and return the slot of each buffer and each integer."""
        values = [
            value if isinstance(value, Variable) else self._value_of(value)
            for launch in self.compiled.launches
            for _, _, value in launch.source.parameters
        ]
        integers = dict.fromkeys(value for value in values if isinstance(value, int))
        keys: list[Variable | int] = [*addresses, *integers]
        slot_of = {key: slot for slot, key in enumerate(keys)}
        self.slots = np.array([*addresses.values(), *integers], "int64")
        self.indices = np.array([slot_of[value] for value in values], "int64")
        return slot_of

    def _tasks(self, slot_of: Mapping[Variable | int, int]) -> dict[CpuLaunch, list[PoolTask]]:
        """Cut the units of each launch into a task for each of its threads."""
        tasks = {}
        indices = address_of(self.indices)
        for launch in self.compiled.launches:
            entry = launch.entry
            if call := launch.kernels[0].call:
                entry = self._callback(call, [slot_of[x] for x in call.buffers])
            numbers = launch.source.units, launch.threads, launch.iterations
            units, threads, iterations = map(self._value_of, numbers)
            parts = min(units, max(threads, ceil_div(iterations, LARGEST_TASK)))
            spans = itertools.pairwise(units * part // parts for part in range(parts + 1))
            tasks[launch] = [PoolTask(entry, start, stop, indices) for start, stop in spans]
            indices += len(launch.source.parameters) * self.indices.itemsize
        return tasks

    def _callback(self, call: ExternalCall, places: list[int]) -> int:
        """Make an entry point that runs a user's kernel. If that raises, nothing is updated."""
        kernel = call.op.kernel("cpu")
        types = [(self._shape(x), x.dtype) for x in call.tensors]
        # The task holds these, and not `self`, so that it forms no cycle.
        slots = self.slots
        flag = self._flag
        errors = self._errors

        def task(*_: int) -> None:
            try:
                pairs = zip(slots[places].tolist(), types, strict=True)
                kernel(*(_array_at(address, *type) for address, type in pairs))
            except BaseException as error:
                errors.append(error)
                flag[0] = 1

        entry = ENTRY(task)
        self._callbacks.append(entry)
        return entry_address(entry)

    def _job(self, is_long: bool, threads: int) -> Job:
        """List the tasks of a call. A long one can be stopped until it first writes the state."""
        items = self.compiled.program
        if not is_long:
            return Job(self._phases(items), self.slots, self.workspace, threads)
        harmless = list(itertools.takewhile(self._leaves_state, items))
        first = self._phases(harmless)
        final = self._phases(items[len(harmless) :])
        return LongJob(first, final, self.slots, self.workspace, threads)

    def _leaves_state(self, item: CpuLaunch | LaunchLoop) -> bool:
        kernels = [kernel for launch in launches_in([item]) for kernel in launch.kernels]
        return not any(x in self.graph.updates for kernel in kernels for x in kernel.written)

    def _phases(
        self, items: list[CpuLaunch | LaunchLoop], after: Mapping[CpuLaunch, Phase] = {}
    ) -> list[Phase]:
        """Make a phase of each launch's tasks. `after` may give one more to follow it."""
        phases: list[Phase] = []
        for item in items:
            if isinstance(item, LaunchLoop):
                phases.append(TaskLoop(self._value_of(item.times), self._phases(item.body, after)))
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
        outputs = [allocate(shape, dtype) for allocate, shape, dtype in self._allocations]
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
        after = {launch: stamping(number) for number, launch in enumerate(self.tasks)}
        phases = [stamping(0), stamping(0), *self._phases(self.compiled.program, after)]
        ordinary = self.job
        self.job = Job(phases, self.slots, self.workspace, ordinary.threads)
        try:
            with contextlib.suppress(GuardFailed):
                self.run(arguments)
        finally:
            self.job = ordinary
        seconds = np.bincount(numbers[2:], weights=np.diff(times[1:]), minlength=len(self.tasks))
        return [float(each) for each in seconds]

    def records(self) -> list[KernelRecord]:
        return [record_of(kernel) for kernel in self.compiled.schedule.kernels]

    def listing(self) -> list[tuple[list[Kernel], str]]:
        return self.compiled.listing()

    def source(self, first: int = 0) -> str:
        return self.compiled.source(first)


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


def _array_at(address: int, shape: tuple[int, ...], dtype: str) -> Array:
    """View the memory at an address as an array."""
    memory = (ctypes.c_char * (math.prod(shape) * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
