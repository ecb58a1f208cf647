"""Theano's ops that wrap a function or a graph, and those that watch a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import symfx as sx
from symfx.compat.promotion import as_tensor
from symfx.graph import Apply, Op, Variable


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
