"""Running a call's tasks on a pool of threads, in compiled code and without locks.

A call is a sequence of *phases*, one for each kernel that it runs. The tasks of a phase are
independent, and may start once all earlier phases are done. Tasks are numbered in that order. Every
thread runs the same small driver, and the thread that starts the call *leads* it.

**Two counters.** A thread claims a task by adding one to `next`, and adds one to `done` when it has
run it. A task's *rank* is its place within its phase, so `number - rank` tasks lie in earlier
phases, and the thread waits for `done` to reach that. No later task can finish before then, so at
that point exactly the earlier ones are done.

**Only tasks are waited for, never threads.** There is no barrier that every thread must reach.
Numbers are claimed in order, so the earliest unfinished task can always run, and the leader does
everything itself if nobody comes. A slow wake-up, or a fork that loses the workers, costs only
parallelism.

**A late worker is harmless.** The leader returns once all tasks are done, while a worker may not
even have woken. `next` then stays at or above the number of tasks, so such a worker claims a number
that does not exist, and leaves. If the job's next call has begun, it claims a real task of that
call, and helps. Each job has counters of its own, and a worker keeps the job alive.

**Loops.** The list of tasks holds a loop's body once, between two *markers*, whereas the numbers
run on through every step. Each thread turns a number into a row with a *cursor* of its own, which
it moves forward through the list, counting down each loop's steps on its stack. A number that lies
behind the cursor belongs to a new call, so the cursor then starts again.

**Memory ordering.** A thread adds to `done` after its kernel's stores, with release semantics, and
a waiting thread reads `done` with acquire semantics. So a task sees all that earlier phases wrote,
and the leader sees the results. The slots are written before the leader resets `next`, and every
claim acquires from that reset, so each task sees this call's addresses.

**Ctrl-C.** Python cannot interrupt compiled code, so a short call just ends first. For a long one,
see `LongJob`: it raises a third word, `stopped`, after which tasks are counted but not run.
"""

from __future__ import annotations

import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from symfx.util.dtypes import Array
from symfx.util.locking import uninterrupted
from symfx.util.memory import address_of, aligned_empty

from .arena import workspace_of
from .host import target_machine
from .loader import load


class PoolTask(NamedTuple):
    """The units `range(start, stop)` of one kernel."""

    entry: int
    """The address of the kernel's entry point."""
    start: int
    stop: int
    indices: int
    """The address of the list of its parameters' slots."""


class TaskLoop(NamedTuple):
    """Phases that run `times` times in a row, which is at least once."""

    times: int
    phases: list[Phase]


Phase = list[PoolTask] | TaskLoop

ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
"""The type of an entry point, which takes (start, stop, workspace, slots, indices)."""

DEEPEST = 64
"""How deeply loops may be nested."""


class _Row(NamedTuple):
    """A row of the driver's list: a task and its rank, or else a marker, whose entry is 0."""

    entry: int
    start: int
    stop: int
    indices: int
    rank: int

    @staticmethod
    def marker(depth: int, times: int, body: int) -> _Row:
        """Mark the start of a loop; or with `times` 0, its end. `body` is the body's first row."""
        return _Row(entry=0, start=depth, stop=times, indices=0, rank=body)


class _Orders(NamedTuple):
    """What one thread's driver needs, in one record since ctypes is slow to pass arguments apart."""

    counters: int
    rows: int
    task_count: int
    slots: int
    workspace: int
    leads: bool


# The counters are int64 words, 128 bytes apart so that no two share a cache line.
_NEXT, _DONE, _STOPPED = 0, 16, 32
_COUNTER_WORDS = 48

_SPINS = 4000  # How often a thread polls before it offers its core to another.
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_ROW = "{ptr, i64, i64, ptr, i64}"
_ORDERS = "{ptr, ptr, i64, ptr, i64, i64}"
_DRIVER = f"""
declare i32 @{_YIELD}()

; Wait until at least %wanted tasks are done. It spins, and never sleeps.
define internal void @await(ptr %done, i64 %wanted) {{
entry:
  br label %poll
poll:
  %spins = phi i64 [0, %entry], [%more, %busy], [0, %rest]
  %seen = load atomic i64, ptr %done acquire, align 8
  %ready = icmp sge i64 %seen, %wanted
  br i1 %ready, label %exit, label %busy
busy:
  %more = add i64 %spins, 1
  %tired = icmp ugt i64 %more, {_SPINS}
  br i1 %tired, label %rest, label %poll
rest:
  ; The thread that holds the awaited task may need this core.
  call i32 @{_YIELD}()
  br label %poll
exit:
  ret void
}}

; Claim and run tasks until none is left.
define void @symfx_drive(ptr %orders) {{
entry:
  ; For each depth of loop, this holds the steps that are left at the cursor.
  %steps = alloca i64, i64 {DEEPEST}
  %all = load {_ORDERS}, ptr %orders
  %counters = extractvalue {_ORDERS} %all, 0
  %rows = extractvalue {_ORDERS} %all, 1
  %count = extractvalue {_ORDERS} %all, 2
  %slots = extractvalue {_ORDERS} %all, 3
  %workspace = extractvalue {_ORDERS} %all, 4
  %leads = extractvalue {_ORDERS} %all, 5
  %next = getelementptr i64, ptr %counters, i64 {_NEXT}
  %done = getelementptr i64, ptr %counters, i64 {_DONE}
  %stopped = getelementptr i64, ptr %counters, i64 {_STOPPED}
  %leader = icmp ne i64 %leads, 0
  br i1 %leader, label %reset, label %claim

reset:
  ; The leader opens the call. It clears `done` first, since tasks can start once `next` is 0.
  store atomic i64 0, ptr %done seq_cst, align 8
  store atomic i64 0, ptr %next seq_cst, align 8
  br label %claim

claim:
  ; Take the next number. The cursor is a row, and the number that the task there has now.
  %last.row = phi i64 [0, %entry], [0, %reset], [%row, %count.it]
  %last.at = phi i64 [0, %entry], [0, %reset], [%at, %count.it]
  %number = atomicrmw add ptr %next, i64 1 seq_cst
  %valid = icmp slt i64 %number, %count
  %new.call = icmp slt i64 %number, %last.at
  %first.row = select i1 %new.call, i64 0, i64 %last.row
  %first.at = select i1 %new.call, i64 0, i64 %last.at
  br i1 %valid, label %seek, label %finish

seek:
  ; Read the row at the cursor.
  %row = phi i64 [%first.row, %claim], [%below, %compare], [%onward, %marker]
  %at = phi i64 [%first.at, %claim], [%later, %compare], [%at, %marker]
  %place = getelementptr {_ROW}, ptr %rows, i64 %row
  %task = load {_ROW}, ptr %place
  %kernel = extractvalue {_ROW} %task, 0
  %start = extractvalue {_ROW} %task, 1
  %stop = extractvalue {_ROW} %task, 2
  %indices = extractvalue {_ROW} %task, 3
  %rank = extractvalue {_ROW} %task, 4
  %below = add i64 %row, 1
  %is.marker = icmp eq ptr %kernel, null
  br i1 %is.marker, label %marker, label %compare

marker:
  ; Here %start is the loop's depth, %stop its steps or 0 at its end, and %rank its body's first row.
  ; Its start sets the steps that are left, and its end takes one off. While any is, enter the body.
  %counter = getelementptr i64, ptr %steps, i64 %start
  %old = load i64, ptr %counter
  %fewer = sub i64 %old, 1
  %enters = icmp ne i64 %stop, 0
  %left = select i1 %enters, i64 %stop, i64 %fewer
  store i64 %left, ptr %counter
  %again = icmp sgt i64 %left, 0
  %onward = select i1 %again, i64 %rank, i64 %below
  br label %seek

compare:
  ; Pass over a task that has another number.
  %later = add i64 %at, 1
  %found = icmp eq i64 %at, %number
  br i1 %found, label %wait, label %seek

wait:
  ; Wait for the earlier phases. Only then is `stopped` read, since one of them may have set it.
  %earlier = sub i64 %number, %rank
  call void @await(ptr %done, i64 %earlier)
  %word = load atomic i64, ptr %stopped monotonic, align 8
  %skips = icmp ne i64 %word, 0
  br i1 %skips, label %count.it, label %call

call:
  call void %kernel(i64 %start, i64 %stop, i64 %workspace, ptr %slots, ptr %indices)
  br label %count.it

count.it:
  ; A skipped task counts too, so that nobody waits for it.
  atomicrmw add ptr %done, i64 1 seq_cst
  br label %claim

finish:
  ; Every task is claimed. A worker leaves at once, and the leader when all of them are done.
  %wanted = select i1 %leader, i64 %count, i64 0
  call void @await(ptr %done, i64 %wanted)
  ret void
}}
"""


@functools.cache
def _driver() -> Callable[[ctypes.c_void_p], None]:
    """Compile the driver. ctypes releases the GIL while it runs."""
    machine = target_machine()
    module = llvm.parse_assembly(_DRIVER)
    module.triple = machine.triple
    address = load("symfx_drive", bytes(machine.emit_object(module)))
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def entry_address(entry: Any) -> int:
    """The address of a Python function that `ENTRY` has wrapped, and that the caller keeps alive."""
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


def _list_rows(phases: list[Phase], rows: list[_Row], depth: int = 0) -> int:
    """Append the driver's rows, and return how many tasks a run through them takes."""
    if depth > DEEPEST:
        raise ValueError(f"loops may be nested {DEEPEST} deep at most")
    count = 0
    for phase in phases:
        if isinstance(phase, TaskLoop):
            body = len(rows) + 1
            rows.append(_Row.marker(depth, phase.times, body))
            count += phase.times * _list_rows(phase.phases, rows, depth + 1)
            rows.append(_Row.marker(depth, 0, body))
        else:
            rows += [_Row(*task, rank) for rank, task in enumerate(phase)]
            count += len(phase)
    return count


class Job:
    """The phases of a call, which `run()` goes through once on up to `threads` threads.

    `slots` has the addresses and integers that the tasks take. Each thread gets `workspace` bytes.
    """

    def __init__(self, phases: list[Phase], slots: Array, workspace: int, threads: int) -> None:
        self.threads = threads
        rows: list[_Row] = []
        count = _list_rows(phases, rows)

        # The driver has only the addresses of these arrays, so the job keeps them alive.
        self._rows = np.array(rows, "int64")
        self._slots = slots
        self._workspaces = [workspace_of(thread, workspace) for thread in range(threads)]
        self._counters = aligned_empty([_COUNTER_WORDS], "int64")
        self._counters[:] = 0
        self._counters[[_NEXT, _DONE]] = count  # As after a call, an early worker finds nothing.
        orders = [
            _Orders(
                counters=address_of(self._counters),
                rows=address_of(self._rows),
                task_count=count,
                slots=address_of(slots),
                workspace=address_of(self._workspaces[thread]),
                leads=thread == 0,
            )
            for thread in range(threads)
        ]
        self._orders = np.array(orders, "int64")
        self._pointers = [ctypes.c_void_p(address_of(own)) for own in self._orders]

        self._drive = _driver()
        self.run: Callable[[], None]
        if threads > 1:
            self.run = self._run_with_workers
        else:  # A small call then passes through no Python frame here.
            self.run = functools.partial(self._drive, self._pointers[0])

    def work(self, thread: int) -> None:
        """Run the driver as one of the job's threads. Thread 0 leads."""
        self._drive(self._pointers[thread])

    def _run_with_workers(self) -> None:
        _start_workers(self.threads - 1)
        self._wake_and_lead()

    def _wake_and_lead(self) -> None:
        for inbox in _inboxes[: self.threads - 1]:
            inbox.put(self)
        self.work(0)


class LongJob(Job):
    """A job that Ctrl-C ends early, unless it has come to `final`, the phases that change state.

    Python handles signals only in its main thread, so that one waits while another leads. A task
    between `first` and `final` is the point of no return. Either it comes first and all updates are
    made, or the interrupt comes first and none is.
    """

    def __init__(
        self, first: list[Phase], final: list[Phase], slots: Array, workspace: int, threads: int
    ) -> None:
        self._decision: dict[str, bool] = {}
        self._commit = ENTRY(lambda *_: self._decide(stop=False))
        commit = PoolTask(entry_address(self._commit), start=0, stop=0, indices=0)
        super().__init__([*first, [commit], *final], slots, workspace, threads)
        self.run = self._run_and_watch

    def _decide(self, stop: bool) -> None:
        """Decide whether the call stops. `setdefault` is atomic, so the first thread has its way."""
        self._counters[_STOPPED] = self._decision.setdefault("stop", stop)

    def _run_and_watch(self) -> None:
        self._decision.clear()
        self._counters[_STOPPED] = 0
        finished = threading.Event()

        def lead() -> None:
            # A worker that the main thread woke could end up on the core that this one gets.
            self._wake_and_lead()
            finished.set()

        leader = threading.Thread(target=lead, name="symfx-0", daemon=True)
        try:
            with uninterrupted():
                _start_workers(self.threads - 1)
                leader.start()
            finished.wait()
        except BaseException:
            # The tasks that are running still use the call's memory, so they must end first.
            with uninterrupted():
                self._decide(stop=True)
                if leader.ident is not None:
                    finished.wait()
            raise


_inboxes: list[queue.SimpleQueue[Job]] = []
"""The queue on which each worker sleeps between jobs. A forked child has no workers."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_inboxes.clear)


def _start_workers(count: int) -> None:
    while len(_inboxes) < count:
        _start_worker()


def _start_worker() -> None:
    inbox: queue.SimpleQueue[Job] = queue.SimpleQueue()
    thread = len(_inboxes) + 1

    def serve() -> None:
        while True:
            inbox.get().work(thread)

    threading.Thread(target=serve, name=f"symfx-{thread}", daemon=True).start()
    _inboxes.append(inbox)
