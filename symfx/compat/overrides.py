"""Theano's ways to give a graph a gradient of one's own: `OpFromGraph`, `ViewOp` and their subclasses.

Each becomes ordinary nodes and a `WithGradient`, so that it is fused and rounded like any other.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import symfx as sx
from symfx import ops
from symfx.autodiff.backprop import Undefined, backward_graph
from symfx.compat.promotion import as_tensor
from symfx.graph import Apply, Op, TensorLike, Variable
from symfx.graph.rewrite import leaves
from symfx.util.dtypes import FLOATS, Array

Variables = list[Variable]
Slopes = Callable[[Variables, Variables, Variables], Sequence[Any]]
"""Theano's `L_op`: it gives the inputs' gradients from the inputs, the outputs and their gradients."""


def with_slopes(slopes: Slopes, inputs: Variables, outputs: Variables) -> Variables:
    """The `outputs`, whose gradients reach the `inputs` by way of `slopes` alone."""
    rule = SlopesRule(slopes, len(inputs))
    floats = [y for y in outputs if y.dtype in FLOATS]
    if not floats:
        return outputs
    # Several outputs travel as one vector, so that the rule gets all their gradients together.
    whole = floats[0] if len(floats) == 1 else ops.concatenate([y.flatten() for y in floats])
    parts = iter(_parts(ops.WithGradient(rule)(whole, *inputs, *outputs), floats))
    return [next(parts) if y.dtype in FLOATS else y for y in outputs]


def _parts(whole: Variable, like: Variables) -> Variables:
    """Cut a vector into tensors like some others. For a single one, it is that tensor already."""
    if len(like) == 1:
        return [whole]
    ends = itertools.pairwise([0, *itertools.accumulate(y.size for y in like)])
    pairs = zip(like, ends, strict=True)
    return [ops.reshape(whole[start:end], y.shape).astype(y.dtype) for y, (start, end) in pairs]


@dataclass(frozen=True, eq=False)
class SlopesRule:
    """An `L_op` as the rule of a `WithGradient`, which reads `count` inputs and then the outputs."""

    slopes: Slopes
    count: int

    def __call__(self, *values: Variable) -> list[Any]:
        inputs, outputs = list(values[: self.count]), list(values[self.count : -1])
        parts = iter(_parts(values[-1], [y for y in outputs if y.dtype in FLOATS]))
        grads = [next(parts) if y.dtype in FLOATS else ops.zeros_like(y, "floatX") for y in outputs]
        found = self.slopes(inputs, outputs, grads)
        if not isinstance(found, (list, tuple)) or len(found) != len(inputs):
            raise ValueError(f"expected a list with a gradient for each of {len(inputs)} inputs")
        return [*found, *[None] * len(outputs)]


def own_slopes(op: Any, base: type) -> Slopes | None:
    """The `L_op` or the `grad` that a subclass of `base`, or one of its instances, has given itself."""
    for holder in (op, *itertools.takewhile(lambda kind: kind is not base, type(op).__mro__)):
        if "L_op" in vars(holder):
            slopes: Slopes = op.L_op
            return slopes
        if "grad" in vars(holder):
            return FromGrad(op.grad)
    return None


@dataclass(frozen=True)
class FromGrad:
    """An op's `grad` as an `L_op`."""

    grad: Callable[..., Any]

    def __call__(self, inputs: Variables, outputs: Variables, grads: Variables) -> Any:
        return self.grad(inputs, grads)


class OpFromGraph:
    """A graph that can be called like an op. Each call makes a copy of it on the new inputs.

    Its gradient is that of the graph, unless an override, a subclass or an attribute gives another.
    As in Theano, those get the graph's shared variables after the inputs.
    """

    def __init__(
        self,
        inputs: Variables,
        outputs: Variables,
        inline: bool = False,
        lop_overrides: Any = "default",
        grad_overrides: Any = "default",
        rop_overrides: Any = "default",
        connection_pattern: Any = None,
        name: str | None = None,
        **options: Any,
    ) -> None:
        if rop_overrides != "default" or connection_pattern is not None:
            raise NotImplementedError("symfx does not support rop_overrides or connection_pattern")
        if lop_overrides != "default" and grad_overrides != "default":
            raise ValueError("lop_overrides and grad_overrides are mutually exclusive")
        if refused := {"updates", "givens"} & options.keys():
            raise TypeError(f"an OpFromGraph takes no {refused.pop()}")
        self.inputs = list(inputs)
        self.outputs = outputs
        self.name = name
        self.shared_inputs = [
            x for x in leaves(outputs, inputs) if isinstance(x, sx.SharedVariable)
        ]
        self._overrides, self._takes_outputs = lop_overrides, True
        if grad_overrides != "default":
            self.set_grad_overrides(grad_overrides)

    def set_grad_overrides(self, grad_overrides: Any) -> None:
        """Set what replaces `grad`: a function or an `OpFromGraph`, or a list with one for each input."""
        self._overrides, self._takes_outputs = grad_overrides, False

    def set_lop_overrides(self, lop_overrides: Any) -> None:
        """The same for `L_op`, which gets the outputs too."""
        self._overrides, self._takes_outputs = lop_overrides, True

    def __call__(self, *inputs: TensorLike, return_list: bool = False) -> Any:
        """Copy the graph, and return its output, or a list of several."""
        pairs = zip(self.inputs, inputs, strict=True)
        given = [x if isinstance(x, Variable) else ops.cast(x, own.dtype) for own, x in pairs]
        given += self.shared_inputs
        outputs = self._copy(given)
        slopes = own_slopes(self, OpFromGraph) or (
            self.L_op if self._overrides != "default" else None
        )
        if slopes is not None:
            outputs = with_slopes(slopes, given, outputs)
        return outputs[0] if len(outputs) == 1 and not return_list else outputs

    def _copy(self, inputs: Variables) -> Variables:
        own = [*self.inputs, *self.shared_inputs]
        outputs: Variables = sx.clone(list(self.outputs), list(zip(own, inputs, strict=True)))
        return outputs

    def grad(self, inputs: Variables, output_grads: Variables) -> Sequence[Any]:
        """The gradients that the graph and its overrides give. A subclass may start from them."""
        return OpFromGraph.L_op(self, inputs, self._copy(inputs), output_grads)

    def L_op(self, inputs: Variables, outputs: Variables, output_grads: Variables) -> Sequence[Any]:
        """The same as `grad`, with the outputs as a further argument."""
        arguments = (
            [inputs, outputs, output_grads] if self._takes_outputs else [inputs, output_grads]
        )
        if callable(self._overrides):
            found = _overridden(self._overrides, arguments)
            return found if isinstance(found, (list, tuple)) else [found]

        copies = [ops.Identity()(x) for x in inputs]
        known = {
            ops.Identity()(y): g for y, g in zip(self._copy(copies), output_grads, strict=True)
        }
        usual = backward_graph(ops.Request(None, copies, known, []))
        each = (
            self._overrides
            if isinstance(self._overrides, list)
            else [self._overrides] * len(inputs)
        )
        if len(each) not in (len(self.inputs), len(inputs)):
            raise ValueError(f"expected an override for each of {len(self.inputs)} inputs")
        pairs = itertools.zip_longest(each, usual, fillvalue="default")
        return [g if own == "default" else _overridden(own, arguments) for own, g in pairs]


def _overridden(override: Any, arguments: list[Variables]) -> Any:
    """What one override gives. It may itself say that there is no gradient."""
    if override is None or isinstance(override, Undefined):
        return override
    if isinstance(override, OpFromGraph):
        return override(*itertools.chain(*arguments))
    if not callable(override):
        raise TypeError(
            f"an override must be a function, an OpFromGraph or 'default', not {override!r}"
        )
    return override(*arguments)


class ViewOp(Op):
    """An op that gives its input as it is. A subclass changes the gradient, by `grad` or `L_op`."""

    def make_node(self, x: TensorLike) -> Apply:
        value = as_tensor(x)
        return Apply(self, [value], [value.type()])

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        output_storage[0][0] = inputs[0]

    def grad(self, inputs: Variables, output_grads: Variables) -> Sequence[Any]:
        return output_grads

    def __call__(self, *inputs: Any, return_list: bool = False, **options: Any) -> Any:
        """Unless a subclass computes something, it needs no node on the host."""
        if type(self).perform is not ViewOp.perform:
            return super().__call__(*inputs, return_list=return_list, **options)  # type: ignore[call-overload]
        given = self.make_node(*map(as_tensor, inputs), **options).inputs
        outputs = with_slopes(self.L_op, given, given[:1])
        return outputs if return_list else outputs[0]


class ZeroGrad(ViewOp):
    """The op of `zero_grad` and `consider_constant`."""

    def grad(self, inputs: Variables, output_grads: Variables) -> Sequence[Any]:
        return [None]


class GradClip(ViewOp):
    """The op of `grad_clip`."""

    def __init__(self, clip_lower_bound: float, clip_upper_bound: float) -> None:
        self.clip_lower_bound = clip_lower_bound
        self.clip_upper_bound = clip_upper_bound

    def grad(self, inputs: Variables, output_grads: Variables) -> Sequence[Any]:
        return [ops.clip(output_grads[0], self.clip_lower_bound, self.clip_upper_bound)]


class GradScale(ViewOp):
    """The op of `grad_scale`."""

    def __init__(self, multiplier: float) -> None:
        self.multiplier = multiplier

    def grad(self, inputs: Variables, output_grads: Variables) -> Sequence[Any]:
        return [output_grads[0] * self.multiplier]


class UndefinedGrad(ViewOp):
    """The op of `undefined_grad`, through which it is an error to differentiate."""

    def grad(self, inputs: Variables, output_grads: Variables) -> Sequence[Any]:
        return [Undefined("the gradient passes through undefined_grad")]


class DisconnectedType:
    """Theano's type for "no gradient". Calling it gives None, which says that in an op's `grad`."""

    def __call__(self) -> None:
        return None


@dataclass
class NullType:
    """Theano's type for a gradient that is not defined. Calling it gives one."""

    why_null: str = "the gradient is not defined"

    def __call__(self) -> Undefined:
        return Undefined(self.why_null)
