"""Independent tasks as one kernel, in which each has its own range of blocks."""

from __future__ import annotations

from collections.abc import Sequence

from symfx.graph import Variable

from ..emitter import KernelSource

HEADER = "from symfx.codegen.cuda.intrinsics import *\n"

ChainSource = Sequence[KernelSource]
"""Routines that a block runs one after the other."""


class FusedLaunch:
    """The kernel's one argument points to `table`: the addresses and integers of its routines.

    So a buffer can move without the CUDA graph changing, and tasks with equal code, such as each
    site's range rule, are compiled once and differ only in their rows of the table. With
    `starts_early`, the kernel may be launched while the one before it still runs.
    """

    def __init__(self, tasks: Sequence[ChainSource], starts_early: bool) -> None:
        alike: dict[object, list[ChainSource]] = {}
        for task in tasks:
            code = [(r.define("", ""), *(p.dtype for p in r.parameters), r.units) for r in task]
            alike.setdefault(tuple(code), []).append(task)
        self.routines = [routine for task in tasks for routine in task]
        self.table: list[Variable | int] = []
        self.blocks = 0
        self.varies = any(p.dtype is None for routine in self.routines for p in routine.parameters)
        self.shared_bytes = max(routine.scratch for routine in self.routines)
        self.functions: list[list[KernelSource]] = []  # the copies of each
        self.dispatch = ["wait_for_previous_kernel()"] * starts_early
        self.dispatch.append("block = int64(cuda.blockIdx.x)")
        for copies in alike.values():
            self._add(copies)

    def _number(self, n: int) -> str:
        """A number of blocks, which is in the table if any extent varies."""
        if not self.varies:
            return str(n)
        self.table.append(n)
        return f"table[{len(self.table) - 1}]"

    def _add(self, copies: list[ChainSource]) -> None:
        task, later = copies[0], bool(self.functions)
        block = f"block - {self._number(self.blocks)}" if later else "block"
        self.blocks += task[0].units * len(copies)
        lines, row = [], ""
        header = f"{'elif' if later else 'if'} block < {self._number(self.blocks)}:"
        if len(copies) > 1:
            each, width = self._number(task[0].units), sum(len(r.parameters) for r in task)
            lines.append(f"row = quotient({block}, {each}) * {width}")
            block, row = f"remainder({block}, {each})", "row + "
        place = len(self.table)
        for number, routine in enumerate(task):
            arguments = [block]
            for parameter in routine.parameters:
                entry, place = f"table[{row}{place}]", place + 1
                arguments.append(f"global_{parameter.dtype}({entry})" if parameter.dtype else entry)
            lines += ["cuda.syncthreads()"] * bool(number)
            lines.append(f"task{len(self.functions)}({', '.join(arguments)})")
            self.functions.append([copy[number] for copy in copies])
        self.dispatch += [header, *(f"    {line}" for line in lines)]
        self.table += [p.value for copy in copies for routine in copy for p in routine.parameters]

    def source(self, name: str = "kernel", comments: bool = False) -> str:
        parts = [
            "".join(copy.comment for copy in copies if comments)
            + copies[0].define(f"task{number}", "block", "@device\n")
            for number, copies in enumerate(self.functions)
        ]
        kernel = f"def {name}(table):\n" + "".join(f"    {line}\n" for line in self.dispatch)
        return "\n\n".join([*parts, kernel])
