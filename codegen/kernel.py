"""The kernel IR, which both targets print: loops, and what each iteration stores and counts."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from symfx import ops
from symfx.graph import Apply, Variable
from symfx.ir.index import RECURRENCE, Fold, Index, Load, LoopIndex, Matmul, Quotient, extent
from symfx.ir.scalar import Scalar, find


class Store(NamedTuple):
    buffer: Variable
    address: Scalar
    value: Scalar
    add: bool = False

    @property
    def is_idle(self) -> bool:
        """Whether it stores what is there already."""
        value = self.value
        same = (
            isinstance(value, Load)
            and value.buffer is self.buffer
            and value.address is self.address
        )
        return same and not self.add


class SideReduction(NamedTuple):
    """A boolean to count in an int64, or an int32 whose maximum goes to a 32-bit buffer."""

    buffer: Variable
    value: Scalar

    @property
    def counts(self) -> bool:
        return self.value.dtype == "bool"


class ExternalCall(NamedTuple):
    """Of a user's kernel."""

    op: ops.External
    tensors: list[Variable]  # its inputs, then its outputs
    buffers: list[Variable]  # in which those lie


@dataclass(eq=False)
class Kernel:
    """Iterations of `axes` are independent. Those of `serial` run in order.

    The `main_reduction` is a long fold or a product, which the target's template computes for each
    iteration. The kernel does nothing while the buffer `gate` is not zero.
    """

    axes: list[Scalar]
    stores: list[Store]
    side_reductions: list[SideReduction] = field(default_factory=list)
    main_reduction: Fold | Matmul | None = None
    serial: list[Scalar] = field(default_factory=list)
    gate: Variable | None = None
    nodes: list[Apply] = field(default_factory=list)  # that it computes, without views
    ordered: bool = False  # whether a float sum must take its terms one by one
    no_epilogue: bool = False  # whether it was kept free of other effects
    repeats: int = 1  # how often it runs in a call
    call: ExternalCall | None = None  # in place of all of the above

    @property
    def label(self) -> str:
        return ", ".join(dict.fromkeys(str(node.op) for node in self.nodes)) or "copy"

    @property
    def size(self) -> int:
        return math.prod(map(extent, self.axes))

    @property
    def inner_loops(self) -> list[Scalar]:
        """The loops within an iteration."""
        return self.serial if self.main_reduction is None else self.main_reduction.loops

    @property
    def is_matmul(self) -> bool:
        return isinstance(self.main_reduction, Matmul)

    @property
    def values(self) -> list[Scalar]:
        parts = [part for store in self.stores for part in (store.value, store.address)]
        return parts + [side_reduction.value for side_reduction in self.side_reductions]

    @property
    def written(self) -> list[Variable]:
        return [store.buffer for store in self.stores] + [
            side_reduction.buffer for side_reduction in self.side_reductions
        ]

    @property
    def buffers(self) -> list[Variable]:
        loads = [load.buffer for load in find(Load, self.values)]
        return self.call.buffers if self.call else self.written + loads


def substitute(
    root: Scalar, old: Scalar, new: Scalar, memo: dict[Scalar, Scalar] | None = None
) -> Scalar:
    """`root`, with one loop or main_reduction in place of another. Calls with one `memo` share their work."""
    done = {} if memo is None else memo
    done[old] = new

    def visit(value: Scalar) -> Scalar:
        if value not in done and old in value.free:
            changed = done[value] = copy.copy(value)
            changed.operands = tuple(map(visit, value.operands))
            changed.free = value.free - {old} | {new}
        return done.get(value, value)

    return visit(root)


def unit_strides(value: Scalar, loop: Scalar) -> int:
    """How many of the loads in `value` move to an adjacent element as `loop` advances."""
    return sum(abs(Index.of(load.address).terms.get(loop, 0)) == 1 for load in find(Load, [value]))


def runs_of(loop: Scalar, values: Sequence[Scalar]) -> tuple[int, list[Quotient]]:
    """The least number that `values` divide a loop by, and the quotients that are the same for so
    many iterations in a row."""
    own = Index(0, {loop: 1})
    anchors = [free for value in values for free in value.free if not isinstance(free, LoopIndex)]
    found = [q for q in find(Quotient, values, anchors) if Index.of(q.dividend).same(own)]
    run = min((q.divisor for q in found), default=1)
    return run, [q for q in found if q.divisor % run == 0]


def reads_across(kernel: Kernel) -> bool:
    """Whether adjacent terms in memory belong to adjacent results, as in a sum over rows; or
    results have to advance side by side, since each takes its terms in order."""
    fold = kernel.main_reduction
    assert isinstance(fold, Fold)
    return bool(kernel.axes) and (
        fold.kind == RECURRENCE
        or unit_strides(fold.term, kernel.axes[-1]) > unit_strides(fold.term, fold.loops[-1])
    )


def stride(address: Scalar, loop: Scalar) -> int:
    """The shortest step that the address takes with the loop, or with a function of it."""
    terms = Index.of(address).terms
    return min((abs(factor) for atom, factor in terms.items() if loop in atom.free), default=0)
