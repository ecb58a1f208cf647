"""The verifier of whole kernels, which runs while `config.verify_kernels` is true.

A kernel checks no bounds as it runs, so a malformed one may corrupt memory without any error.
"""

from __future__ import annotations

import math

import numpy as np

from symfx.graph import Variable
from symfx.ir.index import Fold, Index, Load, LoopIndex, Matmul, Quotient
from symfx.ir.scalar import Scalar, walk
from symfx.ir.verify import (
    VerificationError,
    verify,
    verify_address,
    verify_element,
    verify_loops,
)

from .inlining import footprint
from .kernel import Kernel, SideReduction


def verify_kernel(kernel: Kernel) -> None:
    """Raise a `VerificationError` that names the kernel, if it breaks a rule."""
    try:
        _verify(kernel)
    except VerificationError as error:
        raise VerificationError(f"the kernel for {kernel.label} is malformed: {error}") from None


def _verify(kernel: Kernel) -> None:
    loops = [*kernel.axes, *kernel.serial]
    verify_loops(loops)
    main = [] if kernel.main_reduction is None else [kernel.main_reduction]
    roots = [*kernel.values, *main]
    values = list(walk(roots))
    _verify_main_reduction(kernel, values)
    verify(roots, bound=[*loops, *main])

    for store in kernel.stores:
        verify_address(store.address)
        verify_element(store.value.dtype, store.buffer.dtype, "store")
        _verify_bounds(store.buffer, store.address, "store")
    for load in values:
        if isinstance(load, Load):
            _verify_bounds(load.buffer, load.address, "load")
    for side_reduction in kernel.side_reductions:
        _verify_side_reduction(side_reduction)


def _verify_main_reduction(kernel: Kernel, values: list[Scalar]) -> None:
    main = kernel.main_reduction
    found = [value for value in values if isinstance(value, (Fold, Matmul)) and value in value.free]
    if len(found) > 1:
        raise VerificationError(f"it has {len(found)} main reductions, and may have one at most")
    if main is None:
        return
    if kernel.serial:
        raise VerificationError("it has both a main reduction and serial loops")
    verify_loops([*kernel.axes, *main.loops])
    if isinstance(main, Matmul):
        if len(kernel.axes) < 2:
            raise VerificationError("a matmul needs an axis of rows and an axis of columns")
        *_, row, column = kernel.axes
        if column in main.lhs.free:
            raise VerificationError("the left operand of its matmul depends on the column")
        if row in main.rhs.free:
            raise VerificationError("the right operand of its matmul depends on the row")


def _verify_side_reduction(side_reduction: SideReduction) -> None:
    dtype = side_reduction.value.dtype
    buffer_dtype = side_reduction.buffer.dtype
    is_count = dtype == "bool" and buffer_dtype == "int64"
    is_maximum = dtype == "int32" and np.dtype(buffer_dtype).itemsize == 4
    if not is_count and not is_maximum:
        message = f"a side reduction of {dtype} does not suit a buffer of {buffer_dtype}"
        raise VerificationError(message)


def _verify_bounds(buffer: Variable, address: Scalar, access: str) -> None:
    """Look for an iteration in which a load or a store, which `access` names, leaves its buffer.

    `Index.bounds` would raise false alarms: it takes `i - i // 5 * 5` for two independent terms. So
    this computes the address in the two iterations where its loops pull it furthest. Without a
    quotient those are its extremes. An address that depends on data is not checked.
    """
    size = math.prod(footprint(buffer))
    terms = Index.of(address).terms
    loops = [loop for loop in address.free if isinstance(loop, LoopIndex)]
    if any(loop.extent == 0 for loop in loops):
        return
    lowest: dict[Scalar, int] = {}
    highest: dict[Scalar, int] = {}
    for loop in loops:
        last = loop.extent - 1
        rises = terms.get(loop, 0) >= 0
        lowest[loop] = 0 if rises else last
        highest[loop] = last if rises else 0
    for iteration in (lowest, highest):
        element = _value_at(address, iteration)
        if element is not None and not 0 <= element < size:
            name = buffer.name or "a buffer"
            raise VerificationError(
                f"a {access} reaches element {element} of {name}, of size {size}"
            )


def _value_at(index: Scalar, iteration: dict[Scalar, int]) -> int | None:
    """The value of an index in one iteration, or None if the loops alone do not decide it."""
    affine = Index.of(index)
    total = affine.offset
    for atom, factor in affine.terms.items():
        if isinstance(atom, Quotient):
            dividend = _value_at(atom.dividend, iteration)
            if dividend is None:
                return None
            total += factor * (dividend // atom.divisor)
        elif atom in iteration:
            total += factor * iteration[atom]
        else:
            return None
    return total
