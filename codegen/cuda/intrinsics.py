"""Everything that a generated CUDA kernel can name."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 needs the name, which NumPy 2.5 removed
    vars(np)["row_stack"] = np.vstack

from llvmlite import ir  # noqa: E402
from numba import cuda  # noqa: E402
from numba.cuda import types  # noqa: E402
from numba.cuda.extending import intrinsic  # noqa: E402

from symfx.ir.scalar import LIBM  # noqa: E402
from symfx.util.dtypes import DTYPES, in_memory  # noqa: E402

from ..intrinsics import IntrinsicDefiner, call, is_single  # noqa: E402
from . import microkernel  # noqa: E402
from .emitter import LANES, WARPS  # noqa: E402
from .microkernel import F32, I32, ptx  # noqa: E402
from .tiles import BlockTile  # noqa: E402

define = IntrinsicDefiner(intrinsic, types)
GLOBAL, SHARED = 1, 3  # address spaces
I8, I16, I64 = map(ir.IntType, (8, 16, 64))


def _instruction(text: str, builder: Any, *args: Any) -> Any:
    """One PTX instruction on floats. "{}" in its name stands for their type."""
    name = text.replace("{}", "f32" if is_single(args[0]) else "f64")
    registers = ", ".join(f"${i}" for i in range(len(args) + 1))
    return ptx(builder, f"{name} {registers};", [args[0].type], *args, pure=True)[0]


def _libdevice(name: str, builder: Any, *args: Any) -> Any:
    return call(builder, f"__nv_{name}{'f' * is_single(args[0])}", args[0].type, *args)


def _element(dtype: str) -> Any:
    floats = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
    return floats.get(dtype) or ir.IntType(8 * np.dtype(dtype).itemsize)


def _global(dtype: str, builder: Any, address: Any) -> Any:
    pointer = builder.inttoptr(address, _element(dtype).as_pointer(GLOBAL))
    return builder.addrspacecast(pointer, _element(dtype).as_pointer())


def _workspace(builder: Any) -> Any:
    memory = builder.module.globals.get("workspace")
    if memory is None:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(I8, 0), "workspace", SHARED)
        memory.align = 128
    return builder.bitcast(memory, I8.as_pointer(SHARED))


def _shared(dtype: str, builder: Any, offset: Any) -> Any:
    start = builder.addrspacecast(_workspace(builder), I8.as_pointer())
    return builder.bitcast(builder.gep(start, [offset]), _element(dtype).as_pointer())


def _lanes_at(builder: Any, pointer: Any, index: Any) -> tuple[Any, int]:
    """A pointer to a vector, and its alignment."""
    element = pointer.type.pointee
    size = element.width // 8 if isinstance(element, ir.IntType) else 4 if element == F32 else 8
    vector = ir.VectorType(element, LANES).as_pointer()
    return builder.bitcast(builder.gep(pointer, [index]), vector), min(16, LANES * size)


def _load_lanes(builder: Any, pointer: Any, index: Any) -> Any:
    source, align = _lanes_at(builder, pointer, index)
    vector, values = (
        builder.load(source, align=align),
        ir.ArrayType(pointer.type.pointee, LANES)(None),
    )
    for lane in range(LANES):
        values = builder.insert_value(values, builder.extract_element(vector, I32(lane)), lane)
    return values


def _store_lanes(builder: Any, pointer: Any, index: Any, *values: Any) -> None:
    target, align = _lanes_at(builder, pointer, index)
    vector = target.type.pointee(None)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, I32(lane))
    builder.store(vector, target, align=align)


def _copy_chunk(builder: Any, target: Any, pointer: Any, index: Any, size: Any) -> None:
    """Start to copy `size` bytes to shared memory, and to fill the rest of 16 with zeros."""
    source = builder.addrspacecast(
        builder.gep(pointer, [index]), pointer.type.pointee.as_pointer(GLOBAL)
    )
    operands = target, builder.ptrtoint(source, I64), builder.trunc(size, I32)
    ptx(builder, "cp.async.cg.shared.global [$0], [$1], 16, $2;", [], *operands)


def _store_shared(builder: Any, address: Any, value: Any) -> None:
    kind = {"h": "b16", "f": "f32", "d": "f64"}[microkernel.LETTERS[value.type]]
    ptx(builder, f"st.shared.{kind} [$0], $1;", [], builder.trunc(address, I32), value)


def _narrow(name: str, builder: Any, *args: Any) -> Any:
    """Division in 32 bits, which is several times faster."""
    return builder.zext(getattr(builder, name)(*(builder.trunc(x, I32) for x in args)), I64)


def _share(
    instruction: str, builder: Any, tallies: Any, start: Any, thread: Any, value: Any
) -> None:
    """Combine an int32 over a warp, all of which must be here, into `tallies[start + warp]`."""
    for distance in (16, 8, 4, 2, 1):
        text = f"{{ .reg .b32 x; shfl.sync.bfly.b32 x, $1, {distance}, 31, -1; {instruction} $0, $1, x; }}"
        (value,) = ptx(builder, text, [I32], value)
    with builder.if_then(builder.icmp_unsigned("==", builder.and_(thread, I64(31)), I64(0))):
        builder.store(
            value, builder.gep(tallies, [builder.add(start, builder.lshr(thread, I64(5)))])
        )


def _publish(
    operation: str, builder: Any, tallies: Any, number: Any, thread: Any, target: Any
) -> None:
    """One thread combines the warps' parts of a tally, and updates `target` unless that gives 0."""
    turn = builder.urem(builder.mul(number, I64(33)), I64(32 * WARPS))  # spread over the warps
    with builder.if_then(builder.icmp_unsigned("==", thread, turn)):
        own, total = builder.gep(tallies, [builder.mul(number, I64(WARPS))]), I32(0)
        for part in (builder.load(builder.gep(own, [I64(warp)])) for warp in range(WARPS)):
            larger = builder.select(builder.icmp_signed(">", part, total), part, total)
            total = builder.add(total, part) if operation == "add" else larger
        with builder.if_then(builder.icmp_signed("!=", total, I32(0))):
            builder.atomic_rmw(
                operation, target, builder.zext(total, target.type.pointee), "monotonic"
            )


def _statement(text: str) -> Any:
    return define(lambda builder: ptx(builder, text, []))


def _inner_loops(*fields: Any) -> list[Any]:
    tile = BlockTile(*fields)
    sums = types.UniTuple(getattr(types, tile.sum_dtype), microkernel.count_of_sums(tile))
    return [
        define(lambda builder: microkernel.sum_type(tile)(None), sums),
        define(partial(microkernel.multiply, tile), 0),
        define(partial(microkernel.spill, tile)),
        *(define(partial(microkernel.chunk_address, panel), types.int32) for panel in tile.panels),
    ]


_INSTRUCTIONS = {
    "mul": "mul.rn.{}",  # without .rn, the assembler would fuse it into a sum
    "fma": "fma.rn.{}",
    "sqrt": "sqrt.rn.{}",
    "fabs": "abs.{}",
    "floor": "cvt.rmi.{}.{}",
    "ceil": "cvt.rpi.{}.{}",
    "trunc": "cvt.rzi.{}.{}",
    "rint": "cvt.rni.{}.{}",
}
_NAMES = {
    **define.common(),
    **{name: define(partial(_instruction, text), 0) for name, text in _INSTRUCTIONS.items()},
    **{name: define(partial(_libdevice, name), 0) for name in LIBM},
    **{
        f"{space}_{dtype}": define(partial(emit, dtype), types.CPointer(getattr(types, dtype)))
        for space, emit in (("global", _global), ("shared", _shared))
        for dtype in set(map(in_memory, DTYPES))
    },
    "copysign": define(lambda b, size, sign: _instruction("copysign.{}", b, sign, size), 0),
    "quotient": define(partial(_narrow, "udiv"), 0),
    "remainder": define(partial(_narrow, "urem"), 0),
    "quotient_wide": define.common()["quotient"],
    "remainder_wide": define.common()["remainder"],
    "to_half": define(
        lambda b, x: ptx(b, "cvt.rn.f16.f32 $0, $1;", [I16], x, pure=True)[0], types.uint16
    ),
    "from_half": define(
        lambda b, x: ptx(b, "cvt.f32.f16 $0, $1;", [F32], x, pure=True)[0], types.float32
    ),
    "load_lanes": define(_load_lanes, lambda pointer, _: types.UniTuple(pointer.dtype, LANES)),
    "store_lanes": define(_store_lanes),
    "shared_start": define(lambda b: b.ptrtoint(_workspace(b), I64), types.int64),
    "store_shared": define(_store_shared),
    "copy_chunk": define(_copy_chunk),
    "commit_copies": _statement("cp.async.commit_group;"),
    **{f"wait_for_copies_but_{n}": _statement(f"cp.async.wait_group {n};") for n in range(3)},
    "wait_for_previous_kernel": _statement("griddepcontrol.wait;"),
    "share_sum": define(partial(_share, "add.s32")),
    "share_max": define(partial(_share, "max.s32")),
    "publish_sum": define(partial(_publish, "add")),
    "publish_max": define(partial(_publish, "max")),
    "inner_loops": _inner_loops,
    "cuda": cuda,
    "device": cuda.jit(device=True, forceinline=True),
}
globals().update(_NAMES)
__all__ = list(_NAMES)
