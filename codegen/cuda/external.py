"""Launching a user's Numba kernel on a plan's memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from symfx.graph import Variable
from symfx.ir.extent import ceil_div

from ..kernel import Kernel
from .arrays import cuda_array_interface
from .device import get_device
from .emitter import THREADS


class UserLaunch(NamedTuple):
    """A kernel that stands for a user's own."""

    kernel: Kernel

    @property
    def buffers(self) -> list[Variable]:
        """The buffers whose addresses it needs."""
        return self.kernel.buffers

    def launch(self, addresses: Mapping[Variable, int]) -> None:
        """Queue the kernel. Unless its op says otherwise, each element of its first output gets a thread."""
        from .intrinsics import cuda  # This imports Numba, which is slow.

        call = self.kernel.call
        assert call is not None
        arrays = []
        for x, buffer in zip(call.tensors, call.buffers, strict=True):
            interface = cuda_array_interface(addresses[buffer], x.static_shape, x.dtype)
            arrays.append(cuda.from_cuda_array_interface(interface, sync=False))

        op = call.op
        shapes = [array.shape for array in arrays]
        if op.kernels.launch:
            grid, block = op.kernels.launch(*shapes)
        else:
            grid = ceil_div(math.prod(shapes[op.arity]), THREADS)
            block = THREADS
        if np.all(grid):  # CUDA refuses an empty grid.
            stream = cuda.external_stream(int(get_device().stream))
            op.kernel("cuda")[grid, block, stream](*arrays)
