"""Random operators. Their values are symfx's own, with PyTorch's laws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from symfx import ops
from symfx.graph import Variable
from symfx.tensor import random
from symfx.tensor.random import RandomStreams
from symfx.torch.operators.table import Extent, RuleTable

table = RuleTable()

Size = Sequence[Extent]


@table("dropout")
def dropout(x: Variable, p: float, is_training: bool, *, rng: RandomStreams) -> Variable:
    """Dropout as PyTorch has it, where `p` may be 1."""
    if is_training and p == 1:
        return x * 0
    return random.dropout(x, p, rng, active=is_training) if is_training else x


@table("native_dropout")
def _dropout_and_mask(
    x: Variable, p: float, train: bool | None, *, rng: RandomStreams
) -> list[Variable]:
    factors = dropout(ops.ones_like(x), p, train is not False, rng=rng)
    return [x * factors, factors > 0]


@table("bernoulli.p bernoulli.Tensor")
def _bernoulli_like(x: Variable, p: Any, *, rng: RandomStreams) -> Variable:
    return rng.binomial(x.shape, p=p, dtype=x.dtype)


@table("bernoulli")
def _bernoulli(p: Variable, *, rng: RandomStreams) -> Variable:
    return _bernoulli_like(p, p, rng=rng)


@table("rand rand.generator")
def _rand(size: Size, *, dtype: str, rng: RandomStreams) -> Variable:
    return rng.uniform(size, dtype=dtype)


@table("rand_like uniform")
def _uniform(
    x: Variable, low: float = 0.0, high: float = 1.0, *, dtype: str, rng: RandomStreams
) -> Variable:
    return rng.uniform(x.shape, low, high, dtype=dtype)


@table("randn randn.generator")
def _randn(size: Size, *, dtype: str, rng: RandomStreams) -> Variable:
    return rng.normal(size, dtype=dtype)


@table("randn_like normal_functional")
def _normal_like(
    x: Variable, mean: float = 0.0, std: float = 1.0, *, dtype: str, rng: RandomStreams
) -> Variable:
    return rng.normal(x.shape, mean, std, dtype=dtype)


@table("normal.Tensor_Tensor normal.Tensor_float normal.float_Tensor normal.float_float")
def _normal(
    mean: Any, std: Any, size: Size | None = None, *, dtype: str, rng: RandomStreams
) -> Variable:
    """PyTorch gives its parameters a gradient of zero."""
    return ops.zero_grad(rng.normal(size, mean, std, dtype=dtype))


@table("exponential")
def _exponential(x: Variable, rate: float, *, rng: RandomStreams) -> Variable:
    """A draw of 0 is raised to the least step, since a Gumbel softmax takes its logarithm."""
    return -ops.log1p(-ops.maximum(rng.uniform(x.shape, dtype=x.dtype), 2.0**-32)) / rate


@table("randint.low")
def _randint(low: Extent, high: Extent, size: Size, *, rng: RandomStreams) -> Variable:
    if isinstance(low, int) and isinstance(high, int) and high - low > 2**32:
        raise NotImplementedError("it can draw from 2**32 integers at most")
    return rng.random_integers(size, low, high - 1)


@table("randint")
def _randint_from_zero(high: Extent, size: Size, *, rng: RandomStreams) -> Variable:
    return _randint(0, high, size, rng=rng)


@table("randperm")
def _randperm(n: Extent, *, rng: RandomStreams) -> Variable:
    return rng.permutation([], n)
