"""Choosing a kernel's template on the GPU, and the templates for elementwise kernels and scatters."""

from __future__ import annotations

from symfx.ir.extent import ceil_div
from symfx.ir.index import Fold, Index, trip_count

from ..emitter import KernelSource
from ..kernel import Kernel
from .emitter import LANES, THREADS, WARP, WARPS, CudaEmitter, typical, verbatim
from .mapping import BlockMapping, turns
from .matmul import CudaMatmul
from .reduction import emit_reduction

LONG_SCATTER = 256
"""The serial iterations from which a scatter is divided by target."""
WARPS_EACH = 32
"""How many warps of such a scatter a multiprocessor gets."""


def emit_kernel(
    kernel: Kernel, multiprocessors: int, mapping: BlockMapping | None = None
) -> KernelSource:
    """Print a kernel by the template that suits it. The kernels of a chain are given one `mapping`."""
    code = CudaEmitter(kernel)
    if (owners := _owners(kernel, multiprocessors)) > 1:
        return _scatter_by_target(code, owners)
    if kernel.main_reduction is None:
        return _elementwise(code, multiprocessors, mapping)
    if isinstance(kernel.main_reduction, Fold):
        return emit_reduction(code, kernel.main_reduction, mapping)
    return CudaMatmul(code, multiprocessors).emit()


def _elementwise(
    code: CudaEmitter, multiprocessors: int, mapping: BlockMapping | None
) -> KernelSource:
    """Give each thread one iteration at a time, or a vector of them."""
    kernel = code.kernel
    if mapping is None:
        # Threads take more each only once there is enough for every multiprocessor.
        size = typical(kernel.axes)
        all_threads = THREADS * multiprocessors
        lanes = LANES if code.has_vectors() and size >= all_threads else 1
        count = 2 if size >= 4 * LANES * all_threads else 1
        mapping = BlockMapping(kernel.size, count * THREADS * lanes)
    else:
        lanes = LANES if code.has_vectors() and _suits_vectors(mapping, kernel) else 1

    with turns(code, mapping, THREADS * lanes, f"thread * {lanes}") as exists:
        with code.block(f"if {exists}:"):
            code.bind_flat(kernel.axes, verbatim("flat"))
            if lanes > 1:
                code.emit_vector_epilogue(code.spell(kernel.axes[-1]))
            else:
                with code.loops(kernel.serial):
                    code.emit_epilogue()
    return code.finish(mapping.blocks)


def _suits_vectors(mapping: BlockMapping, kernel: Kernel) -> bool:
    """Whether a block's iterations form whole vectors, and if they are a run, a long enough one."""
    if mapping.by_columns:
        return mapping.parts % LANES == 0
    count = mapping.iterations(kernel)
    return count % LANES == 0 and count > THREADS


def _owners(kernel: Kernel, multiprocessors: int) -> int:
    """Among how many owners to divide a scatter's targets. With 1, it is an elementwise kernel."""
    updates = trip_count(kernel.serial)
    if updates < LONG_SCATTER or any(load.buffer in kernel.written for load in kernel.loads):
        return 1
    (store,) = kernel.stores
    atoms = Index.of(store.address).terms
    if any(atom.free & set(kernel.serial) and atom.free & set(kernel.axes) for atom in atoms):
        return 1
    wanted = ceil_div(WARPS_EACH * multiprocessors, ceil_div(kernel.size, WARP))
    return int(min(wanted, updates // WARPS))


def _scatter_by_target(code: CudaEmitter, owners: int) -> KernelSource:
    """Give each warp 32 parallel iterations, and the targets whose address hashes to its `owner`.

    It looks at 32 serial iterations at once, and then does its own in order. So each target gets
    its values in the same order as on the CPU.
    """
    kernel = code.kernel
    (store,) = kernel.stores
    terms = Index.of(store.address).terms
    target = Index(0, {atom: n for atom, n in terms.items() if atom.free & set(kernel.serial)})
    updates, size = code.spell(trip_count(kernel.serial)), code.spell(kernel.size)
    count = code.argument("owners", owners).text
    code.line(
        f"lane = remainder(thread, {WARP})",
        f"warp = block * {WARPS} + quotient(thread, {WARP})",
        f"flat = quotient(warp, {count}) * {WARP} + lane",
        f"owner = remainder(warp, {count})",
    )
    with code.block(f"for turn in range(quotient({updates} + {WARP - 1}, {WARP})):"):
        code.line(f"update = turn * {WARP} + lane", "is_own = False")
        with code.block(f"if update < {updates}:"):
            code.bind_flat(kernel.serial, verbatim("update"))
            code.line(f"is_own = hashed({code.spell(target.scalar())}, {count}) == owner")
        code.line("pending = ballot(is_own)")
        with code.block("while pending != 0:"):
            code.line(f"update = turn * {WARP} + lowest_bit(pending)", "pending &= pending - 1")
            with code.block(f"if flat < {size}:"):
                code.bind_flat(kernel.axes, verbatim("flat"))
                code.bind_flat(kernel.serial, verbatim("update"))
                code.emit_epilogue()
    return code.finish(ceil_div(ceil_div(kernel.size, WARP) * owners, WARPS))
