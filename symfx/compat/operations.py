"""Theano's ops that wrap a function, and those that watch a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symfx.compat.overrides import OpFromGraph as OpFromGraph  # Pickles know it by this module.
from symfx.compat.promotion import as_tensor
from symfx.graph import Apply, Op, TensorLike, Variable
from symfx.util.dtypes import Array


class FromFunction(Op):
    """An op that calls a Python function of arrays on the host. `as_op` makes one."""

    def __init__(self, fn: Callable[..., Any], itypes: Any, otypes: Any) -> None:
        self.fn = fn
        self.itypes = itypes if isinstance(itypes, (list, tuple)) else [itypes]
        self.otypes = otypes if isinstance(otypes, (list, tuple)) else [otypes]

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        results = self.fn(*inputs)
        if not isinstance(results, (list, tuple)):
            results = [results]
        for cell, result in zip(output_storage, results, strict=True):
            cell[0] = result


def as_op(itypes: Any, otypes: Any, infer_shape: Any = None) -> Callable[..., Op]:
    """A decorator that turns a function of arrays into an op with these input and output types."""
    return lambda fn: FromFunction(fn, itypes, otypes)


class Watch(Op):
    """An op that gives its first input unchanged, after the host has looked at all of them."""

    def make_node(self, *inputs: TensorLike) -> Apply:
        variables = [as_tensor(x) for x in inputs]
        return Apply(self, variables, [variables[0].type()])

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        self.look(*inputs)
        output_storage[0][0] = inputs[0]

    def look(self, value: Array, *others: Array) -> None:
        """Do what the op is for, with the values of its inputs."""
        raise NotImplementedError

    def grad(self, inputs: list[Variable], output_grads: list[Variable]) -> Sequence[Any]:
        return [*output_grads, *(None for _ in inputs[1:])]


class Print(Watch):
    """An op that prints a message, and these attributes of its input, whenever it runs."""

    global_fn: Callable[..., None] | None = None
    """What to call with the op and the value, in place of printing."""

    def __init__(
        self,
        message: str = "",
        attrs: Sequence[str] = ("__str__",),
        global_fn: Callable[..., None] | None = None,
    ) -> None:
        self.message = message
        self.attrs = attrs
        self.global_fn = global_fn

    def look(self, value: Array, *others: Array) -> None:
        if self.global_fn is not None:
            self.global_fn(self, value)
            return
        for name in self.attrs:
            found = getattr(value, name)
            print(self.message, name, "=", found() if callable(found) else found)


class Assert(Watch):
    """An op that raises AssertionError unless its inputs after the first are true throughout."""

    def __init__(self, msg: str = "Theano Assert failed!") -> None:
        self.msg = msg

    def look(self, value: Array, *others: Array) -> None:
        if not all(map(np.all, others)):
            raise AssertionError(self.msg)
