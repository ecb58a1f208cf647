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
from symfx.formats import Fixed
from symfx.graph import Variable
from symfx.graph.rewrite import Graph
from symfx.graph.shared import SharedVariable, restoring, shared
from symfx.passes.options import Options
from symfx.runtime.plan import CompiledPlan
from symfx.runtime.program import Program
from symfx.util.dtypes import Array

SECONDS = 0.3  # of calls to take medians over


class KernelProfile(NamedTuple):
    """`operations` are multiply-adds for a product, and otherwise scalar operations. `bytes` are
    those of the buffers touched. `least_seconds` is what the tighter ceiling would allow."""

    label: str
    shape: str
    seconds: float
    bytes: int
    operations: int
    least_seconds: float


@dataclass(frozen=True)
class Profile:
    """`ceilings` are per second: "bytes", and the multiply-adds of large products by their operands."""

    kernels: list[KernelProfile]
    ceilings: dict[str, float]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def __repr__(self) -> str:
        """A table, in which the kernels that take under 1% of the time share a row."""
        small = [k for k in self.kernels if k.seconds < self.seconds / 100]
        rows = [k for k in self.kernels if k.seconds >= self.seconds / 100]
        for label, kernels in ((f"{len(small)} smaller kernels", small), ("all", self.kernels)):
            if kernels:
                rows.append(
                    KernelProfile(label, "", *map(sum, list(zip(*kernels, strict=True))[2:]))
                )
        lines = [f"{'us':>10} {'MB':>8} {'M ops':>9} {'ceiling':>7}  {'shape':20} kernel"]
        for k in rows:
            figures = f"{k.seconds * 1e6:10.1f} {k.bytes / 1e6:8.2f} {k.operations / 1e6:9.2f}"
            share = k.least_seconds / max(k.seconds, 1e-12)
            lines.append(f"{figures} {share:7.0%}  {k.shape:20} {k.label[:70]}")
        rates = ", ".join(f"{name} {rate / 1e9:.3g}" for name, rate in self.ceilings.items())
        return "\n".join([*lines, f"Ceilings, in billions a second: {rates}"])


class TimedLaunch(NamedTuple):
    kernels: list[codegen.Kernel]
    source: str
    seconds: float  # the median


def launches(
    program: Program, arguments: Sequence[Array], seconds: float = SECONDS
) -> list[TimedLaunch]:
    """From calls for about so long, after which the state is put back."""
    results = []
    with restoring(program.graph.updates):
        program(arguments)
        known = program.prepare(arguments)
        for plan in (plan for plan in program.latest if isinstance(plan, CompiledPlan)):
            own = plan.arguments_from(known)
            executable, runs = plan.variant.executable, list[list[float]]()
            end = time.perf_counter() + seconds
            while len(runs) < 3 or (time.perf_counter() < end and len(runs) < 200):
                runs.append(executable.timed(own))
            times = map(statistics.median, zip(*runs, strict=True))
            results += [
                TimedLaunch(*x, t) for x, t in zip(executable.listing(), times, strict=True)
            ]
    return results


def _works(timed: list[TimedLaunch]) -> list[tuple[list[codegen.Work], float]]:
    return [(list(map(codegen.work_of, launch.kernels)), launch.seconds) for launch in timed]


def _launches(
    device: str, target: SharedVariable, value: Variable
) -> list[tuple[list[codegen.Work], float]]:
    program = Program(Graph([], [], {target: value}), Options(device))
    return _works(launches(program, [], SECONDS / 6))


@functools.cache
def _bandwidth(device: str, size: int) -> float:
    """Of an update in place, on `size` bytes, which decides the cache that they fit in."""
    x = shared(np.zeros(size // 4, "float32"))
    return 2 * size / max(1e-9, sum(seconds for _, seconds in _launches(device, x, x + 1)))


@functools.cache
def _product_rate(device: str, kind: str) -> float:
    """The best of square products that grow until one takes some milliseconds."""
    best = 0.0
    for n in (192, 768, 3072):
        x, y = (shared(np.ones((n, n), kind.replace("codes", "float32"))) for _ in range(2))
        operand = ops.quantize(x, Fixed(8, 0)) if kind == "codes" else x
        timed = _launches(device, y, ops.dot(operand, operand))
        seconds = sum(t for works, t in timed if any(work.kind == kind for work in works))
        best = max(best, n**3 / max(seconds, 1e-9))
        if seconds > 1e-3:
            break
    return best


def profile(program: Program, arguments: Sequence[Array], device: str) -> Profile:
    timed = _works(launches(program, arguments))
    works = [work for own, _ in timed for work in own]
    largest = max([1 << 20, *(work.bytes for work in works)])
    ceilings = {"bytes": _bandwidth(device, 1 << min(28, math.ceil(math.log2(largest))))}
    kinds = sorted({work.kind or "float32" for work in works})
    ceilings |= {kind: _product_rate(device, kind) for kind in kinds}
    kernels = []
    for own, seconds in timed:
        moved, operations = sum(w.bytes for w in own), sum(w.operations for w in own)
        computing = sum(w.operations / ceilings[w.kind or "float32"] for w in own)
        first = max(own, key=lambda work: work.operations)
        label = first.label + f" (and {len(own) - 1} more)" * (len(own) > 1)
        least = max(computing, moved / ceilings["bytes"])
        kernels.append(KernelProfile(label, first.shape, seconds, moved, operations, least))
    return Profile(kernels, ceilings)
