"""Running `torch.export` on a module, for a graph of ATen operators that change nothing in place."""

from __future__ import annotations

import re
import traceback
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    PendingUnbackedSymbolNotFound,
)

from symfx.graph.origin import Origin
from symfx.torch.errors import callers, lines_of, origin_in, unsupported, users_line
from symfx.torch.gradients import recording_gradients, running_function
from symfx.torch.operators import decompositions
from symfx.torch.settings import changed_since, settings_of
from symfx.torch.structures import Structure, take_apart

Axis = tuple[int, int]
"""The position of a tensor among the arguments, and one of its axes."""

PREFIX = "module"
"""What export puts before each path, since the module is an attribute of a `Flattened`."""

NOISE = (".*LeafSpec", "The tensor attributes? .* assigned during export")
"""Export warns of its own code, and of more assignments than matter. `changed_since` finds those that do."""

UNTRACEABLE = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
    PendingUnbackedSymbolNotFound,
    UnsupportedOperatorException,
)


class Exported(NamedTuple):
    """A module's graph, for one kind of call."""

    program: torch.export.ExportedProgram

    results: Structure
    """That of what the module returns, and of the arguments that it has changed, by their keys."""


def export(
    module: torch.nn.Module,
    arguments: Structure,
    tensors: Sequence[torch.Tensor],
    open_axes: Collection[Axis],
) -> Exported:
    """Export a call, whose `arguments` are a dict by position or name.

    The extents along `open_axes` stay symbolic, unless the module fixes them.
    """
    _refuse_hooks(module)
    flattened = Flattened(module, arguments)
    # Each example is a tensor of its own, so that export assumes nothing of their memory.
    examples = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tensors]
    shapes = [
        {
            axis: torch.export.Dim.AUTO
            for axis, n in enumerate(x.shape)
            if n > 1 and (i, axis) in open_axes
        }
        for i, x in enumerate(tensors)
    ]
    with warnings.catch_warnings(), torch.inference_mode(False), _untied(module):
        for message in NOISE:
            warnings.filterwarnings("ignore", message)
        dynamic = (shapes,) if any(shapes) else None
        program = torch.export.export(flattened, (examples,), dynamic_shapes=dynamic, strict=False)
        program = _broken_up(program)
    results, changed = flattened.findings
    if changed:
        text = f"the module sets {', '.join(changed)} as it runs, which its graph will not do"
        warnings.warn_explicit(
            f"{text}; a buffer can hold such state", UserWarning, *users_line([], "")
        )
    return Exported(program, results)


def path_in(name: str) -> str:
    """The path within the user's module of something that export has named."""
    return name.removeprefix(PREFIX).removeprefix(".")


def call(module: torch.nn.Module, arguments: dict[int | str, Any]) -> Any:
    """Call a module with arguments by position and by name."""
    args = [value for key, value in arguments.items() if isinstance(key, int)]
    return module(*args, **{key: x for key, x in arguments.items() if isinstance(key, str)})


class Flattened(torch.nn.Module):  # type: ignore[misc]
    """Calls a module, but takes and returns lists of tensors."""

    def __init__(self, module: torch.nn.Module, arguments: Structure) -> None:
        super().__init__()
        self.module = module
        self.arguments = arguments
        self._found: list[tuple[Structure, list[str]]] = []
        self._report = self._found.append  # Export puts all attributes back afterwards.
        self._read = self._found.pop

    @property
    def findings(self) -> tuple[Structure, list[str]]:
        """The structure of the results, and the settings that the call has changed."""
        return self._read()

    def forward(self, tensors: list[torch.Tensor]) -> list[Any]:
        arguments = self.arguments.filled(tensors)
        before = {key: _fingerprint(value) for key, value in arguments.items()}
        settings = settings_of(self.module)
        buffers = dict(self.module.named_buffers())
        try:
            with recording_gradients(self._refusal):
                result = call(self.module, arguments)
        except UNTRACEABLE as error:
            frames = list(traceback.walk_tb(error.__traceback__))[::-1]
            what = _what_failed(error, running_function(frame for frame, _ in frames))
            raise unsupported(what, origin_in(self.module, frames)) from None
        self._write_into(buffers)
        changed = {key: x for key, x in arguments.items() if _fingerprint(x) != before[key]}
        structure, leaves = take_apart((result, changed))
        self._report((structure, changed_since(settings, self.module)))
        return leaves

    def _write_into(self, buffers: dict[str, torch.Tensor]) -> None:
        """Turn each assignment to a buffer into a change in place, which export does not miss."""
        for name, new in list(self.module.named_buffers()):
            old = buffers.get(name)
            if old is new:
                continue
            path, _, attribute = name.rpartition(".")
            if old is None or (old.shape, old.dtype) != (new.shape, new.dtype):
                what = f"a buffer must keep its shape and its dtype, and {name} does not"
                raise unsupported(what, users_line([], path))
            old.copy_(new.detach())
            self.module.get_submodule(path)._buffers[attribute] = old  # noqa: SLF001

    def _refusal(self, what: str) -> Exception:
        frames = [(frame, frame.f_lineno) for frame in callers()]
        return unsupported(what, origin_in(self.module, frames))


def _what_failed(error: Exception, function: str) -> str:
    """Say why a function of PyTorch cannot run on a tensor that has a shape and no values."""
    if isinstance(error, (GuardOnDataDependentSymNode, DataDependentOutputException)):
        operator = getattr(error, "func", "aten.item")
        return (
            f"control flow that depends on data is not supported: {function} needs the values of a "
            f"tensor, by the operator {operator}"
        )
    return f"the operator {getattr(error, 'func', function)} is not supported"


def _broken_up(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Leave only the operators that have rules, as far as PyTorch has formulas for the others."""
    try:
        return program.run_decompositions(decompositions())
    except RuntimeError as error:
        failed = re.search(r"While executing %(\w+)", str(error))
        for node in program.graph.nodes:
            if failed and node.name == failed[1]:
                cause = str(error).partition("\n")[0]
                raise unsupported(
                    f"{name_of(node)} is not supported here: {cause}", origin_of(node)
                ) from error
        raise


def origin_of(node: torch.fx.Node) -> Origin:
    """The user's line and the module that a node of an exported graph comes from."""
    modules = list((node.meta.get("nn_module_stack") or {}).values())
    path = path_in(modules[-1][0]) if modules else ""
    return users_line(lines_of(node.meta.get("stack_trace") or ""), path)


def name_of(node: torch.fx.Node) -> str:
    """A node's operator, and the function of PyTorch that it is a part of."""
    is_operator = hasattr(node.target, "_schema")
    name = str(node.target) if is_operator else node.target.__name__
    _, called = node.meta.get("torch_fn") or ("", "")
    function = called.partition(".")[2].removesuffix(".default")
    is_other = function and function not in name
    return f"the operator {name}, from {function}," if is_other else f"the operator {name}"


def _fingerprint(value: Any) -> object:
    """What changes if an object gains, loses or exchanges a part."""
    structure, leaves = take_apart(value)
    return structure, list(map(id, leaves))


def _refuse_hooks(module: torch.nn.Module) -> None:
    for path, part in module.named_modules():
        if part._backward_hooks or part._backward_pre_hooks:  # noqa: SLF001
            raise unsupported("a module's backward hook is not supported", users_line([], path))


@contextmanager
def _untied(module: torch.nn.Module) -> Iterator[None]:
    """Give each holder of a tied parameter an object of its own, so that export tells them apart."""
    seen = set()
    tied = []
    for part in module.modules():
        for name, parameter in part.named_parameters(recurse=False, remove_duplicate=False):
            if id(parameter) in seen:
                tied.append((part, name, parameter))
            seen.add(id(parameter))
    try:
        for part, name, parameter in tied:
            setattr(part, name, torch.nn.Parameter(parameter.detach(), parameter.requires_grad))
        yield
    finally:
        for part, name, parameter in tied:
            setattr(part, name, parameter)
