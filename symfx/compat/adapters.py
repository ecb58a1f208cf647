"""Theano's signatures, where they are not symfx's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import ops
from symfx.compat.flags import config
from symfx.compat.functions import Function
from symfx.compat.promotion import as_tensor, promoted
from symfx.graph import Apply, Op, TensorType, Variable, operands, producer
from symfx.rewrite import merging, rebuild, remake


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


class FromFunction(Op):
    def __init__(self, fn: Callable[..., Any], itypes: Any, otypes: Any) -> None:
        self.fn = fn
        self.itypes, self.otypes = (
            t if isinstance(t, (list, tuple)) else [t] for t in (itypes, otypes)
        )

    def perform(self, node: Apply, inputs: list[Any], output_storage: list[list[Any]]) -> None:
        results = self.fn(*inputs)
        results = results if isinstance(results, (list, tuple)) else [results]
        for cell, result in zip(output_storage, results, strict=True):
            cell[0] = result


def as_op(itypes: Any, otypes: Any, infer_shape: Any = None) -> Callable[..., Op]:
    return lambda fn: FromFunction(fn, itypes, otypes)


class OpFromGraph:
    """Each call is a copy of the graph."""

    def __init__(
        self, inputs: list[Variable], outputs: list[Variable], inline: bool = False
    ) -> None:
        self.inputs, self.outputs = inputs, outputs

    def __call__(self, *inputs: Any) -> Any:
        outputs = sx.clone(self.outputs, list(zip(self.inputs, inputs, strict=True)))
        return outputs[0] if len(outputs) == 1 else outputs


class Watch(Op):
    """The first input, after the host has looked at all of them."""

    def make_node(self, *inputs: Any) -> Apply:
        variables = [as_tensor(x) for x in inputs]
        return Apply(self, variables, [variables[0].type()])

    def perform(self, node: Apply, inputs: list[Any], output_storage: list[list[Any]]) -> None:
        self.look(*inputs)
        output_storage[0][0] = inputs[0]

    def look(self, value: Any, *others: Any) -> None:
        raise NotImplementedError

    def grad(self, inputs: list[Variable], output_grads: list[Variable]) -> Sequence[Any]:
        return [*output_grads, *[None] * (len(inputs) - 1)]


class Print(Watch):
    def __init__(self, message: str = "", attrs: Sequence[str] = ("__str__",)) -> None:
        self.message, self.attrs = message, attrs

    def look(self, value: Any, *others: Any) -> None:
        for name in self.attrs:
            found = getattr(value, name)
            print(self.message, name, "=", found() if callable(found) else found)


class Assert(Watch):
    def __init__(self, msg: str = "Theano Assert failed!") -> None:
        self.msg = msg

    def look(self, value: Any, *others: Any) -> None:
        if not all(map(np.all, others)):
            raise AssertionError(self.msg)


def debugprint(
    obj: Any, depth: int = -1, print_type: bool = False, file: Any = None, **_: Any
) -> Any:
    return sx.dprint(obj.compiled if isinstance(obj, Function) else obj, file=file)


def pprint(x: Variable) -> str:
    return str(sx.dprint(x, file="str"))


def graph_inputs(variable_list: Any, blockers: Any = None) -> list[Variable]:
    """In Theano's order, on which Lasagne relies: the last variable first, each from the left."""
    pending, seen = list(variable_list), dict[Variable, None]()
    while pending:
        if (x := pending.pop()) not in seen:
            seen[x] = None
            pending += [] if x in (blockers or ()) else operands(x)[::-1]
    return [x for x in seen if x.owner is None]


def equal_computations(xs: Any, ys: Any, in_xs: Any = None, in_ys: Any = None) -> bool:
    """Whether merging equal nodes makes each of `xs` one with its twin."""
    xs, ys = ([as_tensor(x) for x in own] for own in (xs, ys))
    ys = sx.clone(ys, list(zip(in_ys or (), in_xs or (), strict=True)))

    def folded(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        return (
            inputs[:1] if type(producer(node.outputs[0])) is ops.Identity else remake(node, inputs)
        )

    plain = rebuild([*xs, *ys], folded)
    roots = [ops.Identity()(plain.get(x, x)) for x in (*xs, *ys)]  # so that constants merge too
    merged = rebuild(roots, merging())
    return [merged[x] for x in roots[: len(xs)]] == [merged[y] for y in roots[len(xs) :]]


def is_same_graph(var1: Variable, var2: Variable, givens: Any = None) -> bool:
    a, b = sx.clone([var1, var2], givens)
    return equal_computations([a], [b])


def unavailable(name: str) -> Callable[..., Any]:
    """Something that programs import, and may never call."""

    def call(*args: Any, **options: Any) -> Any:
        raise NotImplementedError(f"symfx does not support theano.{name}")

    return call
