"""Independent routines as one kernel, in which each has its own range of blocks."""

from __future__ import annotations

from collections.abc import Sequence

from symfx.graph import Variable

from ..writer import Routine

HEADER = "from symfx.codegen.cuda.intrinsics import *\n"


class Launch:
    """The kernel's one argument points to `table`: the addresses and integers of its routines.

    So a buffer can move without the CUDA graph changing, and routines with equal code, such as
    each site's range rule, are compiled once and differ only in their rows of the table.
    """

    def __init__(self, routines: Sequence[Routine]) -> None:
        alike: dict[object, list[Routine]] = {}
        for routine in routines:
            types = tuple(parameter.dtype for parameter in routine.parameters)
            alike.setdefault((routine.define("", ""), types, routine.units), []).append(routine)
        self.table: list[Variable | int] = []
        self.blocks = 0
        self.varies = any(p.dtype is None for routine in routines for p in routine.parameters)
        self.shared_bytes = max(routine.scratch for routine in routines)
        self.tasks = list(alike.values())
        self.dispatch = ["block = int64(cuda.blockIdx.x)"]
        for number, copies in enumerate(self.tasks):
            self._add(number, copies)

    def _number(self, n: int) -> str:
        """A number of blocks, which is in the table if any extent varies."""
        if not self.varies:
            return str(n)
        self.table.append(n)
        return f"table[{len(self.table) - 1}]"

    def _add(self, number: int, copies: list[Routine]) -> None:
        parameters, units = copies[0].parameters, copies[0].units
        block = f"block - {self._number(self.blocks)}" if number else "block"
        self.blocks += units * len(copies)
        lines, row = [], ""
        header = f"{'elif' if number else 'if'} block < {self._number(self.blocks)}:"
        if len(copies) > 1:
            each = self._number(units)
            lines.append(f"row = quotient({block}, {each}) * {len(parameters)}")
            block, row = f"remainder({block}, {each})", "row + "
        arguments = [block]
        for i, parameter in enumerate(parameters, len(self.table)):
            entry = f"table[{row}{i}]"
            arguments.append(f"global_{parameter.dtype}({entry})" if parameter.dtype else entry)
        lines.append(f"task{number}({', '.join(arguments)})")
        self.dispatch += [header, *(f"    {line}" for line in lines)]
        self.table += [parameter.value for copy in copies for parameter in copy.parameters]

    def source(self, name: str = "kernel", comments: bool = False) -> str:
        parts = [
            "".join(copy.comment for copy in copies if comments)
            + "@device\n"
            + copies[0].define(f"task{number}", "block")
            for number, copies in enumerate(self.tasks)
        ]
        kernel = f"def {name}(table):\n" + "".join(f"    {line}\n" for line in self.dispatch)
        return "\n\n".join([*parts, kernel])
