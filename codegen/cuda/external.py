"""Launching a user's Numba kernel on a plan's memory."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from symfx.graph import Variable
from symfx.ir.extent import ceil_div

from ..kernel import Kernel
from .device import get_device
from .emitter import THREADS


class UserLaunch(NamedTuple):
    kernel: Kernel

    def launch(self, addresses: Mapping[Variable, int]) -> None:
        from .intrinsics import cuda  # type: ignore[attr-defined]

        assert self.kernel.call is not None
        op, tensors, buffers = self.kernel.call
        arrays = []
        for x, buffer in zip(tensors, buffers, strict=True):
            layout = dict(shape=tuple(map(int, x.static_shape)), typestr=np.dtype(x.dtype).str)
            interface = dict(layout, data=(addresses[buffer], False), version=3)
            arrays.append(cuda.from_cuda_array_interface(interface, sync=False))
        shapes = [array.shape for array in arrays]
        default = ceil_div(math.prod(shapes[op.arity]), THREADS), THREADS
        grid, block = op.kernels.launch(*shapes) if op.kernels.launch else default
        if np.all(grid):
            op.kernel("cuda")[grid, block, cuda.external_stream(int(get_device().stream))](*arrays)
