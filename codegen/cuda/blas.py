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


class Library:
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
def _library() -> Library | None:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return Library(ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path))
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


class Matrix(NamedTuple):
    buffer: Variable
    transposed: bool
    pitch: int


class Gemm(NamedTuple):
    kernel: Kernel
    left: Matrix
    right: Matrix

    def launch(self, addresses: Mapping[Variable, int]) -> None:
        """cuBLAS is column-major, so it computes the transpose."""
        library, anchor, (store,) = _library(), self.kernel.anchor, self.kernel.stores
        assert library is not None and anchor is not None
        m, n, k = map(extent, (*self.kernel.axes, *anchor.loops))
        one, zero = (np.array(x, anchor.dtype) for x in (1, 0))
        a, b, c = (
            (ctypes.c_void_p(addresses[x.buffer]), DATA_TYPES[x.buffer.dtype], x.pitch)
            for x in (self.right, self.left, Matrix(store.buffer, False, n))
        )
        flips, compute = (self.right.transposed, self.left.transposed), COMPUTE_TYPES[anchor.dtype]
        product = *flips, n, m, k, one.ctypes, *a, *b, zero.ctypes, *c, compute, -1
        library.call("cublasGemmEx", library.handle, *product)


def _matrix(value: Scalar, down: Scalar, across: Scalar) -> Matrix | None:
    if not isinstance(value, Load):
        return None
    index = Index.of(value.address)
    if index.offset or index.terms.keys() != {down, across}:
        return None
    if index.terms[across] == 1 and index.terms[down] >= extent(across):
        return Matrix(value.buffer, False, index.terms[down])
    if index.terms[down] == 1 and index.terms[across] >= extent(down):
        return Matrix(value.buffer, True, index.terms[across])
    return None


def gemm_of(kernel: Kernel) -> Gemm | None:
    anchor = kernel.anchor
    if (
        not isinstance(anchor, Matmul)
        or not kernel.sealed
        or kernel.gate is not None
        or len(kernel.stores) != 1
    ):
        return None
    (row, column), (term,) = kernel.axes, anchor.loops
    left, right = _matrix(anchor.lhs, row, term), _matrix(anchor.rhs, term, column)
    return Gemm(kernel, left, right) if left and right else None
