"""Launch fusion: grouping kernels into as few launches as possible.

*Horizontally*, independent kernels share a launch, each on its own blocks. *Vertically*, a kernel
that depends on others joins their *chain* if each block then reads only what it wrote itself, as
along a softmax's rows: a barrier takes the place of a launch. A chain's *level* is higher than
that of every chain that it waits for, so the chains of one level can share a launch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter

from symfx.ir.extent import which_dynamic
from symfx.ir.index import Fold, Matmul, extent, trip_count
from symfx.ir.scalar import Scalar, from_half
from symfx.util.dtypes import HALF

from ..chains import is_local, passed_along
from ..kernel import Kernel
from ..schedule import Region
from ..work import bytes_moved
from .emitter import THREADS, floor_power_of_two, typical
from .mapping import BLOCK_WORK, COLUMNS, MANY_BYTES, BlockMapping
from .reduction import in_two_stages

LONGEST = 12
"""The most kernels in a chain."""
THREAD_WORK = 32
"""The most terms that a chain gives each thread, by giving its block several parts."""
THIN = 16
"""A product with fewer columns or terms than this would not fill a tile."""
THIN_WORK = 2**20
"""The most multiply-adds of a thin product that runs as a reduction."""


@dataclass(eq=False)
class Chain:
    """Kernels that each block runs one after the other; or in their place, a loop."""

    level: int
    kernels: list[Kernel]
    mapping: BlockMapping | None = None
    """Which iterations each block does, if there are several kernels."""
    times: int = 1
    body: Sequence[list[Chain]] = ()
    """The levels of a loop."""

    @property
    def all_kernels(self) -> list[Kernel]:
        """The chain's own kernels, or those of its loop."""
        within = [chain.all_kernels for chains in self.body for chain in chains]
        return list(itertools.chain(self.kernels, *within))


def fuse_launches(region: Region, multiprocessors: int) -> list[list[Chain]]:
    """Group a region's kernels into chains, and return the chains of each level in order."""
    predecessors = {item: list(region.order.pred[item]) for item in region.order}
    chains: dict[Kernel | Region, Chain] = {}
    first_stages = []
    for item in TopologicalSorter(predecessors).static_order():
        earlier = [chains[other] for other in predecessors[item]]
        level = max((chain.level for chain in earlier), default=-1)
        if isinstance(item, Region):
            body = fuse_launches(item, multiprocessors)
            chains[item] = Chain(level + 1, [], times=item.count, body=body)
        elif item.is_empty:  # It only passes the order on.
            chains[item] = Chain(level, [])
        else:
            _reduce_if_thin(item)
            latest = {chain for chain in earlier if chain.level == level}
            chain = _joined(item, latest, multiprocessors)
            if chain is None and (first := in_two_stages(item, multiprocessors)):
                level += 1
                first_stages.append(Chain(level, [first]))
            chains[item] = chain or Chain(level + 1, [item])

    levels: dict[int, list[Chain]] = {}
    for chain in dict.fromkeys([*(chains[item] for item in region.items), *first_stages]):
        levels.setdefault(chain.level, []).append(chain)
    # Blocks start in order, so the long ones come first.
    return [sorted(levels[level], key=_is_short) for level in sorted(levels)]


def _joined(kernel: Kernel, latest: set[Chain], multiprocessors: int) -> Chain | None:
    """Append a kernel to the latest of the chains that it waits for, if that is one and suits it."""
    if len(latest) != 1:
        return None
    (chain,) = latest
    mapping = _common_mapping([*chain.kernels, kernel], multiprocessors) if chain.kernels else None
    if mapping is None:
        return None
    chain.kernels.append(kernel)
    chain.mapping = mapping
    return chain


def _is_short(chain: Chain) -> bool:
    return not any(kernel.is_matmul for kernel in chain.kernels)


def _reduce_if_thin(kernel: Kernel) -> None:
    """Turn a small product that would not fill a tile into a reduction, which can join a chain."""
    matmul = kernel.main_reduction
    if not isinstance(matmul, Matmul):
        return
    is_thin = min(typical(kernel.axes[-1:]), typical(matmul.loops)) < THIN
    is_small = typical([*kernel.axes, *matmul.loops]) <= THIN_WORK
    flushes = matmul.summing.flush_every < extent(matmul.reduction_loop)
    if flushes or not (is_thin and is_small):
        return
    lhs, rhs = (_as_number(x, matmul.instruction) for x in (matmul.lhs, matmul.rhs))
    kernel.replace_main_reduction(Fold("sum", lhs * rhs, matmul.loops, is_main=True))


def _as_number(operand: Scalar, instruction: str) -> Scalar:
    """The value of an operand, which tensor cores would take as bits."""
    if instruction == "bfloat16":
        return (operand.to("int32") << 16).view("float32")
    return from_half(operand) if operand.dtype == HALF else operand


def _common_mapping(kernels: list[Kernel], multiprocessors: int) -> BlockMapping | None:
    """Find a way to give each block the same part of all the kernels, if there is a good one."""
    if len(kernels) > LONGEST or any(k.is_matmul or k.serial or k.call for k in kernels):
        return None
    passed = passed_along(kernels)
    if passed is None:
        return None
    for axes, by_columns in _candidates(kernels):
        mapping = _mapping_by(axes, by_columns, kernels, multiprocessors)
        if mapping and all(is_local(k, passed, mapping.parts, by_columns) for k in kernels):
            return mapping
    return None


def _candidates(kernels: list[Kernel]) -> Iterator[tuple[list[Scalar], bool]]:
    """Yield the axes that might number the parts, and whether they are trailing ones.

    Leading axes of the smallest kernel come first, then trailing ones; of each, the most first.
    """
    axes = min(kernels, key=lambda kernel: kernel.size).axes
    for count in range(len(axes), 0, -1):
        yield axes[:count], False
    for start in range(len(axes)):
        yield axes[start:], True
    yield [], False


def _mapping_by(
    axes: list[Scalar], by_columns: bool, kernels: list[Kernel], multiprocessors: int
) -> BlockMapping | None:
    """Make a part of each iteration of `axes`, unless a few blocks would have too much to do."""
    if any(_count_varying(kernel.axes) > _count_varying(axes) for kernel in kernels):
        return None  # A block's work would have no bound.
    parts = trip_count(axes)
    typical_parts = typical(axes)
    part_work = max(kernel.size // parts * typical(kernel.inner_loops) for kernel in kernels)
    if by_columns:
        each = COLUMNS
    else:  # A block takes several parts, while enough blocks remain.
        most = THREAD_WORK * THREADS // max(1, part_work)
        each = floor_power_of_two(min(most, typical_parts // (2 * multiprocessors)))
    work = max(kernel.size // parts * trip_count(kernel.inner_loops) for kernel in kernels)
    is_much = min(each, parts) * work > BLOCK_WORK or max(map(bytes_moved, kernels)) > MANY_BYTES
    if is_much and parts // each < 2 * multiprocessors:
        return None
    return BlockMapping(parts, each, by_columns)


def _count_varying(axes: list[Scalar]) -> int:
    return which_dynamic(map(extent, axes)).count(True)
