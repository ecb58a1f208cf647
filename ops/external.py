"""Hand-written Numba kernels as ops. They run among a call's own kernels, on its device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, TensorType, Variable, as_variable
from symfx.util.dtypes import Array

from .base import Primitive
from .shapes import known_extents
from .views import Contiguous

__all__ = ["External", "NumbaKernel"]


@dataclass(frozen=True, eq=False)
class NumbaKernel:
    """An op from kernels that are called as `kernel(*inputs, *outputs)`, on arrays in C order.

    `outputs(*inputs)` gives a tensor, or a list of them, with the dtype and shape of each output.
    `cpu` is a `numba.njit` function, and `cuda` a `numba.cuda.jit` kernel. For that,
    `launch(*shapes)` gives the grid and the block; by default there is a thread for each element of
    the first output, and a few more. `grad(*inputs, *output_grads)` gives a list of gradients.
    """

    outputs: Callable[..., Any]
    cpu: Callable[..., Any] | None = None
    cuda: Any = None
    grad: Callable[..., Any] | None = None
    launch: Callable[..., Any] | None = None

    def __call__(self, *inputs: Any) -> Any:
        variables = [as_variable(x) for x in inputs]
        models = self.outputs(*variables)
        models = models if isinstance(models, (list, tuple)) else [models]
        op = External(self, len(variables), tuple(model.dtype for model in models))
        return op(*map(Contiguous(), variables), *(model.shape for model in models))


@dataclass(frozen=True)
class External(Primitive):
    """The inputs are `arity` tensors, then the shape of each output."""

    kernels: NumbaKernel
    arity: int
    dtypes: tuple[str, ...]

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return tuple(range(self.arity, self.arity + len(self.dtypes)))

    def make_node(self, *inputs: Any) -> Apply:
        pairs = zip(self.dtypes, inputs[self.arity :], strict=True)
        return Apply(self, inputs, [TensorType(dtype, known_extents(n))() for dtype, n in pairs])

    def kernel(self, device: str) -> Any:
        if (kernel := getattr(self.kernels, device)) is None:
            raise NotImplementedError(f"{self} has no {device} kernel")
        return kernel

    def compute(self, node: Apply, *arrays: Array) -> Any:
        outputs = list(map(np.empty, arrays[self.arity :], self.dtypes))
        self.kernel("cpu")(*(np.array(x, order="C") for x in arrays[: self.arity]), *outputs)
        return outputs

    def L_op(
        self, inputs: list[Variable], outputs: list[Variable], output_grads: list[Variable]
    ) -> Sequence[Any]:
        if self.kernels.grad is None:
            raise NotImplementedError(f"{self} has no grad, so it cannot be differentiated")
        return [*self.kernels.grad(*inputs[: self.arity], *output_grads), *[None] * len(outputs)]

    def __str__(self) -> str:
        return f"NumbaKernel{{{getattr(self.kernels.cpu or self.kernels.cuda, '__name__', '')}}}"
