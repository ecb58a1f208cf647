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

ParameterKinds = Sequence[tuple[str | None, bool]]
"""Each parameter's element type (None for an integer), and whether it lies in the workspace."""


def compile_kernel(key: str, source: str, kinds: ParameterKinds) -> bytes:
    """Compile source to machine code with one symbol, `key`, which the pool's driver can call."""
    return bytes(target_machine().emit_object(optimised(key, source, kinds)))


def optimised(key: str, source: str, kinds: ParameterKinds) -> llvm.ModuleRef:
    """Build the optimised LLVM module of a kernel and its entry point."""
    module, name = _lowered(key, source, kinds)
    module.link_in(llvm.parse_assembly(_entry(key, name, kinds)))
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != key:
            symbol.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = True
    tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(target_machine(), tuning)
    builder.getModulePassManager().run(module, builder)
    return module


def _lowered(key: str, source: str, kinds: ParameterKinds) -> tuple[llvm.ModuleRef, str]:
    """Have Numba lower a kernel to LLVM, and return the module and the function's name.

    Numba does no more, since it would optimise and emit the code twice.
    """
    types = numba.types
    signature = [types.int64, types.int64]  # start and stop
    for dtype, _ in kinds:
        signature.append(types.int64 if dtype is None else types.CPointer(getattr(types, dtype)))
    flags = Flags()
    flags.error_model = "numpy"  # Checks for division by zero would stop vectorisation.
    flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = flags.no_compile = True
    function = cache.run_source(key, source)["kernel"]
    contexts = cpu_target.typing_context, cpu_target.target_context
    kernel = compile_extra(*contexts, function, tuple(signature), types.void, flags, {})
    return llvm.parse_assembly(kernel.library.get_llvm_str()), kernel.fndesc.mangled_name


def _entry(key: str, name: str, kinds: ParameterKinds) -> str:
    """Write the entry point `key(start, stop, workspace, slots, indices)`, as LLVM text.

    It calls the function `name`, with `slots[indices[i]]` as parameter i. So the driver can call
    every kernel in the same way.
    """
    module = ir.Module()
    module.triple = llvm.get_process_triple()
    pointer = WORD.as_pointer()
    entry_type = ir.FunctionType(ir.VoidType(), [WORD, WORD, WORD, pointer, pointer])
    entry = ir.Function(module, entry_type, key)
    start, stop, workspace, slots, indices = entry.args
    builder = ir.IRBuilder(entry.append_basic_block())

    # Numba's calling convention has places for a result and for an exception. Neither is used.
    arguments = [builder.alloca(WORD), builder.alloca(WORD), start, stop]
    for i, (dtype, in_workspace) in enumerate(kinds):
        slot = builder.load(builder.gep(indices, [WORD(i)]))
        value = builder.load(builder.gep(slots, [slot]))
        if in_workspace:
            value = builder.add(value, workspace)
        arguments.append(value if dtype is None else builder.inttoptr(value, pointer))
    kernel_type = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
    # Inlined, the kernel would lose what `begin` says about it.
    builder.call(ir.Function(module, kernel_type, name), arguments, attrs=["noinline"])
    builder.ret_void()
    return str(module)
