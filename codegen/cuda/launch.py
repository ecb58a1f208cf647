"""Independent chains of kernels as one CUDA kernel, in which each has its own range of blocks."""

from __future__ import annotations

from collections.abc import Sequence

from symfx.graph import Variable

from ..emitter import KernelSource
from ..printer import indented

HEADER = "from symfx.codegen.cuda.intrinsics import *\n"
WORD = 8
"""The bytes of an entry in a launch's table, and of the largest total of a side reduction."""

ChainSource = Sequence[KernelSource]
"""The kernels that a block runs one after the other."""


class FusedLaunch:
    """One launch, whose blocks branch to the device functions of their own chain.

    Its one argument points to `table`: the addresses and integers that those functions take. So a
    buffer can move without the CUDA graph changing, and chains with equal code, such as each site's
    range rule, are compiled once and differ only in their rows of the table. With `starts_early`,
    it may be launched while the one before it still runs.
    """

    def __init__(self, chains: Sequence[ChainSource], starts_early: bool) -> None:
        self.starts_early = starts_early
        self.sources = [source for chain in chains for source in chain]
        self.shared_bytes = max(source.scratch for source in self.sources)
        self.table: list[Variable | int] = []
        self.blocks = 0
        parameters = [parameter for source in self.sources for parameter in source.parameters]
        self._varies = any(parameter.dtype is None for parameter in parameters)
        self._functions: list[list[KernelSource]] = []  # the kernels that each one stands for
        self._dispatch: list[str] = []  # the body of the CUDA kernel

        if starts_early:
            self._dispatch.append("wait_for_previous_kernel()")
        self._dispatch.append("block = int64(cuda.blockIdx.x)")
        alike: dict[object, list[ChainSource]] = {}
        for chain in chains:
            alike.setdefault(tuple(map(_code_of, chain)), []).append(chain)
        for copies in alike.values():
            self._add(copies)

    def _number(self, n: int) -> str:
        """Spell a number of blocks. It is in the table if any extent varies."""
        if not self._varies:
            return str(n)
        self.table.append(n)
        return f"table[{len(self.table) - 1}]"

    def _add(self, copies: list[ChainSource]) -> None:
        """Give the next blocks to chains that have equal code."""
        chain = copies[0]
        blocks_each = chain[0].units
        is_first = not self._functions
        block = "block" if is_first else f"block - {self._number(self.blocks)}"
        self.blocks += blocks_each * len(copies)
        header = f"{'if' if is_first else 'elif'} block < {self._number(self.blocks)}:"

        lines = []
        row = ""
        if len(copies) > 1:
            each = self._number(blocks_each)
            width = sum(len(source.parameters) for source in chain)
            lines.append(f"row = quotient({block}, {each}) * {width}")
            block = f"remainder({block}, {each})"
            row = "row + "

        place = len(self.table)
        for number, source in enumerate(chain):
            arguments = [block]
            for parameter in source.parameters:
                entry = f"table[{row}{place}]"
                arguments.append(f"global_{parameter.dtype}({entry})" if parameter.dtype else entry)
                place += 1
            if number > 0:
                lines.append("cuda.syncthreads()")
            lines.append(f"task{len(self._functions)}({', '.join(arguments)})")
            self._functions.append([copy[number] for copy in copies])
        self._dispatch += [header, *indented(lines)]

        for copy in copies:
            self.table += [parameter.value for source in copy for parameter in source.parameters]

    def source(self, name: str = "kernel", comments: bool = False) -> str:
        """Print the device functions, and the CUDA kernel that calls them."""
        parts = []
        for number, copies in enumerate(self._functions):
            comment = "".join(copy.comment for copy in copies) if comments else ""
            parts.append(comment + copies[0].define(f"task{number}", "block", "@device\n"))
        body = "".join(f"{line}\n" for line in indented(self._dispatch))
        return "\n\n".join([*parts, f"def {name}(table):\n{body}"])


def _code_of(source: KernelSource) -> object:
    """What two kernels must have in common to share a device function."""
    dtypes = tuple(parameter.dtype for parameter in source.parameters)
    return source.define("", ""), dtypes, source.units
