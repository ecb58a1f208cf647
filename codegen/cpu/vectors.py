"""Deciding which loops run in vectors, and with how many lanes."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from symfx.ir.extent import is_dynamic
from symfx.ir.index import Affine, Index, Load, Quotient, extent
from symfx.ir.scalar import LIBM, Operation, Scalar, walk

from ..kernel import Kernel, Store
from .host import register_lanes

NEAR = 8
"""Loads with a stride of up to this many elements are shuffled together from whole vectors."""
MOST_REGISTERS = 7
"""How many registers a value may fill, in a loop that gives lanes to two axes."""
LARGE = 1024
"""A kernel needs this many iterations to repay the compiling of such a loop."""


def step_along(address: Scalar, axis: Scalar, steady: Collection[Scalar] = ()) -> int | None:
    """How far an address moves with each iteration, or None if that is no literal.

    The `steady` atoms stay the same, although they depend on the axis.
    """
    terms = Index.of(address).terms
    step = terms.pop(axis, 0)
    is_regular = axis not in walk(terms, skip=steady)
    return step if is_regular and not is_dynamic(step) else None


def suits_vectors(
    axis: Scalar,
    values: Sequence[Scalar],
    stores: Sequence[Store] = (),
    steady: Collection[Scalar] = (),
) -> bool:
    """Whether a loop along an axis does enough in vectors to repay what it does lane by lane.

    Of `stores`, those count whose addresses are among the `values`.
    """
    reductions = {x for value in values for x in value.free if x.operands}
    in_vectors = 0
    by_lanes = sum(
        step_along(store.address, axis, steady) != 1 for store in stores if store.address in values
    )
    for value in walk(values, skip=[*steady, *reductions]):
        if axis not in value.free and reductions.isdisjoint(value.free):
            continue
        if isinstance(value, Operation) and value.opcode in (*LIBM, "floordiv"):
            return False
        if isinstance(value, Load):
            step = step_along(value.address, axis, steady)
            by_lanes += step is None or abs(step) > NEAR
        elif isinstance(value, Quotient):
            by_lanes += 2
        elif not isinstance(value, Affine):
            in_vectors += 1
    return in_vectors >= by_lanes


def lanes_for(length: int, count: int | None, multiple: int) -> tuple[int, bool]:
    """The lanes of a loop along an axis of this length, and whether it leaves a rest.

    It has `count` iterations, or else some multiple of `multiple`. A value takes two registers
    where it can, so that a long chain of operations keeps the processor busy.
    """
    one = register_lanes()
    for lanes in (2 * one, one):
        if (count or multiple) % lanes == 0:
            return lanes, False
    if count is not None and count < 2 * one:
        return count, False
    most = count or length
    if is_dynamic(most) or most < 16 * one:
        return (one if is_dynamic(most) or most >= 2 * one else 4), True
    return 2 * one, True


def rows_in_a_vector(kernel: Kernel) -> int | None:
    """If a kernel's last axis is too short for vectors: how many of its rows fill whole registers."""
    if len(kernel.axes) < 2:
        return None
    *_, row, column = kernel.axes
    n = extent(column)
    is_small = not is_dynamic(kernel.size) and kernel.size < LARGE
    if is_dynamic(n) or n % register_lanes() == 0 or is_small:
        return None
    rows = register_lanes() // math.gcd(n, register_lanes())
    if rows * n > MOST_REGISTERS * register_lanes():
        return None
    for store in kernel.stores:
        if (step_along(store.address, row), step_along(store.address, column)) != (n, 1):
            return None
    values = [store.value for store in kernel.stores] + [x.value for x in kernel.side_reductions]
    for load in (value for value in walk(values) if isinstance(value, Load)):
        if None in (step_along(load.address, row), step_along(load.address, column)):
            return None
    return rows if suits_vectors(column, values) else None
