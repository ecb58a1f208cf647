"""Functions and classes with Theano's signatures, where those are not symfx's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike

import symfx as sx
import symfx.tensor as T
from symfx import ops
from symfx.compat.flags import config
from symfx.compat.overrides import DisconnectedType as DisconnectedType
from symfx.compat.promotion import as_tensor, promoted
from symfx.graph import TensorLike, TensorType, Variable

CUT_DEVIATION = 0.87962566103423978
"""The standard deviation of a standard normal distribution that is cut at 2."""


def adapted(function: Callable[..., Any], *unused: str, **renamed: str) -> Callable[..., Any]:
    """Make `function` ignore the keywords in `unused`, and know others by their old names too.

    `renamed` maps each old name to the new one. None for such an argument stands for its default.
    """

    def call(*args: Any, **options: Any) -> Any:
        kept = {renamed.get(name, name): x for name, x in options.items() if name not in unused}
        for name in renamed.values():
            if name in kept and kept[name] is None:
                del kept[name]
        return function(*args, **kept)

    call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    call.__doc__ = function.__doc__
    return call


def several(make: Callable[..., Variable]) -> Callable[..., Any]:
    """The plural of a constructor, as `T.matrices` is that of `T.matrix`."""

    def call(*names: Any) -> Variable | list[Variable]:
        """Make several inputs, given their names, a string of one-letter names, or a count."""
        if len(names) == 1 and isinstance(names[0], int):
            names = (None,) * names[0]
        elif len(names) == 1:
            names = tuple(names[0])
        variables = [make(name) for name in names]
        return variables[0] if len(variables) == 1 else variables

    return call


def shared(
    value: Any,
    name: str | None = None,
    strict: bool = False,
    allow_downcast: bool | None = None,
    **options: Any,
) -> sx.SharedVariable:
    """Make a shared variable. `strict`, `allow_downcast` and `target` have no effect."""
    options.pop("target", None)
    return sx.shared(value, name, **options)


def constant(
    x: TensorLike, name: str | None = None, ndim: int | None = None, dtype: DTypeLike | None = None
) -> Variable:
    """Make a constant, by Theano's dtype rules unless `dtype` is given."""
    if dtype is not None:
        x = T.constant(x, name, dtype)
    return as_tensor(x, name, ndim)


def tensor(dtype: DTypeLike, broadcastable: Sequence[bool], name: str | None = None) -> Variable:
    """Make an input with this dtype and broadcast pattern."""
    return TensorType(dtype, broadcastable=broadcastable)(name)


def tensor_copy(x: Variable) -> Variable:
    """The same value as a variable of its own."""
    return x.copy()


def get_vector_length(x: TensorLike) -> int:
    """The length of a vector. It is a TypeError if that is not known yet."""
    return len(list(as_tensor(x)))


def round_(a: TensorLike, mode: str | None = None) -> Variable:
    """Round to the nearest integer. By default ties go to even, or as `install` was told."""
    default = "half_away_from_zero" if config.round_away else "half_to_even"
    return T.round(as_tensor(a), mode or default)


def iround(a: TensorLike, mode: str | None = None) -> Variable:
    """Round as `round` does, and cast to int64."""
    return round_(a, mode).astype("int64")


def stack(*tensors: Any, axis: int = 0) -> Variable:
    """Join a list of tensors along a new axis. In the old form, the tensors are the arguments."""
    if not tensors or not isinstance(tensors[0], (list, tuple)):
        return T.stack(promoted(*tensors), axis)
    items, *positional_axis = tensors
    return T.stack(promoted(*items), *(positional_axis or [axis]))


def concatenate(tensor_list: Sequence[TensorLike], axis: int = 0) -> Variable:
    """Join tensors along an axis, by Theano's dtype rules."""
    return T.concatenate(promoted(*tensor_list), axis)


def join(axis: int, *tensors: TensorLike) -> Variable:
    """Concatenate tensors, with the axis as the first argument."""
    return concatenate(tensors, axis)


def grad(
    cost: Variable | None,
    wrt: Variable | Sequence[Variable],
    consider_constant: Sequence[Variable] | None = None,
    disconnected_inputs: str = "raise",
    add_names: bool = True,
    known_grads: Any = None,
    return_disconnected: str = "zero",
    null_gradients: str = "raise",
) -> Any:
    """The gradient, as `symfx.grad` gives it.

    Unless `return_disconnected` is "zero", it is None for a variable on which the cost does not
    depend.
    """
    if known_grads is None and not isinstance(add_names, (bool, int)):
        known_grads = add_names  # `symfx.grad` has them in this place.

    def differentiate(x: Any, disconnected: str) -> Any:
        return sx.grad(cost, x, consider_constant, disconnected, known_grads=known_grads)

    def or_none(x: Variable) -> Any:
        try:
            return differentiate(x, "raise")
        except sx.DisconnectedInputError:
            differentiate(x, disconnected_inputs)  # This raises or warns, if that was asked for.
            return None

    if return_disconnected == "zero":
        return differentiate(wrt, disconnected_inputs)
    return or_none(wrt) if isinstance(wrt, Variable) else [or_none(x) for x in wrt]


def old_conv2d(
    input: TensorLike,
    filters: TensorLike,
    image_shape: Any = None,
    filter_shape: Any = None,
    *args: Any,
    **options: Any,
) -> Variable:
    """The `conv2d` of `theano.tensor.nnet.conv`. Its options for tuning have no effect."""
    tuning = ("unroll_batch", "unroll_kern", "unroll_patch", "verbose", "version")
    conv2d: Callable[..., Variable] = adapted(T.nnet.conv2d, *tuning)
    return conv2d(input, filters, image_shape, filter_shape, *args, **options)


def image_conv2d(input: TensorLike, filters: TensorLike, *args: Any, **options: Any) -> Variable:
    """The `conv2d` of `theano.tensor.signal.conv`: each of some images with each of some filters.

    Either argument may be one matrix, and then the result has no axis for it.
    """
    x = as_tensor(input)
    w = as_tensor(filters)
    batch = ops.shape_padaxis(as_tensor(x, ndim=3), 1)
    bank = ops.shape_padaxis(as_tensor(w, ndim=3), 1)

    # The first two further arguments declare shapes without channels, so they are dropped.
    options = {name: value for name, value in options.items() if "shape" not in name}
    y = T.nnet.conv2d(batch, bank, None, None, *args[2:], **options)
    return y.squeeze([axis for axis, operand in enumerate((x, w)) if operand.ndim == 2])


def convolution_class(rank: int, wrt: str | None = None) -> type:
    """Make `AbstractConv2d` or its kin. With `wrt`, "inputs" or "weights", it is an adjoint."""
    name = f"conv{rank}d" if wrt is None else f"conv{rank}d_grad_wrt_{wrt}"
    function: Callable[..., Variable] = getattr(ops, name)

    @dataclass
    class Convolution:
        """A convolution with options. An adjoint takes the missing image or window size last."""

        imshp: Any = None
        kshp: Any = None
        border_mode: Any = "valid"
        subsample: Any = None
        filter_flip: bool = True
        filter_dilation: Any = None
        num_groups: int = 1
        unshared: bool = False

        def __call__(self, a: TensorLike, b: TensorLike, size: Any = None) -> Variable:
            options = {
                "border_mode": self.border_mode,
                "subsample": self.subsample or 1,
                "filter_flip": self.filter_flip,
                "filter_dilation": self.filter_dilation or 1,
                "num_groups": self.num_groups,
            }
            if self.unshared:
                raise NotImplementedError("symfx has unshared=True only in conv2d and its adjoints")
            if wrt is None:
                return function(a, b, **options)
            shape = [None, None, *ops.as_shape(size, rank)]
            if wrt == "inputs":
                return function(b, a, shape, **options)  # Theano has the filters first.
            return function(a, b, shape, **options)

    return Convolution


class TheanoStreams(sx.RandomStreams):
    """Random streams with the further names that Theano's have."""

    @property
    def state_updates(self) -> list[tuple[sx.SharedVariable, Variable]]:
        """The same as `updates()`."""
        return self.updates()

    def binomial(self, *args: Any, **options: Any) -> Variable:
        """Count successes. `prob` is the old name of `p`."""
        result: Variable = adapted(super().binomial, prob="p")(*args, **options)
        return result


class MRG_RandomStreams(TheanoStreams):
    """Random streams with the arguments of Theano's MRG generator, but with symfx's values."""

    def __init__(self, seed: int = 12345, use_cuda: bool | None = None) -> None:
        super().__init__(seed)
        for name in ("uniform", "normal", "truncated_normal", "binomial", "multinomial"):
            setattr(self, name, _WithoutStreams(getattr(self, name)))

    def normal(
        self,
        size: Any = None,
        avg: TensorLike = 0.0,
        std: TensorLike = 1.0,
        ndim: int | None = None,
        dtype: DTypeLike | None = None,
        truncate: bool = False,
    ) -> Variable:
        """Draw from a normal distribution, which with `truncate` is cut at twice `std`."""
        if truncate:
            return super().truncated_normal(size, avg, as_tensor(std) * CUT_DEVIATION, ndim, dtype)
        return super().normal(size, avg, std, ndim, dtype)

    def choice(self, size: Any = 1, a: Any = None, *args: Any, **options: Any) -> Variable:
        """Draw elements of `a`, or by default indices along the last axis of the keyword `p`."""
        options.pop("nstreams", None)
        if a is None:
            a = options["p"].shape[-1]
        return super().choice(size, a, *args, **options)

    def multinomial_wo_replacement(
        self,
        size: TensorLike | None = None,
        n: Variable | int = 1,
        pvals: TensorLike | None = None,
        **options: Any,
    ) -> Variable:
        """Draw `n` distinct indices for each row of `pvals`. `size` has no effect."""
        return self.choice(n, replace=False, p=pvals, **options)


@dataclass
class _WithoutStreams:
    """A method that ignores the keyword `nstreams`. Unlike a closure, it can be pickled."""

    method: Callable[..., Variable]

    def __call__(self, *args: Any, nstreams: int | None = None, **options: Any) -> Variable:
        return self.method(*args, **options)


class _Symbolic(type):
    """The metaclass that decides what counts as a `TensorVariable`."""

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, Variable) and not isinstance(x, (sx.SharedVariable, sx.Constant))


class TensorVariable(metaclass=_Symbolic):
    """A class for `isinstance`. As in Theano, shared variables and constants are not of it."""


class _Patterned(type):
    """The metaclass by which Theano's `TensorType` makes symfx's, and recognises them."""

    def __call__(
        cls,
        dtype: DTypeLike,
        broadcastable: Sequence[Any] = (),
        name: str | None = None,
        **options: Any,
    ) -> TensorType:
        if "shape" in options or not all(flag in (0, 1) for flag in broadcastable):
            return TensorType(
                dtype, options.get("shape", broadcastable)
            )  # These are symfx's extents.
        return TensorType(dtype, broadcastable=broadcastable)

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, TensorType)


class TheanoTensorType(metaclass=_Patterned):
    """The type of a tensor, from a dtype and a broadcast pattern, in which 0 stands for False."""


def never(*args: Any) -> bool:
    """Answer no, when a program asks whether a library is available."""
    return False


def unavailable(name: str) -> Callable[..., Any]:
    """A function that programs can import, and that fails only if they call it."""

    def call(*args: Any, **options: Any) -> Any:
        raise NotImplementedError(f"symfx does not support theano.{name}")

    return call
