"""Running a call's tasks on a pool of threads, in compiled code.

Threads take the next task from one counter, and wait until everything before its kernel is done.
No thread is ever waited for unless it holds a task, so a busy machine, a slow wake-up or a fork
costs only parallelism. The counter runs on through loops, and each thread follows it through the
list with a cursor of its own.
"""

from __future__ import annotations

import ctypes
import functools
import os
import queue
import sys
import threading
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from symfx.util.dtypes import Array
from symfx.util.locking import uninterrupted
from symfx.util.memory import aligned_empty

from .host import target_machine
from .loader import load


class PoolTask(NamedTuple):
    entry: int  # the kernel's address
    start: int
    stop: int
    indices: int  # the address of the list of its parameters' slots


class TaskLoop(NamedTuple):
    times: int
    stages: list[Phase]


Phase = list[PoolTask] | TaskLoop
DEEPEST = 64  # loops within loops
ENTRY = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)


_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
_STOPPED = 32  # which of the counters makes the driver skip its tasks
_ORDERS = "{ptr, ptr, i64, ptr, i64, i64}"  # one thread's; ctypes is slow to pass them apart
_TASK = "{ptr, i64, i64, ptr, i64}"  # a row of `_list_rows`
_DRIVER = f"""
declare i32 @{_YIELD}()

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
  %tired = icmp ugt i64 %more, 4000
  br i1 %tired, label %rest, label %poll
rest:
  call i32 @{_YIELD}()
  br label %poll
exit:
  ret void
}}

define void @symfx_drive(ptr %orders) {{
entry:
  %turns = alloca i64, i64 {DEEPEST}
  %all = load {_ORDERS}, ptr %orders
  %next = extractvalue {_ORDERS} %all, 0
  %tasks = extractvalue {_ORDERS} %all, 1
  %count = extractvalue {_ORDERS} %all, 2
  %slots = extractvalue {_ORDERS} %all, 3
  %workspace = extractvalue {_ORDERS} %all, 4
  %leads = extractvalue {_ORDERS} %all, 5
  %done = getelementptr i64, ptr %next, i64 16
  %stopped = getelementptr i64, ptr %next, i64 {_STOPPED}
  %leader = icmp ne i64 %leads, 0
  br i1 %leader, label %reset, label %claim
reset:
  store atomic i64 0, ptr %done seq_cst, align 8
  store atomic i64 0, ptr %next seq_cst, align 8
  br label %claim
claim:
  %last.row = phi i64 [0, %entry], [0, %reset], [%row, %count.it]
  %last.at = phi i64 [0, %entry], [0, %reset], [%at, %count.it]
  %number = atomicrmw add ptr %next, i64 1 seq_cst
  %valid = icmp slt i64 %number, %count
  %anew = icmp slt i64 %number, %last.at
  %first.row = select i1 %anew, i64 0, i64 %last.row
  %first.at = select i1 %anew, i64 0, i64 %last.at
  br i1 %valid, label %seek, label %finish
seek:
  %row = phi i64 [%first.row, %claim], [%below, %compare], [%onward, %jump]
  %at = phi i64 [%first.at, %claim], [%later, %compare], [%at, %jump]
  %place = getelementptr {_TASK}, ptr %tasks, i64 %row
  %task = load {_TASK}, ptr %place
  %kernel = extractvalue {_TASK} %task, 0
  %start = extractvalue {_TASK} %task, 1
  %stop = extractvalue {_TASK} %task, 2
  %indices = extractvalue {_TASK} %task, 3
  %rank = extractvalue {_TASK} %task, 4
  %below = add i64 %row, 1
  %marker = icmp eq ptr %kernel, null
  br i1 %marker, label %jump, label %compare
jump:
  %counter = getelementptr i64, ptr %turns, i64 %start
  %old = load i64, ptr %counter
  %fewer = sub i64 %old, 1
  %enters = icmp ne i64 %stop, 0
  %left = select i1 %enters, i64 %stop, i64 %fewer
  store i64 %left, ptr %counter
  %again = icmp sgt i64 %left, 0
  %onward = select i1 %again, i64 %rank, i64 %below
  br label %seek
compare:
  %later = add i64 %at, 1
  %found = icmp eq i64 %at, %number
  br i1 %found, label %work, label %seek
work:
  %after = sub i64 %number, %rank
  call void @await(ptr %done, i64 %after)
  %word = load atomic i64, ptr %stopped monotonic, align 8
  %skips = icmp ne i64 %word, 0
  br i1 %skips, label %count.it, label %call
call:
  call void %kernel(i64 %start, i64 %stop, i64 %workspace, ptr %slots, ptr %indices)
  br label %count.it
count.it:
  atomicrmw add ptr %done, i64 1 seq_cst
  br label %claim
finish:
  %wanted = select i1 %leader, i64 %count, i64 0
  call void @await(ptr %done, i64 %wanted)
  ret void
}}
"""


@functools.cache
def _driver() -> Any:
    machine, module = target_machine(), llvm.parse_assembly(_DRIVER)
    module.triple = machine.triple
    address = load("symfx_drive", bytes(machine.emit_object(module)))
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


def entry_address(entry: Any) -> int:
    """Of a Python function that `ENTRY` has wrapped, and that the caller keeps alive."""
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


def _list_rows(stages: list[Phase], rows: list[tuple[int, ...]], depth: int = 0) -> int:
    """Append the driver's rows, and return how many tasks a run through them takes.

    A task ends in its rank within its stage. A loop lies between two markers, which are
    (0, its depth, its count or at the end 0, 0, the row of its first task).
    """
    if depth > DEEPEST:
        raise ValueError(f"loops may be nested {DEEPEST} deep at most")
    count = 0
    for stage in stages:
        if isinstance(stage, TaskLoop):
            rows.append((0, depth, stage.times, 0, top := len(rows) + 1))
            count += stage.times * _list_rows(stage.stages, rows, depth + 1)
            rows.append((0, depth, 0, 0, top))
        else:
            rows += [(*task, rank) for rank, task in enumerate(stage)]
            count += len(stage)
    return count


class Job:
    """Stages of tasks, each after the last. `slots` has the addresses and integers that they take."""

    def __init__(self, stages: list[Phase], slots: Array, workspace: int, threads: int) -> None:
        rows: list[tuple[int, ...]] = []
        count, self.threads = _list_rows(stages, rows), threads
        self._counters = aligned_empty([48], "int64")  # the next task, and the tasks done
        self._counters[:_STOPPED], self._counters[_STOPPED] = count, 0
        self._tasks, self._slots = np.array(rows, "int64"), slots
        self._workspace = aligned_empty([threads, workspace], "uint8")
        self._workspace[:] = 0  # the spare lanes of a tile must not meet slow subnormals
        shared = self._counters.ctypes.data, self._tasks.ctypes.data, count, slots.ctypes.data
        base = self._workspace.ctypes.data
        self._orders = np.array([(*shared, base + i * workspace, i == 0) for i in range(threads)])
        self._calls = [ctypes.c_void_p(row.ctypes.data) for row in self._orders]
        self._drive = _driver()
        self.run = self._share if threads > 1 else functools.partial(self._drive, self._calls[0])

    def _share(self) -> None:
        self._wake_workers()
        self.work(0)

    def _wake_workers(self) -> None:
        while len(_inboxes) < self.threads - 1:
            _start_worker()
        for inbox in _inboxes[: self.threads - 1]:
            inbox.put(self)

    def work(self, thread: int) -> None:
        self._drive(self._calls[thread])


class LongJob(Job):
    """A job that Ctrl-C ends early, unless it has come to `final`, the stages that change state.

    Python handles signals only in its main thread, so that one waits while another leads.
    """

    def __init__(self, first: list[Phase], final: list[Phase], *others: Any) -> None:
        self._fate: dict[str, bool] = {}
        self._gate = ENTRY(lambda *_: self._decide(stop=False))
        super().__init__([*first, [PoolTask(entry_address(self._gate), 0, 0, 0)], *final], *others)
        self.run = self._watch

    def _decide(self, stop: bool) -> None:
        """Whichever thread comes first has its way."""
        self._counters[_STOPPED] = self._fate.setdefault("stop", stop)

    def _watch(self) -> None:
        self._fate.clear()
        self._counters[_STOPPED], finished = 0, threading.Event()

        def lead() -> None:
            self.work(0)
            finished.set()

        leader = threading.Thread(target=lead, name="symfx-0", daemon=True)
        try:
            with uninterrupted():
                self._wake_workers()
                leader.start()
            finished.wait()
        except BaseException:
            with uninterrupted():
                self._decide(stop=True)
                if leader.ident is not None:
                    finished.wait()
            raise


_inboxes: list[queue.SimpleQueue[Job]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_inboxes.clear)


def _start_worker() -> None:
    inbox: queue.SimpleQueue[Job] = queue.SimpleQueue()
    thread = len(_inboxes) + 1

    def serve() -> None:
        while True:
            inbox.get().work(thread)

    threading.Thread(target=serve, name=f"symfx-{thread}", daemon=True).start()
    _inboxes.append(inbox)
