"""Grouping kernels into as few launches as possible.

Independent kernels share a launch, each on its own blocks. A kernel that depends on others joins
their *chain* if each block then reads only what it wrote itself, as along a softmax's rows: a
barrier takes the place of a launch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from graphlib import TopologicalSorter

from symfx.graph import Variable
from symfx.ir.extent import which_dynamic
from symfx.ir.index import Fold, Index, Load, Matmul, extent, ravel
from symfx.ir.scalar import Scalar, find, from_half
from symfx.util.dtypes import HALF

from ..inlining import footprint
from ..kernel import Kernel, substitute
from ..schedule import Region
from .emitter import THREADS, typical
from .templates import COLUMNS, BlockMapping

LONGEST = 12  # kernels in a chain
BLOCK_WORK = 2**15  # terms that one block does in about the time of a launch
BUSY = 100  # blocks that keep a GPU busy
THIN_WORK = 2**20


@dataclass(eq=False)
class Chain:
    level: int
    kernels: list[Kernel]
    share: BlockMapping | None = None
    loop: Region | None = None  # in place of kernels


def fuse_launches(plan: Region) -> list[list[Chain]]:
    """Sets of independent chains, in order."""
    chains: dict[Kernel | Region, Chain] = {}
    for kernel in TopologicalSorter(
        {k: list(plan.order.pred[k]) for k in plan.order}
    ).static_order():
        level = max((chains[k].level for k in plan.order.pred[kernel]), default=-1)
        if isinstance(kernel, Region):
            chains[kernel] = Chain(level + 1, [], loop=kernel)
            continue
        if not kernel.values and not kernel.call:
            chains[kernel] = Chain(level, [])
            continue
        _reduce_if_thin(kernel)
        chain, *others = {
            chains[k]: 0 for k in plan.order.pred[kernel] if chains[k].level == level
        } or [None]
        if chain and chain.kernels and not others and (share := _share([*chain.kernels, kernel])):
            chain.kernels.append(kernel)
            chain.share = share
        else:
            chain = Chain(level + 1, [kernel])
        chains[kernel] = chain
    levels: dict[int, list[Chain]] = {}
    for chain in dict.fromkeys(chains[kernel] for kernel in plan.items):
        levels.setdefault(chain.level, []).append(chain)
    # Blocks start in order, so the long ones come first.
    return [sorted(levels[n], key=_is_short) for n in sorted(levels)]


def _is_short(chain: Chain) -> bool:
    return not any(kernel.is_matmul for kernel in chain.kernels)


def _reduce_if_thin(kernel: Kernel) -> None:
    """A small product that would not fill a tile runs as a reduction, which can join a chain."""
    if not isinstance(main_reduction := kernel.main_reduction, Matmul):
        return
    how, over = main_reduction.summing, main_reduction.loops
    thin = min(typical(kernel.axes[-1:]), typical(over)) < 16 and how.flush_every >= extent(over[0])
    if thin and typical([*kernel.axes, *over]) <= THIN_WORK:
        a, b = (
            from_half(x) if x.dtype == HALF else x for x in (main_reduction.lhs, main_reduction.rhs)
        )
        total = kernel.main_reduction = Fold("sum", a * b, over, is_main=True)
        done: dict[Scalar, Scalar] = {}
        kernel.stores = [
            s._replace(value=substitute(s.value, main_reduction, total, done))
            for s in kernel.stores
        ]
        kernel.side_reductions = [
            t._replace(value=substitute(t.value, main_reduction, total, done))
            for t in kernel.side_reductions
        ]


def _accesses(kernel: Kernel) -> Iterator[tuple[Variable, Scalar]]:
    yield from ((store.buffer, store.address) for store in kernel.stores)
    yield from ((load.buffer, load.address) for load in find(Load, kernel.values))


def _share(kernels: list[Kernel]) -> BlockMapping | None:
    """A way to give each block the same part of all the kernels, if there is a good one."""
    if len(kernels) > LONGEST or any(k.is_matmul or k.serial or k.call for k in kernels):
        return None
    tallied = {
        side_reduction.buffer for kernel in kernels for side_reduction in kernel.side_reductions
    }
    accesses = [list(_accesses(kernel)) for kernel in kernels]
    users = [x for own in accesses for x in {x for x, _ in own}]
    if tallied.intersection([*users, *(kernel.gate for kernel in kernels)]):
        return None
    passed = {s.buffer for kernel in kernels for s in kernel.stores if users.count(s.buffer) > 1}
    for axes, by_columns in _candidates(kernels):
        keys, rough = math.prod(map(extent, axes)), typical(axes)
        if any(_varying(kernel.axes) > _varying(axes) for kernel in kernels):
            continue  # a block's work would have no bound
        most = max(kernel.size // keys * typical(kernel.inner_loops) for kernel in kernels)
        each = COLUMNS if by_columns else max(1, min(4 * THREADS // max(1, most), rough // BUSY))
        each = 1 << int(each).bit_length() - 1
        if each * most > BLOCK_WORK and rough // each < BUSY:
            continue
        share = BlockMapping(keys, each, by_columns)
        if all(_is_local(k, own, passed, share) for k, own in zip(kernels, accesses, strict=True)):
            return share
    return None


def _varying(axes: list[Scalar]) -> int:
    return sum(which_dynamic(map(extent, axes)))


def _candidates(kernels: list[Kernel]) -> Iterator[tuple[list[Scalar], bool]]:
    """The axes that might number the parts: leading ones, or else trailing ones, most first."""
    axes = min(kernels, key=lambda kernel: kernel.size).axes
    yield from ((axes[:count], False) for count in range(len(axes), 0, -1))
    yield from ((axes[start:], True) for start in range(len(axes)))
    yield [], False


def _is_local(
    kernel: Kernel,
    accesses: list[tuple[Variable, Scalar]],
    passed: set[Variable],
    share: BlockMapping,
) -> bool:
    def key(index: Index, size: int) -> Index | None:
        if size % share.keys:
            return None
        return index % share.keys if share.by_columns else index // (size // share.keys)

    position = [Index(0, {axis: 1}) for axis in kernel.axes]
    own = key(ravel(position, list(map(extent, kernel.axes))), kernel.size)
    keys = (
        key(Index.of(address), math.prod(footprint(x))) for x, address in accesses if x in passed
    )
    return own is not None and all(k is not None and k.same(own) for k in keys)
