"""A plan's kernels, bound to host memory."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import time
import weakref
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np

from symfx.graph import Variable
from symfx.graph.shared import SharedVariable
from symfx.ir.extent import ceil_div
from symfx.util.dtypes import Array
from symfx.util.memory import address_of, aligned_copy, aligned_empty

from ..errors import GuardFailed
from ..kernel import ExternalCall, Kernel
from ..memory import MemoryLayout, constants_of, nbytes
from ..schedule import Region, Schedule, kernels_of
from ..static_graph import StaticGraph
from ..threads import thread_count
from ..work import work_of
from .loader import HEADER, load_kernels
from .pool import ENTRY, Job, LongJob, Phase, PoolTask, TaskLoop, entry_address
from .templates import emit_kernel

OPERAND_COST = 24  # a product loads each operand about once, so it may as well round it then
TASK_WORK = 100_000  # scalar operations that make it worth using another core
CALL_WORK = 2_000_000  # and worth waking one
LONG_WORK = 10**10  # of a call that Ctrl-C should not have to wait for
STEP_WORK = 1000  # that a task takes the time of, however little it does


class Arena:
    """The temporaries of all plans, since they run one at a time. It goes with the last of them."""

    _current: ClassVar[Callable[[], Arena | None]] = lambda: None

    def __init__(self) -> None:
        self.memory = aligned_empty([0], "uint8")

    @staticmethod
    def of(size: int) -> Arena:
        arena = Arena._current() or Arena()
        Arena._current = weakref.ref(arena)
        if arena.memory.size < size:
            arena.memory = aligned_empty([size], "uint8")
            SharedVariable.moves += 1  # so that every plan binds its addresses again
        return arena


def _array_at(address: int, x: Variable) -> Array:
    memory = (ctypes.c_char * nbytes(x)).from_address(address)
    return np.frombuffer(memoryview(memory), x.dtype).reshape(x.static_shape)


class CpuExecutable:
    def __init__(self, graph: StaticGraph, plan: Schedule | None = None) -> None:
        self.graph = graph
        self.schedule = plan = plan or Schedule(graph, OPERAND_COST)
        works = {kernel: work_of(kernel).operations for kernel in plan.kernels}
        threads = thread_count() if sum(works.values()) > CALL_WORK else 1
        shares = [max(1, min(threads, n // k.repeats // TASK_WORK)) for k, n in works.items()]
        self.routines = list(map(emit_kernel, plan.kernels, shares))

        outside = [*graph.arguments, *plan.outputs, *graph.state]
        self.constants = constants_of(plan.kernels)
        layout, own = MemoryLayout(), [plan.flag, *plan.totals]
        layout.share(list(map(kernels_of, plan.region.items)), {*outside, *own, *self.constants})
        self.arena, self.offsets = Arena.of(layout.size), list(layout.offsets.values())
        self.totals = np.zeros(len(own), "int64")
        self.zeroed, self.zeros = self.totals.data.cast("B"), bytes(8 * len(own))
        self.flag = self.zeroed.cast("i")
        self.output_types = [(x.static_shape, np.dtype(x.dtype)) for x in plan.outputs]

        addresses: dict[Variable | int, int] = dict.fromkeys([*outside, *layout.offsets], 0)
        addresses.update((x, x.data.ctypes.data) for x in self.constants)
        addresses.update((x, self.totals.ctypes.data + 8 * i) for i, x in enumerate(own))
        values = [p.value for routine in self.routines for p in routine.parameters]
        addresses.update((n, n) for n in values if isinstance(n, int))
        self.slots = np.array(list(addresses.values()), "int64")
        slot = {key: i for i, key in enumerate(addresses)}
        self.indices = np.array([slot[value] for value in values], "int64")
        self.moves = -1
        self.exposed: list[Array] = []
        self.callbacks: list[object] = []
        self.errors: list[BaseException] = []  # that those raised

        self.tasks: dict[Kernel, list[PoolTask]] = {}
        indices = self.indices.ctypes.data
        own_code = (r for k, r in zip(plan.kernels, self.routines, strict=True) if not k.call)
        entries = iter(load_kernels(list(own_code)))
        for kernel, routine, share in zip(plan.kernels, self.routines, shares, strict=True):
            call = kernel.call
            entry = self._callback(call, [slot[x] for x in call.buffers]) if call else next(entries)
            parts = min(routine.units, max(share, ceil_div(kernel.size, 2**30)))  # counts are int32
            cuts = [routine.units * part // parts for part in range(parts + 1)]
            self.tasks[kernel] = [
                PoolTask(entry, *span, indices) for span in itertools.pairwise(cuts)
            ]
            indices += 8 * len(routine.parameters)
        self.workspace = max((routine.scratch for routine in self.routines), default=0)
        total = sum(work + STEP_WORK * kernel.repeats for kernel, work in works.items())
        self.job = self._job(total > LONG_WORK, max(shares, default=1))

    def _job(self, is_long: bool, threads: int) -> Job:
        items, settings = self.schedule.region.items, (self.slots, self.workspace, threads)
        if not is_long:
            return Job(self._stages(items), *settings)
        writes = [
            any(x in self.graph.updates for k in kernels_of(i) for x in k.written) for i in items
        ]
        count = [*writes, True].index(True)
        return LongJob(self._stages(items[:count]), self._stages(items[count:]), *settings)

    def _callback(self, call: ExternalCall, places: list[int]) -> int:
        """The address of a task that runs a user's kernel. If that raises, nothing is updated."""
        kernel, slots, flag, errors = call.op.kernel("cpu"), self.slots, self.flag, self.errors

        def task(*_: int) -> None:
            try:
                pairs = zip(call.tensors, slots[places].tolist(), strict=True)
                kernel(*(_array_at(address, x) for x, address in pairs))
            except BaseException as error:
                errors.append(error)
                flag[0] = 1

        self.callbacks.append(entry := ENTRY(task))
        return entry_address(entry)

    def _stages(
        self, items: list[Kernel | Region], after: Mapping[Kernel, Phase] = {}
    ) -> list[Phase]:
        stages: list[Phase] = []
        for item in items:
            if isinstance(item, Region):
                stages.append(TaskLoop(item.count, self._stages(item.items, after)))
            else:
                stages += [self.tasks[item], after.get(item, [])]
        return stages

    def _bind_state(self) -> None:
        """Point the kernels at the arena and the shared values. None may overlap one that is updated."""
        state = self.graph.state
        borrowed = [source for source in state.values() if source.borrowed]
        updated = [state[x] for x in self.graph.updates if state[x].borrowed]
        for target, other in itertools.product(updated, borrowed):
            if target is not other and np.may_share_memory(target.on_host(), other.on_host()):
                target.move(aligned_copy(target.on_host()))
        places = [source.on_host().ctypes.data for source in state.values()]
        places += [self.arena.memory.ctypes.data + offset for offset in self.offsets]
        self.slots[len(self.graph.arguments) + len(self.graph.outputs) :][: len(places)] = places
        self.exposed = [target.on_host() for target in updated]
        self.moves = SharedVariable.moves

    def run(self, arguments: list[Array]) -> list[Array]:
        if self.moves != SharedVariable.moves:
            self._bind_state()
        for buffer in self.exposed:
            arguments = [a.copy() if np.may_share_memory(a, buffer) else a for a in arguments]
        outputs = [np.empty(shape, dtype) for shape, dtype in self.output_types]
        slots = self.slots.data
        for i, array in enumerate(arguments + outputs):
            slots[i] = address_of(array)
        self.zeroed[:] = self.zeros
        self.job.run()
        if self.flag[0]:
            for error in self.errors[:1]:
                self.errors.clear()
                raise error
            raise GuardFailed(self.graph.guards[self.flag[0] - 1])
        return outputs

    def timed(self, arguments: list[Array]) -> list[float]:
        """A call in which a task after each kernel reads the clock."""
        times, numbers, ordinary = list[float](), list[int](), self.job

        def stamp(number: int, *_: int) -> None:
            times.append(time.perf_counter())
            numbers.append(number)

        clock = ENTRY(stamp)
        address = entry_address(clock)
        stamps = {kernel: [PoolTask(address, n, 0, 0)] for n, kernel in enumerate(self.tasks)}
        first: list[Phase] = [[PoolTask(address, 0, 0, 0)]] * 2
        stages = first + self._stages(self.schedule.region.items, stamps)
        self.job = Job(stages, self.slots, self.workspace, ordinary.threads)
        try:
            with contextlib.suppress(GuardFailed):
                self.run(arguments)
        finally:
            self.job = ordinary
        return np.bincount(numbers[2:], np.diff(times[1:]), len(self.tasks)).tolist()

    def listing(self) -> list[tuple[list[Kernel], str]]:
        pairs = zip(self.schedule.kernels, self.routines, strict=True)
        return [([kernel], r.comment + r.define("kernel", "start, stop")) for kernel, r in pairs]

    def source(self) -> str:
        names: dict[str, str] = {}
        parts = [HEADER]
        for routine in self.routines:
            new = f"kernel{len(names)}"
            name = names.setdefault(routine.define("kernel", "start, stop"), new)
            code = routine.define(name, "start, stop") if name == new else f"# {name} again\n"
            parts.append(routine.comment + code)
        return "\n\n".join(parts)
