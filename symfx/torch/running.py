"""Running a wrapped module: finding or importing the graph for a call, and handing it to autograd."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from symfx.compile.functions import Function
from symfx.compile.split import SplitFunction
from symfx.graph import Variable
from symfx.graph.rewrite import leaves
from symfx.precision import Precision
from symfx.precision.notices import warn_of_unapplied
from symfx.torch.exporting import Axis
from symfx.torch.graphs import call_of, reseed
from symfx.torch.settings import settings_of
from symfx.torch.tensors import SharedTensor, array_of, named_state, tensor_of, type_of
from symfx.torch.translation import ModuleCall, Translated, translate
from symfx.util.locking import LOCK
from symfx.util.memory import collecting_afterwards

MOST_KINDS = 32
"""For how many kinds of call a module keeps its graphs. The one that was used least recently goes."""

Shapes = tuple[tuple[int, ...], ...]


class Imported:
    """One graph of a module, with a function for each set of variables that need gradients."""

    def __init__(self, translated: Translated) -> None:
        self.translated = translated
        self.outputs = [*translated.outputs, *translated.overwritten.values()]
        updates = translated.updates
        read = leaves([*self.outputs, *updates, *updates.values()])
        self.state = [x for x in read if isinstance(x, SharedTensor)]
        self.functions: dict[tuple[Variable, ...], SplitFunction] = {}


@dataclass
class Kind:
    """The graphs for the calls that differ only in their tensors' shapes and values."""

    first: Shapes
    open_axes: set[Axis] = field(default_factory=set)
    """The axes whose extents have changed since the first call. New graphs leave them open."""
    graphs: dict[Shapes, Imported] = field(default_factory=dict)


class Runner:
    """Makes the calls of one wrapped module."""

    def __init__(self, module: torch.nn.Module, precision: Precision | None, device: str) -> None:
        self.module = module
        self.precision = precision
        self._device = device
        self._variables: dict[str, SharedTensor] = {}
        self._kinds: dict[object, Kind] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kinds": {}}

    def functions(self) -> list[Function]:
        """Each compiled function, once."""
        graphs = dict.fromkeys(x for kind in self._kinds.values() for x in kind.graphs.values())
        return [split.whole for graph in graphs for split in graph.functions.values()]

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = call_of(self.module, args, kwargs)
        state = dict(named_state(self.module))
        place = self._place_of([*state.values(), *call.tensors])
        device = place.type if self._device == "auto" else self._device
        with LOCK, collecting_afterwards():
            graph = self._graph_for(call, state, (place, device))
            tensors = [*call.tensors, *(state[str(x.name)] for x in graph.state)]
            step = ModuleStep(graph, place, on_gpu=device == "cuda")
            step.follow(tensors)
            step.split = self._function_for(graph, tensors, device, place)
            results = CompiledPasses.apply(step, *tensors)

        translated = graph.translated
        count = len(translated.outputs)
        for position, value in zip(translated.overwritten, results[count:], strict=True):
            call.tensors[position].copy_(value)
        pairs = zip(results, translated.dtypes, strict=False)
        result, changed = translated.results.filled(
            [y if dtype else y.item() for y, dtype in pairs]
        )
        for key, value in changed.items():
            _overwrite(args[key] if isinstance(key, int) else kwargs[key], value)
        return result

    @staticmethod
    def _place_of(tensors: Sequence[torch.Tensor]) -> torch.device:
        """The device of a call's tensors. As in PyTorch, a scalar may always be on the CPU."""
        places = {x.device for x in tensors if x.ndim or x.device.type != "cpu"}
        if len(places) > 1 or any(place.type not in ("cpu", "cuda") for place in places):
            found = ", ".join(sorted(map(str, places)))
            raise ValueError(
                f"a module and its arguments must be on the CPU or on one GPU, not on {found}"
            )
        return places.pop() if places else torch.device("cpu")

    def _graph_for(
        self, call: ModuleCall, state: Mapping[str, torch.Tensor], where: object
    ) -> Imported:
        """The graph that holds for a call, which is imported now if there is none."""
        signature = (
            where,
            call.structure,
            *((x.dtype, x.ndim) for x in call.tensors),
            *((name, x.dtype, x.shape) for name, x in state.items()),
        )
        key = signature, *settings_of(self.module).items()
        shapes = tuple(tuple(x.shape) for x in call.tensors)
        kind = self._kinds.get(key) or Kind(shapes)
        if shapes not in kind.graphs:
            earlier = dict.fromkeys(kind.graphs.values())
            found = next((x for x in earlier if x.translated.guards.hold(shapes)), None)
            if found is None:
                for i, pair in enumerate(zip(kind.first, shapes, strict=True)):
                    axes = enumerate(zip(*pair, strict=True))
                    kind.open_axes.update((i, axis) for axis, (old, new) in axes if old != new)
                translated = translate(self.module, call, self._variable, kind.open_axes, False)
                found = Imported(translated)
                key = (
                    signature,
                    *settings_of(self.module).items(),
                )  # A first call may complete them.
            kind.graphs[shapes] = found
        self._kinds.pop(key, None)
        self._kinds[key] = kind
        if len(self._kinds) > MOST_KINDS:
            del self._kinds[next(iter(self._kinds))]
        return kind.graphs[shapes]

    def _variable(self, name: str, tensor: torch.Tensor) -> SharedTensor:
        """All graphs share a tensor's variable, and so its sites."""
        if name not in self._variables or self._variables[name].type != type_of(tensor):
            self._variables[name] = SharedTensor(name, tensor)
        return self._variables[name]

    def _function_for(
        self, graph: Imported, tensors: Sequence[torch.Tensor], device: str, place: torch.device
    ) -> SplitFunction:
        translated = graph.translated
        pairs = zip([*translated.inputs, *graph.state], tensors, strict=True)
        wrt = tuple(x for x, tensor in pairs if tensor.requires_grad and torch.is_grad_enabled())
        if wrt not in graph.functions:
            on_device = device == place.type == "cuda"
            split = SplitFunction(
                translated.inputs,
                graph.outputs,
                wrt,
                translated.updates,
                self.precision,
                device,
                on_device,
            )
            if self.precision is not None and split.whole.trains:
                warn_of_unapplied(self.precision)
            graph.functions[wrt] = split
        return graph.functions[wrt]


def _overwrite(old: Any, new: Any) -> None:
    """Make the changes to an argument that the module has made to its copy."""
    if isinstance(old, list):
        old[:] = new
    elif isinstance(old, dict):
        old.clear()
        old.update(new)
    elif isinstance(old, tuple):
        for pair in zip(old, new, strict=True):
            _overwrite(*pair)
    elif hasattr(old, "__dict__") and not isinstance(old, torch.Tensor) and not callable(old):
        _overwrite(vars(old), vars(new))


@dataclass
class ModuleStep:
    """One call of a graph. Its tensors are the arguments, and then those of the graph's state."""

    graph: Imported
    place: torch.device
    on_gpu: bool
    split: SplitFunction = field(init=False)

    def follow(self, tensors: Sequence[torch.Tensor]) -> None:
        """Point the graph's shared variables at their tensors."""
        state = tensors[len(self.graph.translated.inputs) :]
        for x, tensor in zip(self.graph.state, state, strict=True):
            x.follow(tensor, self.on_gpu)


class CompiledPasses(torch.autograd.Function):  # type: ignore[misc]
    """A compiled forward pass as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, step: ModuleStep, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        translated = step.graph.translated
        arguments, state = tensors[: len(translated.inputs)], tensors[len(translated.inputs) :]
        reseed(translated)
        arrays = [array_of(x, step.on_gpu and x.ndim > 0) for x in arguments]
        outputs, residuals, tape = step.split.forward(arrays)
        for x in step.graph.state:
            if x in translated.updates:
                x.write_back()

        dtypes = [*translated.dtypes, *(arguments[i].dtype for i in translated.overwritten)]
        results = [
            tensor_of(y).to(step.place, dtype) for y, dtype in zip(outputs, dtypes, strict=True)
        ]
        ctx.mark_non_differentiable(
            *(y for i, y in enumerate(results) if i not in step.split.seeded)
        )
        ctx.set_materialize_grads(False)
        # Autograd then refuses a backward pass after a parameter has changed, and frees the residuals.
        ctx.save_for_backward(*state, *map(tensor_of, residuals))
        ctx.step, ctx.tape = step, tape
        ctx.places = [x.device for x in tensors]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "a wrapped module has no second derivative, so create_graph=True is not supported; "
                "sx.grad can differentiate the result of to_graph again"
            )
        step: ModuleStep = ctx.step
        graph = step.graph
        saved = ctx.saved_tensors
        with LOCK:
            for x, tensor in zip(graph.state, saved, strict=False):
                if x.tensor is not tensor:
                    x.follow(tensor, step.on_gpu)
            residuals = [array_of(x, step.on_gpu) for x in saved[len(graph.state) :]]
            arriving = [gradients[i] for i in step.split.seeded]
            seeds = [None if g is None else array_of(g, step.on_gpu) for g in arriving]
            found = step.split.backward(ctx.tape, residuals, seeds)
        pairs = zip([*graph.translated.inputs, *graph.state], ctx.places, strict=True)
        return None, *(tensor_of(found[x]).to(place) if x in found else None for x, place in pairs)
