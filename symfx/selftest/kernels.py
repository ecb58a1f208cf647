"""A small graph for each kind of kernel, to be run on a device and by NumPy.

Inputs are whole numbers, so that sums are exact in any order and most results must be equal.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx.tensor.signal.pool import pool_2d

Tensor = sx.Variable
FLOAT32_ERROR = 1e-5
"""What sums of floats and math functions may differ by, as a share of the largest result."""


class KernelCheck(NamedTuple):
    """Builds outputs from float32 inputs of some `shapes`."""

    name: str
    build: Callable[..., Sequence[Tensor]]
    shapes: Sequence[tuple[int, ...]]
    tolerance: float = 0.0

    def run(self, device: str) -> dict[str, Any]:
        """Compare a device with NumPy, and describe the kernels that ran."""
        rng = np.random.default_rng(0)
        arrays = [rng.integers(-15, 16, shape).astype("float32") for shape in self.shapes]
        own, reference = self._function(device), self._function("numpy")
        errors = map(_error, own(*arrays), reference(*arrays))
        error = max(errors)
        instructions = sorted({record.instruction or "" for record in own.kernels()} - {""})
        summary = f"differs by {error:.1e}, of {self.tolerance:g} allowed" if error else "equal"
        if instructions:
            summary += f"; multiplies {' and '.join(instructions)}"
        return {"passed": error <= self.tolerance, "summary": summary, "instructions": instructions}

    def _function(self, device: str) -> sx.Function:
        inputs = [T.TensorType("float32", [None] * len(shape))() for shape in self.shapes]
        return sx.function(inputs, list(self.build(*inputs)), device=device)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, as a share of the largest value. A NaN makes it infinite."""
    found, expected = found.astype("float64"), expected.astype("float64")
    error = float(abs(found - expected).max() / max(abs(expected).max(), 1e-30))
    return np.inf if np.isnan(error) else error


def _rounded(x: Tensor) -> list[Tensor]:
    formats = [sx.Fixed(6, 3), *map(sx.number_format, ("float16", "fp8", "mxfp4", "nvfp4"))]
    noisy = sx.quantize(x / 7, sx.Fixed(6, 3, rounding="stochastic"), seed=0)
    return [noisy, *(sx.quantize(x / 7, format) for format in formats)]


def _products(format: sx.Format | None) -> Callable[[Tensor, Tensor], list[Tensor]]:
    """Three products of two matrices, which between them read each layout of an operand."""

    def build(a: Tensor, b: Tensor) -> list[Tensor]:
        if format is not None:
            a, b = sx.quantize(a, format), sx.quantize(b, format)
        return [a @ b, a.T @ a, b @ b.T]

    return build


def _convolved(images: Tensor, filters: Tensor) -> list[Tensor]:
    y = T.nnet.conv2d(images, filters, border_mode=1)
    pooled = pool_2d(y, (3, 3), stride=2)
    return [pooled, *sx.grad(pooled.sum(), [images, filters])]


def _looked_up(table: Tensor, rows: Tensor) -> list[Tensor]:
    found = table[rows[:, 0].astype("int64")]
    return [found, sx.grad((found * rows).sum(), table)]


def _looped(steps: Tensor) -> list[Tensor]:
    states, _ = sx.scan(lambda x, h: T.maximum(h[::-1] + x, 0), steps, T.zeros_like(steps[0]))
    return [states]


def _accumulated(a: Tensor, b: Tensor) -> list[Tensor]:
    codes = sx.Fixed(8, 0)
    return [sx.Product(codes, codes, sx.Accumulator(10))(a, b)]


_PAIR = (200, 136), (136, 264)
CHECKS = [
    KernelCheck("arithmetic", lambda x, y: [x * y + x / 4, T.maximum(x, y.T)], [(300, 300)] * 2),
    KernelCheck(
        "math functions",
        lambda x: [T.exp(x / 8), T.log(x + 16), T.tanh(x / 8), T.sqrt(abs(x)), T.erf(x / 8)],
        [(1000,)],
        FLOAT32_ERROR,
    ),
    KernelCheck("rounding", _rounded, [(64, 96)]),
    KernelCheck("softmax", lambda x: [T.nnet.softmax(x / 8)], [(600, 512)], FLOAT32_ERROR),
    KernelCheck("row and column sums", lambda x: [x.sum(0), x.sum(1)], [(4100, 68)]),
    KernelCheck("long reductions", lambda x: [x.sum(), x.max(), x.argmax()], [(300_007,)]),
    KernelCheck("running sums", lambda x: [x.cumsum(0), x.cumsum(1)], [(20, 5003)]),
    KernelCheck("an embedding's gradient", _looked_up, [(40, 72), (1500, 72)]),
    KernelCheck("convolution and pooling", _convolved, [(4, 16, 12, 12), (24, 16, 3, 3)]),
    KernelCheck("a long loop", _looped, [(700, 48)]),
    KernelCheck("a narrow accumulator", _accumulated, [(24, 100), (100, 40)]),
    KernelCheck("float32 products", _products(None), _PAIR),
    KernelCheck("a float64 product", lambda a, b: [a.astype("float64") @ b], _PAIR),
    KernelCheck("fixed-point products", _products(sx.Fixed(10, 0)), _PAIR),
    *(
        KernelCheck(f"{name} products", _products(sx.number_format(name)), _PAIR, FLOAT32_ERROR)
        for name in ("bfloat16", "int8", "fp8", "mxfp8", "nvfp4")
    ),
    KernelCheck("a long product", lambda a, b: [a.T @ b], [(8192, 40), (8192, 24)]),
    KernelCheck("large float32 products", _products(None), [(1024, 1024)] * 2),
    KernelCheck(
        "large bfloat16 products", _products(sx.number_format("bfloat16")), [(1024, 1024)] * 2
    ),
]
