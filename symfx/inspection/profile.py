"""Where a call's time goes, beside what the machine could do."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from symfx import codegen, ops
from symfx.formats import Fixed, float_format
from symfx.graph import Variable
from symfx.graph.rewrite import Graph
from symfx.graph.shared import SharedVariable, restoring, shared
from symfx.passes.options import Options
from symfx.runtime.plan import CompiledPlan
from symfx.runtime.program import Program
from symfx.util.dtypes import Array

SECONDS = 0.3
"""For about how long a function is called, to take the median of each kernel's time."""

NARROW_OPERANDS = {"codes": Fixed(10, 0), "int8": Fixed(8, 0), "bfloat16": float_format("bfloat16")}
"""A format whose products are of each narrow kind."""


class KernelProfile(NamedTuple):
    """The time and the work of one kernel, or of the kernels that share a launch."""

    label: str
    shape: str
    seconds: float

    bytes: int
    """The size of the buffers that it touches."""

    operations: int
    """The multiply-adds of a product, and otherwise the scalar operations."""

    least_seconds: float
    """The time that the tighter of the machine's ceilings would allow."""


@dataclass(frozen=True)
class Profile:
    """The kernels of a call, and the machine's `ceilings`.

    Those are rates per second: of "bytes", and of a large product's multiply-adds, by its operands.
    """

    kernels: list[KernelProfile]
    ceilings: dict[str, float]

    host_seconds: float = 0.0
    """The further time of users' ops, and of driving loops that have `until`."""

    @property
    def seconds(self) -> float:
        """The time of all the kernels."""
        return sum(kernel.seconds for kernel in self.kernels)

    def __repr__(self) -> str:
        """A table, in which the kernels that take under 1% of the time share a row."""
        numbered = [x._replace(label=f"{n}: {x.label}") for n, x in enumerate(self.kernels)]
        small = [kernel for kernel in numbered if kernel.seconds < self.seconds / 100]
        rows = [kernel for kernel in numbered if kernel.seconds >= self.seconds / 100]
        host = (
            [KernelProfile("on the host", "", self.host_seconds, 0, 0, 0)]
            if self.host_seconds
            else []
        )
        if small:
            rows.append(_total(f"{len(small)} smaller kernels", small))
        if self.kernels or host:
            rows += [*host, _total("all", [*self.kernels, *host])]
        lines = [f"{'us':>10} {'MB':>8} {'M ops':>9} {'ceiling':>7}  {'shape':20} kernel"]
        for row in rows:
            figures = (
                f"{row.seconds * 1e6:10.1f} {row.bytes / 1e6:8.2f} {row.operations / 1e6:9.2f}"
            )
            share = row.least_seconds / max(row.seconds, 1e-12)
            lines.append(f"{figures} {share:7.0%}  {row.shape:20} {row.label[:70]}")
        rates = ", ".join(f"{name} {rate / 1e9:.3g}" for name, rate in self.ceilings.items())
        return "\n".join([*lines, f"Ceilings, in billions a second: {rates}"])


def _total(label: str, kernels: Sequence[KernelProfile]) -> KernelProfile:
    return KernelProfile(
        label,
        shape="",
        seconds=sum(kernel.seconds for kernel in kernels),
        bytes=sum(kernel.bytes for kernel in kernels),
        operations=sum(kernel.operations for kernel in kernels),
        least_seconds=sum(kernel.least_seconds for kernel in kernels),
    )


class TimedLaunch(NamedTuple):
    """The kernels that run together, their source, and the median of their time."""

    kernels: list[codegen.Kernel]
    source: str
    seconds: float

    runs: int = 1
    """How often the host launches them in a call. `seconds` is for all those times."""

    is_in_host_loop: bool = False
    """Whether they lie in the body of a loop that the host steps through."""

    @property
    def works(self) -> list[codegen.Work]:
        """How much each of the kernels does."""
        return [codegen.work_of(kernel) for kernel in self.kernels]


def launches(
    program: Program, arguments: Sequence[Array], seconds: float = SECONDS
) -> list[TimedLaunch]:
    """Time each launch of a program, over calls for about so long. The state is then put back."""
    results = []
    with restoring(program.graph.updates):
        program(arguments)
        known = program.prepare(arguments)
        for number, plan in enumerate(program.latest):
            if isinstance(plan, CompiledPlan):
                results += _timed(plan.variant.executable, plan.arguments_from(known), seconds)
            for loop, body in program.loops_after(number):
                steps = loop.steps
                each = launches(body, loop.arguments, seconds)
                results += [
                    x._replace(seconds=x.seconds * steps, runs=x.runs * steps, is_in_host_loop=True)
                    for x in each
                ]
    return results


def time_on_host(program: Program, timed: Sequence[TimedLaunch]) -> float:
    """The seconds of the nodes that the host ran for `launches`, less their loops' kernels."""
    in_loops = sum(launch.seconds for launch in timed if launch.is_in_host_loop)
    return max(0.0, sum(program.host_seconds.values()) - in_loops)


def _timed(
    executable: codegen.Executable, arguments: list[Array], seconds: float
) -> list[TimedLaunch]:
    runs: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(runs) < 3 or (time.perf_counter() < end and len(runs) < 200):
        runs.append(executable.timed(arguments))
    medians = [statistics.median(times) for times in zip(*runs, strict=True)]
    pairs = zip(executable.listing(), medians, strict=True)
    return [TimedLaunch(kernels, source, median) for (kernels, source), median in pairs]


def profile(program: Program, arguments: Sequence[Array], device: str) -> Profile:
    """Time a program's kernels, and measure the ceilings that they are set against."""
    timed = launches(program, arguments)
    works = [work for launch in timed for work in launch.works]
    largest = max([1 << 20, *(work.bytes for work in works)])
    ceilings = {"bytes": _bandwidth(device, 1 << min(28, math.ceil(math.log2(largest))))}
    for kind in sorted({work.kind or "float32" for work in works}):
        ceilings[kind] = product_rate(device, kind)
    return Profile(
        [_against(ceilings, launch) for launch in timed], ceilings, time_on_host(program, timed)
    )


def _against(ceilings: dict[str, float], launch: TimedLaunch) -> KernelProfile:
    works = launch.works
    moved = launch.runs * sum(work.bytes for work in works)
    operations = launch.runs * sum(work.operations for work in works)
    computing = launch.runs * sum(
        work.operations / ceilings[work.kind or "float32"] for work in works
    )
    largest = max(works, key=lambda work: work.operations)
    label = largest.label if len(works) == 1 else f"{largest.label} (and {len(works) - 1} more)"
    if launch.runs > 1:
        label = f"{launch.runs} times {label}"
    least = max(computing, moved / ceilings["bytes"])
    return KernelProfile(label, largest.shape, launch.seconds, moved, operations, least)


def _time_update(device: str, target: SharedVariable, value: Variable) -> list[TimedLaunch]:
    program = Program(Graph([], [], {target: value}), Options(device))
    return launches(program, [], SECONDS / 6)


@functools.cache
def _bandwidth(device: str, size: int) -> float:
    """The bytes per second of an update in place. Its `size` decides which cache it fits in."""
    x = shared(np.zeros(size // 4, "float32"))
    seconds = sum(launch.seconds for launch in _time_update(device, x, x + 1))
    return 2 * size / max(1e-9, seconds)


@functools.cache
def product_rate(device: str, kind: str) -> float:
    """The most multiply-adds per second, of square products that grow until one takes a while."""
    format = NARROW_OPERANDS.get(kind)
    dtype = "float32" if format else kind
    best = 0.0
    for n in (192, 768, 3072):
        x = shared(np.ones((n, n), dtype))
        result = shared(np.ones((n, n), dtype))
        operand = ops.quantize(x, format) if format else x
        timed = _time_update(device, result, ops.dot(operand, operand))
        products = [launch for launch in timed if any(work.kind == kind for work in launch.works)]
        seconds = sum(launch.seconds for launch in products)
        best = max(best, n**3 / max(seconds, 1e-9))
        if seconds > 1e-3:
            break
    return best
