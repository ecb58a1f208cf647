"""Print the innermost loop of each register tile, as compiled for another processor.

python -m tools.assembly x86_64-unknown-linux-gnu znver5 +avx,+avx512bw,+avx512vnni,+avx512bf16
"""

import json
import re
import sys

import llvmlite.binding as llvm

from symfx import codegen
from symfx.codegen.cpu import compiler, host, microkernel, tiles
from symfx.codegen.cpu.llvm.translation import routine_module


def busiest_loop(assembly):
    """The instructions of the longest basic block that jumps back to its own start."""
    blocks = re.split(r"^(\.?LBB\w+):.*\n", assembly, flags=re.M)
    loops = [
        re.findall(r"^\t(?:{vex}\t)?(\w.*)", block[: block.index(label)], re.M)
        for label, block in zip(blocks[1::2], blocks[2::2], strict=True)
        if label in block
    ]
    return max(loops, key=len)


def main(triple, name, features=""):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple = lambda: triple
    host.processor = lambda: (name, features)
    machine = llvm.Target.from_triple(triple).create_target_machine(name, features)
    loops = {}
    for instruction in ["float32", *(own.name for own in codegen.matmul_instructions("cpu"))]:
        packing = tiles.packing_for(instruction)
        routine = microkernel.multiply(packing, tiles.tile_for(packing, None), packing.total, False)
        module = compiler.optimised(routine_module(routine), machine)
        loops[instruction] = busiest_loop(machine.emit_assembly(module))
    print(json.dumps(loops, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
