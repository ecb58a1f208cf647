"""The kernel IR, which both targets print: loops, and what each iteration stores and counts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from symfx.graph import Variable
from symfx.index import Index, extent
from symfx.scalar import Scalar


class Store(NamedTuple):
    buffer: Variable
    address: Scalar
    value: Scalar
    add: bool = False


class Tally(NamedTuple):
    """A boolean to count in an int64, or an int32 whose maximum goes to a 32-bit buffer."""

    buffer: Variable
    value: Scalar

    @property
    def counts(self) -> bool:
        return self.value.dtype == "bool"


@dataclass(eq=False)
class Kernel:
    """Iterations of `axes` are independent. Those of `serial` run in order.

    The `anchor` is a long fold or a product, which the target's skeleton computes for each
    iteration. The kernel does nothing while the buffer `gate` is not zero.
    """

    axes: list[Scalar]
    stores: list[Store]
    tallies: list[Tally] = field(default_factory=list)
    anchor: Scalar | None = None
    serial: list[Scalar] = field(default_factory=list)
    gate: Variable | None = None
    label: str = ""

    @property
    def size(self) -> int:
        return math.prod(map(extent, self.axes))

    @property
    def values(self) -> list[Scalar]:
        parts = [part for store in self.stores for part in (store.value, store.address)]
        return parts + [tally.value for tally in self.tallies]

    @property
    def written(self) -> list[Variable]:
        return [store.buffer for store in self.stores] + [tally.buffer for tally in self.tallies]

    @property
    def buffers(self) -> list[Variable]:
        return self.written + [load.attr for load in find("load", self.values)]


def walk(roots: Iterable[Scalar], skip: Iterable[Scalar] = ()) -> Iterator[Scalar]:
    """Every expression behind `roots`, once, but none that is only behind one of `skip`."""
    stack, seen = list(roots), set(skip)
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            stack.extend(value.args)
            yield value


def find(op: str, roots: Iterable[Scalar]) -> list[Scalar]:
    return [value for value in walk(roots) if value.op == op]


def unit_strides(value: Scalar, loop: Scalar) -> int:
    """How many of the loads in `value` move to an adjacent element as `loop` advances."""
    return sum(
        abs(Index.of(load.args[0]).terms.get(loop, 0)) == 1 for load in find("load", [value])
    )


def runs_of(loop: Scalar, values: Sequence[Scalar]) -> tuple[int, list[Scalar]]:
    """The least number that `values` divide a loop by, and the quotients that are the same for so
    many iterations in a row."""
    own = Index(0, {loop: 1})
    anchors = [free for value in values for free in value.free if free.op != "loop"]
    found = [
        q for q in walk(values, anchors) if q.op == "quotient" and Index.of(q.args[0]).same(own)
    ]
    run = min((q.attr[1] for q in found), default=1)
    return run, [q for q in found if q.attr[1] % run == 0]


def reads_across(kernel: Kernel) -> bool:
    """Whether adjacent terms in memory belong to adjacent results, as in a sum over rows."""
    assert kernel.anchor is not None
    (term,), (_, over) = kernel.anchor.args, kernel.anchor.attr
    return bool(kernel.axes) and unit_strides(term, kernel.axes[-1]) > unit_strides(term, over[-1])
