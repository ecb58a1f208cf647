"""From a kernel's source to an object file. Only a cache miss imports this module, and Numba."""

from __future__ import annotations

from collections.abc import Sequence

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
    return bytes(target_machine().emit_object(module))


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
    builder.call(ir.Function(module, kind, name), arguments)
    builder.ret_void()
    return str(module)
