"""From LLVM's text to an object file."""

from __future__ import annotations

import functools

import llvmlite.binding as llvm

from .host import target_machine

_machine = functools.cache(target_machine)


def compile_kernel(key: str, source: str) -> bytes:
    """Compile a module to machine code. `key` names its entry in the cache."""
    return bytes(_machine().emit_object(optimised(source, _machine())))


def optimised(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Parse a module and tidy it. Its loops are already in order, so that takes few passes."""
    module = llvm.parse_assembly(source)
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module
