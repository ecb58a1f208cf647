"""Handing large products of plain matrices to cuBLAS."""

from __future__ import annotations

import ctypes
import functools
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from symfx import ops
from symfx.graph import Apply, Variable, toposort
from symfx.ir.index import Index, Load, Matmul, extent, loops
from symfx.ir.scalar import Scalar

from ..errors import DeviceError
from ..inlining import primitive, size
from ..kernel import Kernel
from ..lowering import Lowering, Storage
from .arrays import DeviceArray
from .device import get_device
from .toolchain import TOOLKITS, installed_toolkit

LARGE = 2**30
"""The multiply-adds from which the library's speed outweighs fusing an epilogue."""
WORKSPACE = 32 * 2**20
"""The bytes that cuBLAS is given, since it may not allocate while a graph is captured."""

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
COMPUTE_TYPES = {"float32": 68, "float64": 70}  # cublasComputeType_t, without TF32
DEFAULT_ALGORITHM = -1  # cublasGemmAlgo_t
ALLOCATION_FAILED = 3  # cublasStatus_t


class Cublas:
    """The loaded library, with a handle that works on the device's stream."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library
        self.handle = ctypes.c_void_p()
        self.workspace = DeviceArray([WORKSPACE], "uint8")
        self.call("cublasCreate_v2", ctypes.byref(self.handle))
        self.call("cublasSetStream_v2", self.handle, ctypes.c_void_p(int(get_device().stream)))
        workspace = ctypes.c_void_p(self.workspace.address)
        self.call("cublasSetWorkspace_v2", self.handle, workspace, ctypes.c_size_t(WORKSPACE))

    def call(self, name: str, *args: object) -> None:
        """Call a function of the library, and raise if it fails."""
        status = getattr(self.library, name)(*args)
        if status == ALLOCATION_FAILED:
            raise MemoryError(f"the GPU is out of memory in {name}")
        if status:
            raise DeviceError(f"{name} failed with status {status}")


@functools.cache
def _library() -> ctypes.CDLL | None:
    """Load the library, or warn once that it is missing."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (DynamicLibNotFoundError, OSError):
        extra = (installed_toolkit() or TOOLKITS[0]).cublas_extra
        message = f"cuBLAS would run this large product faster: pip install 'symfx[{extra}]'"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None


@functools.cache
def handle() -> Cublas:
    """The library's handle. Making it allocates, so the first call must come before any capture."""
    library = _library()
    assert library is not None
    return Cublas(library)


def suits(node: Apply) -> bool:
    """Whether to give a product's kernel no epilogue, so that `gemm_of` may take it."""
    op = node.op
    y = node.outputs[0]
    if not isinstance(op, ops.Dot) or size(y) * op.terms(node) < LARGE:
        return False
    if isinstance(op, ops.CodeDot) and op.how.flush_every < op.terms(node):
        return False
    if y.dtype not in COMPUTE_TYPES or node.inputs[0].dtype != node.inputs[1].dtype:
        return False
    return all(map(_is_plain, node.inputs)) and _library() is not None


def _is_plain(x: Variable) -> bool:
    """Whether `x` is one matrix with evenly spaced lines, if the tensor that it views is in C order."""
    nest, position = loops(x.static_shape)
    views = toposort([x], follow=lambda node: node.inputs if primitive(node).is_view else [])
    stored = {y for node in views if not primitive(node).is_view for y in node.outputs}
    load = Lowering(Storage(stored), []).read(x, position)
    return len(nest) == 2 and _operand(load, *nest) is not None


class GemmOperand(NamedTuple):
    """A matrix as cuBLAS takes it. `pitch` is the distance between its lines in memory."""

    buffer: Variable
    transposed: bool
    pitch: int
    offset: int = 0

    def arguments(self, addresses: Mapping[Variable, int], type: str) -> tuple[object, int, int]:
        """The pointer, the type and the leading dimension."""
        start = addresses[self.buffer] + self.offset * np.dtype(self.buffer.dtype).itemsize
        return ctypes.c_void_p(start), DATA_TYPES[type], self.pitch


class Gemm(NamedTuple):
    """A kernel that cuBLAS runs."""

    kernel: Kernel
    left: GemmOperand
    right: GemmOperand

    @property
    def buffers(self) -> list[Variable]:
        """The buffers whose addresses it needs."""
        return self.kernel.buffers

    def launch(self, addresses: Mapping[Variable, int]) -> None:
        """Queue the product. cuBLAS is column-major, so it is asked for the transpose."""
        cublas = handle()
        matmul = self.kernel.main_reduction
        assert isinstance(matmul, Matmul)
        rows, columns = map(extent, self.kernel.axes)
        (store,) = self.kernel.stores
        result = GemmOperand(store.buffer, transposed=False, pitch=columns)
        alpha = np.array(1, matmul.dtype)
        beta = np.array(0, matmul.dtype)
        cublas.call(
            "cublasGemmEx",
            cublas.handle,
            self.right.transposed,
            self.left.transposed,
            columns,
            rows,
            extent(matmul.reduction_loop),
            alpha.ctypes,
            *self.right.arguments(addresses, matmul.instruction),
            *self.left.arguments(addresses, matmul.instruction),
            beta.ctypes,
            *result.arguments(addresses, matmul.dtype),
            COMPUTE_TYPES[matmul.dtype],
            DEFAULT_ALGORITHM,
        )


def gemm_of(kernel: Kernel) -> Gemm | None:
    """The call of cuBLAS that does all that a kernel does, if there is one."""
    matmul = kernel.main_reduction
    if not isinstance(matmul, Matmul) or not kernel.no_epilogue:
        return None
    if kernel.gate is not None or len(kernel.stores) != 1:
        return None
    row, column = kernel.axes
    left = _operand(matmul.lhs, row, matmul.reduction_loop)
    right = _operand(matmul.rhs, matmul.reduction_loop, column)
    return Gemm(kernel, left, right) if left and right else None


def _operand(value: Scalar, down: Scalar, across: Scalar) -> GemmOperand | None:
    """The matrix that an expression loads as two loops go down and across it, if it only does that."""
    if not isinstance(value, Load):
        return None
    index = Index.of(value.address)
    if index.terms.keys() != {down, across}:
        return None
    if index.terms[across] == 1 and index.terms[down] >= extent(across):
        return GemmOperand(value.buffer, False, index.terms[down], index.offset)
    if index.terms[down] == 1 and index.terms[across] >= extent(down):
        return GemmOperand(value.buffer, True, index.terms[across], index.offset)
    return None
