"""`to_graph`: a module as an ordinary graph, with shared variables of its own."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from symfx.graph import Variable
from symfx.graph.shared import SharedVariable
from symfx.torch.errors import unsupported, users_line
from symfx.torch.structures import take_apart
from symfx.torch.tensors import array_of, named_state, tensor_of, type_of
from symfx.torch.translation import ModuleCall, Translated, translate

OPEN_AXES = 2
"""So many leading axes of each argument may change between calls: the batch, and a sequence's length."""


@dataclass(frozen=True)
class ModuleGraph:
    """A module's graph, as `to_graph` returns it.

    `inputs` has a variable for each tensor among the arguments, and `outputs` is what the module
    returns, with variables for its tensors. `params` and `buffers` hold shared variables by
    PyTorch's names, and `trainable` lists the parameters that are not frozen. A function that trains
    needs `updates`, which are those of the buffers and of the random state.
    """

    inputs: list[Variable]
    outputs: Any
    params: dict[str, SharedVariable] = field(repr=False)
    buffers: dict[str, SharedVariable] = field(repr=False)
    trainable: list[SharedVariable] = field(repr=False)
    updates: dict[SharedVariable, Variable] = field(repr=False)

    def copy_to(self, module: torch.nn.Module) -> None:
        """Write the present values of the parameters and the buffers into a module that has the same."""
        tensors = dict(named_state(module))
        variables = self.params | self.buffers
        for name in tensors.keys() ^ variables.keys():
            owner = "module" if name in tensors else "graph"
            raise ValueError(f"copy_to: only the {owner} has {name}")
        for name, x in variables.items():
            if (shape := tuple(tensors[name].shape)) != x.type.shape:
                raise ValueError(
                    f"copy_to: {name} is {x.type}, but has shape {shape} in the module"
                )
        with torch.no_grad():
            for name, x in variables.items():
                tensors[name].copy_(tensor_of(x.get_value()))


def to_graph(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> ModuleGraph:
    """Import `module(*args, **kwargs)` as a graph, in the module's present mode and with a copy of its state.

    Of the tensors among the arguments only the shapes and dtypes matter. Their first two extents may
    change between calls, unless they are 1 here or the module fixes them.
    """
    check_module(module)
    variables = {}
    for name, tensor in named_state(module):
        variables[name] = SharedVariable(type_of(tensor), array_of(tensor), name, borrow=False)
    call = call_of(module, args, kwargs)
    axes = [(i, axis) for i in range(len(call.tensors)) for axis in range(OPEN_AXES)]
    translated = translate(module, call, lambda name, _: variables[name], axes, checks_shapes=True)
    reseed(translated)
    outputs, _ = translated.results.filled(translated.outputs)
    return ModuleGraph(
        translated.inputs,
        outputs,
        params={name: variables[name] for name, _ in module.named_parameters()},
        buffers={name: variables[name] for name, _ in module.named_buffers()},
        trainable=[variables[name] for name, x in module.named_parameters() if x.requires_grad],
        updates=translated.updates | dict(translated.rng.updates()),
    )


def check_module(module: object) -> None:
    """Refuse anything but a module that PyTorch itself runs."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, not {type(module).__name__}")
    for path, part in module.named_modules():
        if "_symfx" in vars(part):
            raise TypeError(
                f"{path or 'this module'} is wrapped already; pass the original instead"
            )


def call_of(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> ModuleCall:
    """Take a call apart. Each tensor is named after the parameter of `forward` that gets it."""
    if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
        raise ValueError('torch.autocast does not apply; use sx.Precision(sx.recipe("bfloat16"))')
    arguments: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
    parameters = inspect.signature(module.forward).parameters.values()
    positional = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    labels: dict[int | str, str] = dict(enumerate(positional))
    names = []
    for key, value in arguments.items():
        label = key if isinstance(key, str) else labels.get(key, f"argument{key}")
        if isinstance(value, torch.Tensor):
            names.append(label)
        else:
            names += [f"{label}.{i}" for i in range(len(take_apart(value)[1]))]
    call = ModuleCall(*take_apart(arguments), names)
    for name, tensor in zip(names, call.tensors, strict=True):
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex():
            what = f"{name} is sparse, nested or complex, and symfx's tensors are dense and real"
            raise unsupported(what, users_line([], ""))
    return call


def reseed(translated: Translated) -> None:
    """If a graph draws random numbers, take its seed from PyTorch's generator."""
    if translated.rng.updates():
        translated.rng.seed(int(torch.randint(2**62, ())))
