"""PyTorch's tensors as symfx's arrays and shared variables, in the same memory where that can be."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from symfx import codegen
from symfx.graph import TensorType
from symfx.graph.shared import SharedVariable
from symfx.util import dtypes
from symfx.util.dtypes import Array

SHORT_FLOATS = (torch.bfloat16, torch.float16)


def dtype_of(dtype: torch.dtype) -> str:
    """The dtype in which symfx holds one of PyTorch's. For the 16-bit floats, that is float32."""
    name = "float32" if dtype in SHORT_FLOATS else str(dtype).removeprefix("torch.")
    if name not in dtypes.DTYPES:
        raise NotImplementedError(f"symfx has no tensors of {dtype}")
    return name


def plain(tensor: torch.Tensor, on_gpu: bool = False) -> torch.Tensor:
    """A tensor in C order and in symfx's dtype, on the CPU unless `on_gpu` lets it stay on a GPU."""
    place = tensor.device if on_gpu and tensor.is_cuda else "cpu"
    return tensor.detach().to(place, getattr(torch, dtype_of(tensor.dtype))).contiguous()


def array_of(tensor: torch.Tensor, on_gpu: bool = False) -> Array:
    """The values of `plain`, which are not copied if the tensor is such already."""
    tensor = plain(tensor, on_gpu)
    array: Array = codegen.from_dlpack(tensor, "a tensor") if tensor.is_cuda else tensor.numpy()
    return array


def tensor_of(array: Array) -> torch.Tensor:
    """A tensor in the memory of an array, which may be on the GPU."""
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


def named_state(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Each parameter and each buffer, once."""
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"{name} has no value yet; initialise the module first")
        yield name, tensor


def type_of(tensor: torch.Tensor) -> TensorType:
    """The type of a tensor. An extent that export has left open is None."""
    return TensorType(dtype_of(tensor.dtype), map(fixed_value, tensor.shape))


def fixed_value(n: int | torch.SymInt) -> int | None:
    """The value of an extent, if that is the same in every call."""
    if isinstance(n, int):
        return n
    return int(n.node.expr) if n.node.expr.is_number else None


class SharedTensor(SharedVariable):
    """A shared variable that stands for a module's parameter or buffer, and follows it.

    Kernels use the tensor's own memory. Only if that has another dtype, order or device than they
    need does each call copy it.
    """

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        super().__init__(type_of(tensor), array_of(tensor), name, borrow=True)
        self.tensor = tensor
        self._memory: torch.Tensor | None = None
        self._view: Any = None
        self._is_copy = False
        self._on_gpu = False

    def follow(self, tensor: torch.Tensor, on_gpu: bool) -> None:
        """Take the tensor's present value, for kernels that run `on_gpu` or on the CPU."""
        memory = self._memory
        is_same = memory is not None and tensor is self.tensor and on_gpu == self._on_gpu
        if memory is not None and is_same and self._is_copy:
            memory.copy_(tensor.detach())
        elif memory is None or not is_same or not _is_alias(memory, tensor):
            memory = self._memory = plain(tensor, on_gpu)
            self._view = array_of(memory, on_gpu)
            self._is_copy = not _is_alias(memory, tensor)
            self.tensor = tensor
            self._on_gpu = on_gpu
        if self.buffer is self._view:
            return
        if on_gpu and not memory.is_cuda and not isinstance(self.buffer, np.ndarray):
            self.buffer.write(self._view)
        else:
            self.move(self._view, borrowed=True)

    def write_back(self) -> None:
        """See to it that the tensor has the value which a function has given the variable."""
        if self.buffer is not self._view:
            self.tensor.data.copy_(tensor_of(self.get_value()))
        elif self._is_copy:
            self.tensor.data.copy_(self._memory)

    def set_value(self, new_value: Any, borrow: bool = False) -> None:
        value = dtypes.cast_value(new_value, self.dtype, f"the new value of {self}")
        if value.shape != self.type.shape:
            raise TypeError(f"{self} is {self.type}, so it cannot take shape {value.shape}")
        self.tensor.data.copy_(torch.tensor(value))
        self.follow(self.tensor, self._on_gpu)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_memory": None, "_view": None}


def _is_alias(a: torch.Tensor, b: torch.Tensor) -> bool:
    is_alike = a.dtype == b.dtype and a.device == b.device and b.is_contiguous()
    return bool(is_alike and a.data_ptr() == b.data_ptr())
