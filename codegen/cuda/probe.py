"""The trivial kernel that shows whether CUDA works.

The kernel cache remembers that it compiled, under a key that holds the card and every package's
version. So a later process only loads and runs it.
"""

from __future__ import annotations

import numpy as np

from symfx.graph import TensorType

from ..errors import DeviceError
from ..static_graph import StaticGraph
from .executable import CudaExecutable


def run_a_kernel() -> None:
    """Compile, load and run a kernel, and raise if any of that fails."""
    x = TensorType("int32", [2])("x")
    executable = CudaExecutable(StaticGraph({x: x}, {}, [x + x], {}))
    (result,) = executable.run([np.array([1, 2], "int32")])
    if result.tolist() != [2, 4]:
        raise DeviceError(f"it doubled [1, 2] to {result.tolist()}")
