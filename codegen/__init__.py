"""The code generator: from a graph with known shapes to running kernels.

`schedule` turns the graph into kernels in the same way for every target, and lists its steps.
`emitter` prints their scalar code. The folders `cpu` and `cuda` each add templates for the loops
around that code, and an executable that binds the kernels to memory and runs them.
"""

from .cuda.toolchain import versions
from .devices import choose_device, gpu_count, hardware, visible_gpus
from .errors import DeviceError, GuardFailed
from .instructions import MatmulInstruction, matmul_instruction, matmul_instructions
from .kernel import Kernel
from .static_graph import Guard, StaticGraph
from .targets import Executable, Resizable, executable, free_memory, from_dlpack, split_k
from .threads import thread_count
from .work import KernelRecord, Stopwatch, Work, work_of

__all__ = [
    "DeviceError", "Executable", "Guard", "GuardFailed", "Kernel", "KernelRecord",
    "MatmulInstruction", "Resizable", "StaticGraph", "Stopwatch", "Work", "choose_device",
    "executable", "free_memory", "from_dlpack", "gpu_count", "hardware", "matmul_instruction",
    "matmul_instructions", "split_k", "thread_count", "versions", "visible_gpus", "work_of",
]  # fmt: skip
