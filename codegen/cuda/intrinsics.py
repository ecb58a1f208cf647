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

from symfx.dtypes import DTYPES  # noqa: E402
from symfx.scalar import LIBM  # noqa: E402

from ..intrinsics import Definer, call, is_single  # noqa: E402

define = Definer(intrinsic, types)
GLOBAL, SHARED = 1, 3  # address spaces


def _instruction(text: str, builder: Any, *args: Any) -> Any:
    """One PTX instruction on floats. "{}" in its name stands for their type."""
    kind, letter = ("f32", "f") if is_single(args[0]) else ("f64", "d")
    registers = ", ".join(f"${i}" for i in range(len(args) + 1))
    signature = ir.FunctionType(args[0].type, [arg.type for arg in args])
    constraints = ",".join([f"={letter}", *letter * len(args)])
    return builder.asm(
        signature, f"{text.replace('{}', kind)} {registers};", constraints, args, False
    )


def _libdevice(name: str, builder: Any, *args: Any) -> Any:
    return call(builder, f"__nv_{name}{'f' * is_single(args[0])}", args[0].type, *args)


def _element(dtype: str) -> Any:
    floats = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
    return floats.get(dtype) or ir.IntType(8 * np.dtype(dtype).itemsize)


def _global(dtype: str, builder: Any, address: Any) -> Any:
    pointer = builder.inttoptr(address, _element(dtype).as_pointer(GLOBAL))
    return builder.addrspacecast(pointer, _element(dtype).as_pointer())


def _shared(dtype: str, builder: Any, offset: Any) -> Any:
    memory = builder.module.globals.get("workspace")
    if memory is None:
        memory = ir.GlobalVariable(
            builder.module, ir.ArrayType(ir.IntType(8), 0), "workspace", SHARED
        )
        memory.align = 16
    start = builder.addrspacecast(
        builder.bitcast(memory, ir.IntType(8).as_pointer(SHARED)), ir.IntType(8).as_pointer()
    )
    return builder.bitcast(builder.gep(start, [offset]), _element(dtype).as_pointer())


def _across_warp(instruction: str, builder: Any, value: Any) -> Any:
    """Combine an int32 over the 32 lanes, all of which must be here."""
    steps = "".join(
        f"shfl.sync.bfly.b32 other, $0, {distance}, 31, -1; {instruction} $0, $0, other; "
        for distance in (16, 8, 4, 2, 1)
    )
    text = f"{{ .reg .b32 other; mov.b32 $0, $1; {steps}}}"
    return builder.asm(ir.FunctionType(value.type, [value.type]), text, "=r,r", [value], True)


def _atomic(operation: str, builder: Any, pointer: Any, value: Any) -> None:
    builder.atomic_rmw(operation, pointer, builder.zext(value, pointer.type.pointee), "monotonic")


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
        for dtype in DTYPES[1:]
    },
    "copysign": define(lambda b, size, sign: _instruction("copysign.{}", b, sign, size), 0),
    "warp_sum": define(partial(_across_warp, "add.s32"), 0),
    "warp_max": define(partial(_across_warp, "max.s32"), 0),
    "atomic_add": define(partial(_atomic, "add")),
    "atomic_max": define(partial(_atomic, "max")),
    "cuda": cuda,
    "device": cuda.jit(device=True, forceinline=True),
}
globals().update(_NAMES)
__all__ = list(_NAMES)
