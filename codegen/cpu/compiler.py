"""From a kernel's source to an object file. Only a cache miss imports this module, and Numba."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba.core.compiler import Flags, compile_extra
from numba.core.registry import cpu_target

from .. import cache
from .host import target_machine

WORD = ir.IntType(64)


def compile_kernel(key: str, source: str, kinds: Sequence[tuple[str | None, bool]]) -> bytes:
    """Machine code with one symbol, `key`, which the pool's driver can call.

    `kinds` gives each parameter's element type (None for an integer), and whether it lies in the
    thread's workspace.
    """
    return bytes(target_machine().emit_object(optimised(key, source, kinds)))


def optimised(key: str, source: str, kinds: Sequence[tuple[str | None, bool]]) -> Any:
    """The LLVM module. Numba only lowers it, since it would optimise and emit it twice."""
    types = numba.types
    signature = (types.int64, types.int64) + tuple(
        types.int64 if dtype is None else types.CPointer(getattr(types, dtype))
        for dtype, _ in kinds
    )
    flags = Flags()
    flags.error_model = "numpy"  # checks for division by zero would stop vectorisation
    flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = flags.no_compile = True
    contexts = cpu_target.typing_context, cpu_target.target_context
    kernel = compile_extra(
        *contexts, cache.run_source(key, source)["kernel"], signature, types.void, flags, {}
    )
    module, name = llvm.parse_assembly(kernel.library.get_llvm_str()), kernel.fndesc.mangled_name
    module.link_in(llvm.parse_assembly(_entry(key, name, kinds)))
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != key:
            symbol.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization, tuning.slp_vectorization = True, False
    builder = llvm.create_pass_builder(target_machine(), tuning)
    builder.getModulePassManager().run(module, builder)
    return module


def _entry(key: str, name: str, kinds: Sequence[tuple[str | None, bool]]) -> str:
    """entry(start, stop, workspace, slots, indices) passes `slots[indices[i]]` as parameter i."""
    module, pointer = ir.Module(), WORD.as_pointer()
    module.triple = llvm.get_process_triple()
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [WORD] * 3 + [pointer] * 2), key)
    start, stop, workspace, slots, indices = entry.args
    builder = ir.IRBuilder(entry.append_basic_block())
    unused = builder.alloca(WORD)  # where Numba puts a result or an exception
    arguments = [unused, builder.alloca(WORD), start, stop]
    for i, (dtype, private) in enumerate(kinds):
        value = builder.load(builder.gep(slots, [builder.load(builder.gep(indices, [WORD(i)]))]))
        value = builder.add(value, workspace) if private else value
        arguments.append(value if dtype is None else builder.inttoptr(value, pointer))
    kind = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
    # Inlined, the kernel would lose what `begin` says about it.
    builder.call(ir.Function(module, kind, name), arguments, attrs=["noinline"])
    builder.ret_void()
    return str(module)
