"""Large products of plain matrices, by cuBLAS."""

from __future__ import annotations

import ctypes
import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from symfx import ops
from symfx.graph import Apply, Variable, operands, producer
from symfx.ir.index import Index, Load, Matmul, extent
from symfx.ir.scalar import Scalar
from symfx.util.dtypes import HALF

from ..errors import DeviceError
from ..kernel import Kernel
from .device import DeviceArray, get_device

LARGE = 2**30  # multiply-adds, from which the library's speed outweighs fusing the effects
WORKSPACE = 32 << 20  # cuBLAS may not allocate while a graph is captured
DATA_TYPES = {"float32": 0, "float64": 1, HALF: 2}  # cudaDataType
COMPUTE_TYPES = {"float32": 68, "float64": 70}  # without TF32


class Cublas:
    def __init__(self, library: Any) -> None:
        self.library, self.handle = library, ctypes.c_void_p()
        self.workspace = DeviceArray([WORKSPACE], "uint8")
        self.call("cublasCreate_v2", ctypes.byref(self.handle))
        self.call("cublasSetStream_v2", self.handle, ctypes.c_void_p(int(get_device().stream)))
        workspace = ctypes.c_void_p(self.workspace.address), ctypes.c_size_t(WORKSPACE)
        self.call("cublasSetWorkspace_v2", self.handle, *workspace)

    def call(self, name: str, *args: Any) -> None:
        if status := getattr(self.library, name)(*args):
            raise DeviceError(f"{name} failed with status {status}")


@functools.cache
def _library() -> Cublas | None:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return Cublas(ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path))
    except (DynamicLibNotFoundError, OSError):
        message = "cuBLAS would run this large product faster: pip install 'symfx[cublas]'"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None


def suits(node: Apply) -> bool:
    """Whether to keep a product's kernel free of other effects, so that `gemm_of` may take it."""
    op, y = node.op, node.outputs[0]
    if (
        not isinstance(op, ops.Dot)
        or y.ndim != 2
        or math.prod(y.static_shape) * op.terms(node) < LARGE
    ):
        return False
    if isinstance(op, ops.CodeDot) and op.how.flush_every < op.terms(node):
        return False
    sources = (
        operands(x)[0] if isinstance(producer(x), ops.DimShuffle) else x for x in node.inputs
    )
    plain = not any(
        isinstance(view := producer(x), ops.Primitive) and view.is_view for x in sources
    )
    return plain and _library() is not None


class GemmOperand(NamedTuple):
    buffer: Variable
    transposed: bool
    pitch: int


class Gemm(NamedTuple):
    kernel: Kernel
    left: GemmOperand
    right: GemmOperand

    def launch(self, addresses: Mapping[Variable, int]) -> None:
        """cuBLAS is column-major, so it computes the transpose."""
        library, main_reduction, (store,) = (
            _library(),
            self.kernel.main_reduction,
            self.kernel.stores,
        )
        assert library is not None and main_reduction is not None
        m, n, k = map(extent, (*self.kernel.axes, *main_reduction.loops))
        one, zero = (np.array(x, main_reduction.dtype) for x in (1, 0))
        a, b, c = (
            (ctypes.c_void_p(addresses[x.buffer]), DATA_TYPES[x.buffer.dtype], x.pitch)
            for x in (self.right, self.left, GemmOperand(store.buffer, False, n))
        )
        flips, compute = (
            (self.right.transposed, self.left.transposed),
            COMPUTE_TYPES[main_reduction.dtype],
        )
        product = *flips, n, m, k, one.ctypes, *a, *b, zero.ctypes, *c, compute, -1
        library.call("cublasGemmEx", library.handle, *product)


def _matrix(value: Scalar, down: Scalar, across: Scalar) -> GemmOperand | None:
    if not isinstance(value, Load):
        return None
    index = Index.of(value.address)
    if index.offset or index.terms.keys() != {down, across}:
        return None
    if index.terms[across] == 1 and index.terms[down] >= extent(across):
        return GemmOperand(value.buffer, False, index.terms[down])
    if index.terms[down] == 1 and index.terms[across] >= extent(down):
        return GemmOperand(value.buffer, True, index.terms[across])
    return None


def gemm_of(kernel: Kernel) -> Gemm | None:
    main_reduction = kernel.main_reduction
    if (
        not isinstance(main_reduction, Matmul)
        or not kernel.no_epilogue
        or kernel.gate is not None
        or len(kernel.stores) != 1
    ):
        return None
    (row, column), (term,) = kernel.axes, main_reduction.loops
    left, right = _matrix(main_reduction.lhs, row, term), _matrix(main_reduction.rhs, term, column)
    return Gemm(kernel, left, right) if left and right else None
