"""Hand-written Numba kernels as ops. They run among a call's own kernels, on its device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symfx.graph import Apply, TensorLike, TensorType, Variable, as_variable
from symfx.util.dtypes import Array

from .base import Gradients, Primitive
from .shapes import known_extents
from .views import Contiguous

__all__ = ["External", "NumbaKernel"]


@dataclass(frozen=True, eq=False)
class NumbaKernel:
    """An op from kernels that are called as `kernel(*inputs, *outputs)`, on arrays in C order.

    `outputs(*inputs)` gives a tensor, or a list of them, with the dtype and shape of each output.
    `cpu` is a `numba.njit` function, and `cuda` a `numba.cuda.jit` kernel. For that,
    `launch(*shapes)` gives the launch grid and the block; by default there is a thread for each
    element of the first output, and a few more. `grad(*inputs, *output_grads)` gives a list of
    gradients.
    """

    outputs: Callable[..., Variable | Sequence[Variable]]
    cpu: Callable[..., object] | None = None
    cuda: Any = None
    grad: Callable[..., Gradients] | None = None
    launch: Callable[..., Any] | None = None

    def __call__(self, *inputs: TensorLike) -> Any:
        """Apply the kernels, and return their output, or a list of them if there are several."""
        variables = [as_variable(x) for x in inputs]
        given = self.outputs(*variables)
        models = given if isinstance(given, Sequence) else [given]
        op = External(self, len(variables), tuple(model.dtype for model in models))
        return op(*map(Contiguous(), variables), *(model.shape for model in models))


@dataclass(frozen=True)
class External(Primitive):
    """Runs a `NumbaKernel`. The inputs are `arity` tensors, then each output's shape."""

    kernels: NumbaKernel
    arity: int
    dtypes: tuple[str, ...]

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        return tuple(range(self.arity, self.arity + len(self.dtypes)))

    def make_node(self, *inputs: Variable) -> Apply:
        pairs = zip(self.dtypes, inputs[self.arity :], strict=True)
        outputs = [TensorType(dtype, known_extents(shape))() for dtype, shape in pairs]
        return Apply(self, inputs, outputs)

    def kernel(self, device: str) -> Any:
        """The user's kernel for the device "cpu" or "cuda"."""
        kernel = getattr(self.kernels, device)
        if kernel is None:
            raise NotImplementedError(f"{self} has no {device} kernel")
        return kernel

    def compute(self, node: Apply, *arrays: Array) -> list[Array]:
        outputs = list(map(np.empty, arrays[self.arity :], self.dtypes))
        self.kernel("cpu")(*(np.array(x, order="C") for x in arrays[: self.arity]), *outputs)
        return outputs

    def L_op(
        self, inputs: list[Variable], outputs: list[Variable], output_grads: list[Variable]
    ) -> Gradients:
        if self.kernels.grad is None:
            raise NotImplementedError(f"{self} has no grad, so it cannot be differentiated")
        return [*self.kernels.grad(*inputs[: self.arity], *output_grads), *[None] * len(outputs)]

    def __str__(self) -> str:
        return f"NumbaKernel{{{getattr(self.kernels.cpu or self.kernels.cuda, '__name__', '')}}}"
