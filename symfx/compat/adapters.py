"""Theano's signatures, where they are not symfx's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import symfx as sx
import symfx.tensor as T
from symfx import ops
from symfx.compat.flags import config
from symfx.compat.promotion import as_tensor, promoted
from symfx.graph import TensorType, Variable


def adapted(function: Callable[..., Any], *unused: str, **renamed: str) -> Callable[..., Any]:
    """`function`, which also takes keywords that have no effect, and others by their old names."""

    def call(*args: Any, **options: Any) -> Any:
        kept = {renamed.get(k, k): v for k, v in options.items() if k not in unused}
        return function(
            *args, **{k: v for k, v in kept.items() if v is not None or k not in renamed.values()}
        )

    call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return call


def several(make: Callable[..., Variable]) -> Callable[..., Any]:
    """As `T.matrices`, which takes names, a string of letters, or a count."""

    def call(*names: Any) -> Any:
        if len(names) == 1:
            names = (None,) * names[0] if isinstance(names[0], int) else tuple(names[0])
        return [make(name) for name in names] if len(names) != 1 else make(names[0])

    return call


def shared(
    value: Any,
    name: str | None = None,
    strict: bool = False,
    allow_downcast: Any = None,
    **options: Any,
) -> sx.SharedVariable:
    options.pop("target", None)
    return sx.shared(value, name, **options)


def constant(x: Any, name: str | None = None, ndim: int | None = None, dtype: Any = None) -> Any:
    return as_tensor(x if dtype is None else T.constant(x, name, dtype), name, ndim)


def tensor(dtype: Any, broadcastable: Sequence[bool], name: str | None = None) -> Variable:
    return TensorType(dtype, broadcastable=broadcastable)(name)


def round_(a: Any, mode: str | None = None) -> Variable:
    return T.round(a, mode or ("half_away_from_zero" if config.round_away else "half_to_even"))


def stack(*tensors: Any, axis: int = 0) -> Variable:
    """Also in the old form, with the tensors as arguments."""
    if tensors and isinstance(tensors[0], (list, tuple)):
        return T.stack(promoted(*tensors[0]), *tensors[1:] or [axis])
    return T.stack(promoted(*tensors), axis)


def concatenate(tensor_list: Sequence[Any], axis: int = 0) -> Variable:
    return T.concatenate(promoted(*tensor_list), axis)


def grad(cost: Any, wrt: Any, *args: Any, return_disconnected: str = "zero", **options: Any) -> Any:
    function = adapted(sx.grad, "add_names", "null_gradients")
    if return_disconnected == "zero":
        return function(cost, wrt, *args, **options)
    if isinstance(wrt, (list, tuple)):
        return [
            grad(cost, x, *args, return_disconnected=return_disconnected, **options) for x in wrt
        ]
    try:
        return function(cost, wrt, *args[:1], **options | {"disconnected_inputs": "raise"})
    except sx.DisconnectedInputError:
        function(cost, wrt, *args, **options)  # raises or warns, if that was asked for
        return None


def old_conv2d(
    input: Any,
    filters: Any,
    image_shape: Any = None,
    filter_shape: Any = None,
    *args: Any,
    **options: Any,
) -> Variable:
    tuning = "unroll_batch", "unroll_kern", "unroll_patch", "verbose", "version"
    return adapted(T.nnet.conv2d, *tuning)(
        input, filters, image_shape, filter_shape, *args, **options
    )


def image_conv2d(input: Any, filters: Any, *args: Any, **options: Any) -> Variable:
    """`signal.conv.conv2d`: each of one or more images with each of one or more filters."""
    x, w = as_tensor(input), as_tensor(filters)
    batch, bank = (ops.shape_padaxis(as_tensor(z, ndim=3), 1) for z in (x, w))
    y = T.nnet.conv2d(
        batch, bank, None, None, *args[2:], **{k: v for k, v in options.items() if "shape" not in k}
    )
    return y.squeeze([axis for axis, z in enumerate((x, w)) if z.ndim == 2])


def convolution_class(rank: int, part: str) -> type:
    """`AbstractConv2d` and its kin. The adjoints take the missing image or window size last."""

    @dataclass
    class Convolution:
        imshp: Any = None
        kshp: Any = None
        border_mode: Any = "valid"
        subsample: Any = None
        filter_flip: bool = True
        filter_dilation: Any = None
        num_groups: int = 1

        def __call__(self, a: Any, b: Any, size: Any = None) -> Variable:
            steps = self.subsample or 1, self.filter_flip
            options = dict(filter_dilation=self.filter_dilation or 1, num_groups=self.num_groups)
            if not part:
                return getattr(ops, f"conv{rank}d")(
                    a, b, None, None, self.border_mode, *steps, **options
                )
            shape = [None, None, *ops.as_shape(size, rank)]
            adjoint = getattr(ops, f"conv{rank}d_grad_wrt_{part}")
            pair = (b, a) if part == "inputs" else (a, b)
            return adjoint(*pair, shape, None, self.border_mode, *steps, **options)

    return Convolution


class MRG_RandomStreams(sx.RandomStreams):
    def __init__(self, seed: int = 12345, use_cuda: Any = None) -> None:
        super().__init__(seed)
        for name in ("uniform", "normal", "truncated_normal", "binomial", "multinomial"):
            setattr(self, name, _WithoutStreams(getattr(self, name)))

    @property
    def state_updates(self) -> list[Any]:
        return self.updates()

    def choice(self, size: Any = 1, a: Any = None, *args: Any, **options: Any) -> Variable:
        options.pop("nstreams", None)
        return super().choice(size, options["p"].shape[-1] if a is None else a, *args, **options)

    def multinomial_wo_replacement(
        self, size: Any = None, n: Any = 1, pvals: Any = None, **options: Any
    ) -> Variable:
        return self.choice(n, replace=False, p=pvals, **options)


@dataclass
class _WithoutStreams:
    method: Callable[..., Variable]

    def __call__(self, *args: Any, nstreams: Any = None, **options: Any) -> Variable:
        return self.method(*args, **options)


class _Symbolic(type):
    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Variable) and not isinstance(x, (sx.SharedVariable, sx.Constant))


class TensorVariable(metaclass=_Symbolic):
    """For `isinstance`. In Theano, shared variables and constants are not of this class."""


class DisconnectedType:
    """In an op's `grad`, symfx has None for no gradient."""

    def __call__(self) -> None:
        return None


def unavailable(name: str) -> Callable[..., Any]:
    """Something that programs import, and may never call."""

    def call(*args: Any, **options: Any) -> Any:
        raise NotImplementedError(f"symfx does not support theano.{name}")

    return call
