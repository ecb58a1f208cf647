"""Everything that a generated CUDA kernel can name."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 needs the name, which NumPy 2.5 removed.
    vars(np)["row_stack"] = np.vstack

from llvmlite import ir  # noqa: E402
from numba import cuda as cuda  # noqa: E402
from numba.cuda import types  # noqa: E402
from numba.cuda.extending import intrinsic  # noqa: E402

from symfx.ir.scalar import LIBM  # noqa: E402
from symfx.util.dtypes import DTYPES, in_memory  # noqa: E402

from . import microkernel  # noqa: E402
from .definer import LIKE_FIRST, IntrinsicDefiner, c_name, call, float_suffix  # noqa: E402
from .emitter import LANES, WARP, WARPS  # noqa: E402
from .microkernel import F32, F64, I16, I32, I64, instruction, ptx  # noqa: E402
from .tiles import CHUNK_BYTES, BlockTile  # noqa: E402

define = IntrinsicDefiner(intrinsic, types)
GLOBAL, SHARED = 1, 3  # address spaces
I8 = ir.IntType(8)
GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
"""The fraction of the golden ratio, in 64 bits."""


def _float_instruction(
    name: str, builder: ir.IRBuilder, x: ir.Value, *others: ir.Value
) -> ir.Value:
    """Emit one PTX instruction on floats. "{}" in its name stands for their type."""
    return instruction(builder, name.replace("{}", float_suffix(x)), x.type, x, *others)


def _copysign(builder: ir.IRBuilder, size: ir.Value, sign: ir.Value) -> ir.Value:
    return _float_instruction("copysign.{}", builder, sign, size)  # PTX takes the sign first.


def _round_to_half(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return instruction(builder, "cvt.f32.f16", F32, instruction(builder, "cvt.rn.f16.f32", I16, x))


def _libdevice(name: str, builder: ir.IRBuilder, x: ir.Value, *others: ir.Value) -> ir.Value:
    """Call a function of NVIDIA's math library."""
    return call(builder, f"__nv_{c_name(name, x)}", x.type, x, *others)


def _element(dtype: str) -> ir.Type:
    floats = {"float32": F32, "float64": F64}
    return floats.get(dtype) or ir.IntType(8 * np.dtype(dtype).itemsize)


def _global(dtype: str, builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Turn an integer into a pointer, which the compiler knows to be to global memory."""
    pointer = builder.inttoptr(address, _element(dtype).as_pointer(GLOBAL))
    return builder.addrspacecast(pointer, _element(dtype).as_pointer())


def _workspace(builder: ir.IRBuilder) -> ir.Value:
    """The start of the block's shared memory, whose size each launch gives."""
    memory = builder.module.globals.get("workspace")
    if memory is None:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(I8, 0), "workspace", SHARED)
        memory.align = 128
    return builder.bitcast(memory, I8.as_pointer(SHARED))


def _shared(dtype: str, builder: ir.IRBuilder, offset: ir.Value) -> ir.Value:
    """Turn an offset in bytes into a pointer to shared memory."""
    start = builder.addrspacecast(_workspace(builder), I8.as_pointer())
    return builder.bitcast(builder.gep(start, [offset]), _element(dtype).as_pointer())


def _lanes_at(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> tuple[ir.Value, int]:
    """A pointer to the vector that starts at `pointer[index]`, and its alignment."""
    element = pointer.type.pointee
    size = element.width // 8 if isinstance(element, ir.IntType) else {F32: 4, F64: 8}[element]
    vector = ir.VectorType(element, LANES).as_pointer()
    return builder.bitcast(builder.gep(pointer, [index]), vector), min(CHUNK_BYTES, LANES * size)


def _load_lanes(builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value) -> ir.Value:
    """Load a vector at once, as a tuple."""
    source, align = _lanes_at(builder, pointer, index)
    vector = builder.load(source, align=align)
    values = ir.ArrayType(pointer.type.pointee, LANES)(None)
    for lane in range(LANES):
        values = builder.insert_value(values, builder.extract_element(vector, I32(lane)), lane)
    return values


def _store_lanes(
    builder: ir.IRBuilder, pointer: ir.Value, index: ir.Value, *values: ir.Value
) -> None:
    """Store the lanes of a vector at once."""
    target, align = _lanes_at(builder, pointer, index)
    vector = target.type.pointee(None)
    for lane, value in enumerate(values):
        vector = builder.insert_element(vector, value, I32(lane))
    builder.store(vector, target, align=align)


def _copy_chunk(
    builder: ir.IRBuilder, target: ir.Value, pointer: ir.Value, index: ir.Value, size: ir.Value
) -> None:
    """Start to copy `size` bytes to shared memory, and to fill the rest of the chunk with zeros."""
    source = builder.gep(pointer, [index])
    source = builder.addrspacecast(source, pointer.type.pointee.as_pointer(GLOBAL))
    operands = target, builder.ptrtoint(source, I64), builder.trunc(size, I32)
    ptx(builder, f"cp.async.cg.shared.global [$0], [$1], {CHUNK_BYTES}, $2;", [], *operands)


def _store_shared(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    kind = {I16: "b16", F32: "f32", F64: "f64"}[value.type]
    ptx(builder, f"st.shared.{kind} [$0], $1;", [], builder.trunc(address, I32), value)


def _copy_chunk_now(
    builder: ir.IRBuilder, target: ir.Value, pointer: ir.Value, index: ir.Value, size: ir.Value
) -> None:
    """Copy a chunk to shared memory through registers; or if `size` is 0, fill it with zeros."""
    kind = ir.VectorType(I32, CHUNK_BYTES // 4)
    chunk = builder.load(
        builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer()), align=CHUNK_BYTES
    )
    chunk = builder.select(builder.icmp_signed(">", size, I64(0)), chunk, kind(None))
    words = [builder.extract_element(chunk, I32(i)) for i in range(kind.count)]
    ptx(builder, "st.shared.v4.b32 [$0], {$1, $2, $3, $4};", [], target, *words)


def _from_later_thread(builder: ir.IRBuilder, value: ir.Value, distance: ir.Value) -> ir.Value:
    """The value of the thread that comes `distance` later in the warp, all of which must be here."""
    bits = builder.bitcast(value, {F32: I32, F64: I64}.get(value.type, value.type))
    whole = builder.zext(bits, I64)
    text = f"shfl.sync.down.b32 $0, $1, $2, {WARP - 1}, -1;"
    moved = I64(0)
    for shift in range(0, bits.type.width, 32):
        word = builder.trunc(builder.lshr(whole, I64(shift)), I32)
        (word,) = ptx(builder, text, [I32], word, builder.trunc(distance, I32))
        moved = builder.or_(moved, builder.shl(builder.zext(word, I64), I64(shift)))
    return builder.bitcast(builder.trunc(moved, bits.type), value.type)


def _ballot(builder: ir.IRBuilder, condition: ir.Value) -> ir.Value:
    """A bit for each thread of the warp, which is set if its `condition` holds."""
    text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; }"
    (votes,) = ptx(builder, text, [I32], builder.zext(condition, I32))
    return builder.zext(votes, I64)


def _lowest_bit(builder: ir.IRBuilder, votes: ir.Value) -> ir.Value:
    """The place of the lowest bit that is set, among 32."""
    reversed_votes = instruction(builder, "brev.b32", I32, builder.trunc(votes, I32))
    return builder.zext(instruction(builder, "clz.b32", I32, reversed_votes), I64)


def _hashed(builder: ir.IRBuilder, key: ir.Value, count: ir.Value) -> ir.Value:
    """A number below `count`, over which evenly spaced keys spread evenly: Fibonacci hashing."""
    mixed = builder.lshr(builder.mul(key, I64(GOLDEN_RATIO)), I64(32))
    return builder.lshr(builder.mul(mixed, count), I64(32))


def _device(function: Any) -> Any:
    """Make a device function that is always inlined. `cuda.jit` would open a context to do so."""

    def resolve(typing: Any, *args: Any) -> Any:
        signature = types.none(*map(types.unliteral, args))

        def lower(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
            values = [builder.extract_value(arguments[0], i) for i in range(len(args))]
            compiled = context.compile_subroutine(builder, function, signature)
            body = compiled.library.get_function(compiled.fndesc.mangled_name)
            body.attributes.add("alwaysinline")
            return context.call_internal(builder, compiled.fndesc, signature, values)

        return types.none(types.StarArgTuple.from_types(signature.args)), lower

    return intrinsic(resolve)


def _in_32_bits(name: str, builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
    """Divide in 32 bits, which is several times faster than in 64."""
    return builder.zext(getattr(builder, name)(*(builder.trunc(x, I32) for x in args)), I64)


def _share(combine: str, builder: ir.IRBuilder, *args: ir.Value) -> None:
    """Combine an int32 over a warp, all of which must be here, into `parts[start + warp]`."""
    parts, start, thread, value = args
    for distance in (16, 8, 4, 2, 1):
        exchange = f"shfl.sync.bfly.b32 x, $1, {distance}, 31, -1;"
        (value,) = ptx(builder, f"{{ .reg .b32 x; {exchange} {combine} $0, $1, x; }}", [I32], value)
    lane = builder.and_(thread, I64(WARP - 1))
    with builder.if_then(builder.icmp_unsigned("==", lane, I64(0))):
        warp = builder.lshr(thread, I64(WARP.bit_length() - 1))
        builder.store(value, builder.gep(parts, [builder.add(start, warp)]))


def _publish(operation: str, builder: ir.IRBuilder, *args: ir.Value) -> None:
    """Let one thread combine the warps' parts of a side reduction, and update `target`.

    A result of 0 would change nothing, and so costs no atomic.
    """
    parts, number, thread, target = args
    # Successive side reductions go to threads of different warps.
    turn = builder.urem(builder.mul(number, I64(WARP + 1)), I64(WARP * WARPS))
    with builder.if_then(builder.icmp_unsigned("==", thread, turn)):
        own = builder.gep(parts, [builder.mul(number, I64(WARPS))])
        total = I32(0)
        for warp in range(WARPS):
            part = builder.load(builder.gep(own, [I64(warp)]))
            if operation == "add":
                total = builder.add(total, part)
            else:
                total = builder.select(builder.icmp_signed(">", part, total), part, total)
        with builder.if_then(builder.icmp_signed("!=", total, I32(0))):
            wide = builder.zext(total, target.type.pointee)
            builder.atomic_rmw(operation, target, wide, "monotonic")


def _statement(text: str) -> Any:
    """Define an intrinsic that is one line of PTX, without arguments or a result."""
    return define(lambda builder: ptx(builder, text, []))


def _inner_loops(*fields: Any) -> list[Any]:
    """Define a tile's `zeros`, `multiply` and `spill`, and the address of a chunk in each panel."""
    tile = BlockTile(*fields)
    sums = types.UniTuple(getattr(types, tile.sum_dtype), microkernel.count_of_sums(tile))
    return [
        define(lambda builder: microkernel.sum_type(tile)(None), sums),
        define(partial(microkernel.multiply, tile), LIKE_FIRST),
        define(partial(microkernel.spill, tile)),
        *(define(partial(microkernel.chunk_address, panel), types.int32) for panel in tile.panels),
    ]


def _pointers() -> dict[str, Any]:
    """Define `global_float32`, `shared_float32` and the like, for every dtype in memory."""
    names = {}
    for dtype in set(map(in_memory, DTYPES)):
        pointer = types.CPointer(getattr(types, dtype))
        names[f"global_{dtype}"] = define(partial(_global, dtype), pointer)
        names[f"shared_{dtype}"] = define(partial(_shared, dtype), pointer)
    return names


_INSTRUCTIONS = {
    "mul": "mul.rn.{}",  # Without .rn, the assembler would fuse it into a sum.
    "fma": "fma.rn.{}",
    "sqrt": "sqrt.rn.{}",
    "fabs": "abs.{}",
    "floor": "cvt.rmi.{}.{}",
    "ceil": "cvt.rpi.{}.{}",
    "trunc": "cvt.rzi.{}.{}",
    "rint": "cvt.rni.{}.{}",
}
_COMMON = define.common()
_NAMES = {
    **_COMMON,
    **{
        name: define(partial(_float_instruction, x), LIKE_FIRST)
        for name, x in _INSTRUCTIONS.items()
    },
    **{name: define(partial(_libdevice, name), LIKE_FIRST) for name in LIBM},
    **_pointers(),
    "copysign": define(_copysign, LIKE_FIRST),
    "quotient": define(partial(_in_32_bits, "udiv"), LIKE_FIRST),
    "remainder": define(partial(_in_32_bits, "urem"), LIKE_FIRST),
    "quotient_wide": _COMMON["quotient"],
    "remainder_wide": _COMMON["remainder"],
    "to_half": define(lambda b, x: instruction(b, "cvt.rn.f16.f32", I16, x), types.uint16),
    "from_half": define(lambda b, x: instruction(b, "cvt.f32.f16", F32, x), types.float32),
    "round_to_half": define(_round_to_half, LIKE_FIRST),
    "load_lanes": define(_load_lanes, lambda pointer, _: types.UniTuple(pointer.dtype, LANES)),
    "store_lanes": define(_store_lanes),
    "shared_start": define(lambda b: b.ptrtoint(_workspace(b), I64), types.int64),
    "store_shared": define(_store_shared),
    "copy_chunk": define(_copy_chunk),
    "copy_chunk_now": define(_copy_chunk_now),
    "from_later_thread": define(_from_later_thread, LIKE_FIRST),
    "ballot": define(_ballot, types.int64),
    "lowest_bit": define(_lowest_bit, types.int64),
    "hashed": define(_hashed, types.int64),
    "commit_copies": _statement("cp.async.commit_group;"),
    **{f"wait_for_copies_but_{n}": _statement(f"cp.async.wait_group {n};") for n in range(3)},
    "wait_for_previous_kernel": _statement("griddepcontrol.wait;"),
    "share_sum": define(partial(_share, "add.s32")),
    "share_max": define(partial(_share, "max.s32")),
    "publish_sum": define(partial(_publish, "add")),
    "publish_max": define(partial(_publish, "max")),
    "inner_loops": _inner_loops,
    "cuda": cuda,
    "device": _device,
}
globals().update(_NAMES)
__all__ = list(_NAMES)
