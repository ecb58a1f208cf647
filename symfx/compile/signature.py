"""Checking what `function` is given, and what a compiled function is called with."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from symfx import codegen
from symfx.graph import Constant, Variable, as_variable, operands
from symfx.graph.replacements import MissingInputError, checked_pairs, checked_updates, replacement
from symfx.graph.rewrite import Graph, leaves, rebuild
from symfx.graph.shared import Alias, SharedVariable
from symfx.util import dtypes
from symfx.util.checks import check_choice
from symfx.util.dtypes import Array


class UnusedInputError(ValueError):
    """An input of a function has no effect."""


def _checked_inputs(inputs: Any) -> list[Variable]:
    if not isinstance(inputs, (list, tuple)):
        raise TypeError(f"inputs must be a list of variables, not {inputs!r}")
    for x in inputs:
        if isinstance(x, (SharedVariable, Constant)):
            raise TypeError(f"{x} has a value, so it cannot be an input; replace it with givens")
        if not isinstance(x, Variable):
            raise TypeError(f"inputs must be symbolic variables, not {x!r}")
    checked_pairs([(x, x) for x in inputs], "inputs")
    return list(inputs)


def build_graph(
    inputs: Any,
    outputs: Sequence[Any],
    updates: Any,
    givens: Any,
    no_default_updates: bool | Sequence[Variable],
    on_unused_input: str,
) -> Graph:
    """Check the arguments of `function`, and make them a graph, with the default updates added."""
    check_choice("on_unused_input", on_unused_input, ("raise", "warn", "ignore"))
    given = {
        key: replacement(key, value, "the given for", cast=False)
        for key, value in checked_pairs(givens, "givens")
    }
    parameters = []
    for x in _checked_inputs(inputs):
        if x.owner is None:
            parameters.append(x)
        elif x in given:
            raise ValueError(f"{x} is both an input and replaced by givens")
        else:  # An intermediate value is an input, so the graph is cut there.
            given[x] = x.type(x.name)
            parameters.append(given[x])

    new = checked_updates(updates)
    results = [as_variable(output) for output in outputs]
    for x in (*results, *new.values(), *given.values()):
        if x.loops:
            raise ValueError(
                f"{x} exists only within a step of scan; return it from the step, as an output or update"
            )
    read = _add_default_updates(results, new, given, no_default_updates)
    if on_unused_input != "ignore":
        _check_used(parameters, read, given, raises=on_unused_input == "raise")
    used_givens = [(key, value) for key, value in given.items() if key in read]
    graph = Graph(parameters, results, new, used_givens)
    return _without_aliases(graph, [x for x in (*read, *new) if isinstance(x, Alias)])


def _add_default_updates(
    results: Sequence[Variable],
    updates: dict[SharedVariable, Variable],
    givens: Mapping[Variable, Variable],
    excepted: bool | Sequence[Variable],
) -> set[Variable]:
    """Add the default update of each variable that is read, and return the leaves and keys read.

    A default update or a given may read further variables, which have default updates in turn.
    """

    def is_excepted(x: Variable) -> bool:
        return excepted if isinstance(excepted, bool) else x in excepted

    read: set[Variable] = set()
    pending = [*results, *updates.values()]
    while pending:
        found = [x for x in leaves(pending, givens) if x not in read]
        read.update(found)
        pending = []
        for x in found:
            if x in givens:
                pending.append(givens[x])
                if x in leaves([givens[x]], givens):  # This is as in givens={h: h * 2}.
                    pending += operands(x)
            elif isinstance(x, SharedVariable) and x.default_update is not None:
                if not is_excepted(x) and x not in updates:
                    updates[x] = replacement(
                        x, x.default_update, "the default update of", cast=True
                    )
                    pending.append(updates[x])
    return read


def _check_used(
    inputs: Sequence[Variable],
    read: set[Variable],
    givens: Mapping[Variable, Variable],
    raises: bool,
) -> None:
    for position, x in enumerate(inputs):
        is_replaced = x in givens and x not in leaves(list(givens.values()))
        if x not in read or is_replaced:
            message = f"input {position} ({x}) is not used; on_unused_input='ignore' allows that"
            if raises:
                raise UnusedInputError(message)
            warnings.warn(message, stacklevel=4)


def _without_aliases(graph: Graph, aliases: list[Alias]) -> Graph:
    """Replace each alias by its original. If that gives a value several updates, the first counts."""
    if not aliases:
        return graph
    graph = graph.mapped(rebuild(graph.roots, replaced={x: x.original for x in aliases}))
    updates: dict[SharedVariable, Variable] = {}
    for x, value in graph.updates.items():
        updates.setdefault(x.original if isinstance(x, Alias) else x, value)
    return replace(graph, updates=updates)


def check_complete(graph: Graph) -> None:
    """Raise MissingInputError if the graph reads a variable that has no value and is no input."""
    inputs = set(graph.inputs)
    for x in leaves(graph.roots):
        if not isinstance(x, (SharedVariable, Constant)) and x not in inputs:
            reader = next((node for node in graph.toposort() if x in node.inputs), None)
            where = "" if reader is None else f"; {reader.op}, created at {reader.origin}, reads it"
            raise MissingInputError(f"{x} ({x.type}) is needed, but is not an input{where}")


class Binder:
    """Turns the arguments of a call into arrays of the inputs' types.

    For a function `on_gpu`, a tensor that is there already, and needs no conversion, stays there. It
    then stands in for an array: it has a shape and a dtype, and `numpy.asarray` fetches it.
    """

    def __init__(self, inputs: Sequence[Variable], downcast: bool, on_gpu: bool = False) -> None:
        self.on_gpu = on_gpu
        self.inputs = inputs
        self.downcast = downcast
        self._types = [(np.dtype(x.dtype), x.ndim, set(x.type.shape) <= {None}) for x in inputs]

    def __call__(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
        inputs = self.inputs
        if named:
            rest = [x.name for x in inputs[len(args) :]]
            if sorted(named) != sorted(map(str, rest)):
                raise TypeError(f"expected the arguments {rest} by name, not {list(named)}")
            args = [*args, *(named[str(name)] for name in rest)]
        if len(args) != len(inputs):
            raise TypeError(f"expected {len(inputs)} arguments {list(inputs)}, not {len(args)}")

        # Every call comes through here, so the two usual cases are tested in line.
        arrays = list(args)
        for position, (dtype, ndim, has_free_shape) in enumerate(self._types):
            value = arrays[position]
            kind = type(value)
            if kind is np.ndarray:
                if value.dtype is dtype and value.ndim == ndim:
                    if has_free_shape and value.flags.carray:
                        continue
            elif not ndim and (kind is dtype.type or (kind is float and dtype.kind == "f")):
                arrays[position] = np.array(value, dtype)
                continue
            arrays[position] = self._convert(position, value)
        return arrays

    def _convert(self, position: int, value: Any) -> Array:
        x = self.inputs[position]
        what = f"argument {position} ({x.name})" if x.name else f"argument {position}"
        is_there = self.on_gpu and _is_on_gpu(value)
        array: Array = codegen.from_dlpack(value, what) if is_there else value
        if not is_there or isinstance(array, np.ndarray) or array.dtype != x.dtype or not x.ndim:
            array = dtypes.cast_value(array, x.dtype, what, self.downcast)
        if not x.type.admits(array.shape):
            raise TypeError(f"{what} must be {x.type}, but has shape {array.shape}")
        return array


def _is_on_gpu(value: Any) -> bool:
    is_tensor = hasattr(value, "__dlpack__") and not isinstance(value, Variable)
    return is_tensor and value.__dlpack_device__()[0] == dtypes.DLPACK_CUDA
