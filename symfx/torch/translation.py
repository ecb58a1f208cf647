"""Translating an exported graph into symfx's ops, one node at a time."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from symfx import ops
from symfx.formats import float_format
from symfx.graph import Constant, Variable, as_variable
from symfx.graph.origin import inheriting
from symfx.graph.shared import SharedVariable
from symfx.tensor.random import RandomStreams
from symfx.torch.errors import unsupported, users_line
from symfx.torch.exporting import Axis, export, name_of, origin_of, path_in
from symfx.torch.operators import Assertion, Rule, rule_for
from symfx.torch.sizes import Guarded, Guards, OpenExtentError
from symfx.torch.structures import Structure
from symfx.torch.tensors import SHORT_FLOATS, array_of, dtype_of, fixed_value, named_state, type_of

IGNORED = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator")
"""The arguments that no rule gets. A result's dtype comes from export, and the rest have no meaning."""

VariableFor = Callable[[str, torch.Tensor], SharedVariable]
"""Gives the shared variable of a parameter or a buffer, from its name and its value."""


class ModuleCall(NamedTuple):
    """The arguments of one call of a module, taken apart."""

    structure: Structure
    tensors: Sequence[torch.Tensor]
    names: Sequence[str]
    """A name for each tensor."""


class Translated(NamedTuple):
    """A module's graph in symfx, for one kind of call."""

    inputs: list[Variable]
    guards: Guards

    results: Structure
    outputs: list[Variable]
    """The leaves of `results`."""

    dtypes: list[torch.dtype | None]
    """PyTorch's dtype for each output, or None for a Python number."""

    updates: dict[SharedVariable, Variable]
    """Those of the module's tensors, without the random state."""

    overwritten: dict[int, Variable]
    """The new values of the arguments that the module changes in place, by their positions."""

    rng: RandomStreams


def translate(
    module: torch.nn.Module,
    call: ModuleCall,
    variable_for: VariableFor,
    open_axes: Collection[Axis],
    checks_shapes: bool,
) -> Translated:
    """Import a call of a module. The graph itself tests its guards if it `checks_shapes`.

    As many of `open_axes` as can be are left open: all, or else those of the batch, or else none.
    """
    choices = [frozenset(open_axes), frozenset(x for x in open_axes if x[1] == 0), frozenset()]
    *ambitious, last = dict.fromkeys(choices)

    def attempt(axes: Collection[Axis]) -> Translated:
        exported = export(module, call.structure, call.tensors, axes)
        translator = Translator(module, exported.program, variable_for)
        return translator.run(call.names, exported.results, checks_shapes)

    for axes in ambitious:
        try:
            return attempt(axes)
        except (OpenExtentError, RuntimeError, TypeError):
            continue  # A fault that has another cause comes again in the last attempt.
    return attempt(last)


class Translator:
    """Goes through the nodes of one exported program."""

    def __init__(
        self,
        module: torch.nn.Module,
        program: torch.export.ExportedProgram,
        variable_for: VariableFor,
    ) -> None:
        self._module = module
        self._program = program
        self._variable_for = variable_for
        self._names = {id(tensor): name for name, tensor in named_state(module)}
        self._paths = {id(part): path for path, part in module.named_modules()}
        self._values: dict[torch.fx.Node, Any] = {}
        self._rng = RandomStreams(0)
        # A module that is kept in 16 bits is computed as `module.float()` would be.
        self._narrow = set(SHORT_FLOATS) - {x.dtype for x in module.parameters()}

    def run(self, names: Sequence[str], results: Structure, checks_shapes: bool) -> Translated:
        """Translate the whole graph, whose arguments have these names."""
        graph = self._program.graph
        signature = self._program.graph_signature
        arguments = []
        for node, spec in zip(
            graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
        ):
            if spec.kind == InputKind.USER_INPUT:
                arguments.append(node)
            elif node.users:
                self._values[node] = self._state(spec)
        examples = [node.meta["val"] for node in arguments]
        inputs = [type_of(x)(name) for x, name in zip(examples, names, strict=True)]
        self._values.update(zip(arguments, inputs, strict=True))
        guards = Guards.of(examples)
        if checks_shapes:
            for node, own in zip(arguments, guards.for_each_argument(), strict=True):
                if None in self._values[node].type.shape:
                    self._values[node] = Guarded(own)(self._values[node])

        assertions = []
        for node in graph.nodes:
            if node.op == "call_function":
                self._values[node] = self._translated(node)
                if isinstance(self._values[node], Assertion):
                    assertions.append((self._values[node], origin_of(node)))

        translated = Translated(inputs, guards, results, [], [], {}, {}, self._rng)
        (ends,) = graph.output_node().args
        for end, spec in zip(ends, signature.output_specs, strict=True):
            is_node = isinstance(end, torch.fx.Node)
            y = as_variable(self._values[end] if is_node else end)
            if spec.kind == OutputKind.USER_OUTPUT:
                translated.outputs.append(y)
                translated.dtypes.append(
                    getattr(end.meta["val"], "dtype", None) if is_node else None
                )
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                translated.overwritten[[node.name for node in arguments].index(spec.target)] = y
            elif spec.kind != OutputKind.TOKEN:
                translated.updates[self._shared(path_in(spec.target))] = y
        for assertion, origin in assertions if translated.outputs else ():
            with inheriting(origin):
                translated.outputs[0] = assertion.before(translated.outputs[0])
        return translated

    def _shared(self, path: str) -> SharedVariable:
        """The variable for the parameter or the buffer at a path."""
        holder, _, attribute = path.rpartition(".")
        tensor = getattr(self._module.get_submodule(holder), attribute)
        x = self._variable_for(self._names[id(tensor)], tensor)
        x.is_parameter = isinstance(tensor, torch.nn.Parameter)
        return x

    def _state(self, spec: InputSpec) -> Variable | None:
        """What stands for an input of the graph that is no argument."""
        if spec.kind == InputKind.TOKEN:
            return None
        path = path_in(spec.target)
        if spec.kind not in (InputKind.PARAMETER, InputKind.BUFFER):
            tensor = self._program.constants[spec.target]
            if not isinstance(tensor, torch.Tensor) or tensor.requires_grad:
                what = f"{path} is neither a parameter, a buffer nor a constant tensor"
                raise unsupported(what, users_line([], path.rpartition(".")[0]))
            return Constant(array_of(tensor))
        x = self._shared(path)
        holder, _, attribute = path.rpartition(".")
        first_path = self._paths[id(self._module.get_submodule(holder))]
        own_name = f"{first_path}.{attribute}".removeprefix(".")
        return x if own_name == x.name else ops.UsedAs(own_name)(x)

    def _translated(self, node: torch.fx.Node) -> Any:
        """What stands for a node's result: a variable, a number, or a list of variables."""
        origin = origin_of(node)
        rule = rule_for(node.target)
        if rule is None:
            raise unsupported(f"{name_of(node)} is not supported", origin)
        example = node.meta.get("val")
        try:
            with inheriting(origin):
                return self._fitted(self._applied(rule, node, example), example)
        except (NotImplementedError, TypeError, ValueError, IndexError) as error:
            raise unsupported(f"{name_of(node)} is not supported here: {error}", origin) from error

    def _applied(self, rule: Rule, node: torch.fx.Node, example: Any) -> Any:
        """Call a rule with all the arguments of its operator, in the order of the schema."""
        args = torch.fx.node.map_arg(_arguments(node), lambda x: self._values.get(x))
        first = example[0] if isinstance(example, (tuple, list)) and example else example
        if rule.casts is not None:
            operands = torch.fx.node.map_arg(node.args, lambda x: x.meta["val"])
            dtype = first.dtype if rule.casts == "result" else torch.result_type(*operands)
            cast = functools.partial(_cast, dtype=dtype_of(dtype))
            args = [*map(cast, args[: rule.operands]), *args[rule.operands :]]
        options: dict[str, Any] = {}
        wanted = _keywords(rule.function)
        if "dtype" in wanted:
            options["dtype"] = dtype_of(first.dtype)
        if "rng" in wanted:
            options["rng"] = self._rng
        return rule.function(*args, **options)

    def _fitted(self, y: Any, example: Any) -> Any:
        """Give a result the dtype that PyTorch's has, and declare the extents that export knows."""
        if isinstance(y, (tuple, list)):
            return [self._fitted(*pair) for pair in zip(y, example, strict=False)]
        if y is None or not isinstance(example, torch.Tensor):
            return y
        y = ops.cast(y, dtype_of(example.dtype))
        if y.ndim and not example.ndim:  # PyTorch lets a scalar have an axis 0.
            y = ops.reshape(y, [])
        shape = list(map(fixed_value, example.shape))
        if any(n is not None and n != own for n, own in zip(shape, y.type.shape, strict=True)):
            pairs = zip(shape, ops.lengths(y), strict=True)
            y = ops.specify_shape(y, [own if n is None else n for n, own in pairs])
        if example.dtype in self._narrow:
            rounding = _Narrowing(str(example.dtype).removeprefix("torch."))
            return ops.WithGradient(rounding)(rounding(y), y)
        return y


@dataclass(frozen=True)
class _Narrowing:
    """Rounds a value, or as a rule of `WithGradient` its gradient, to a 16-bit float."""

    name: str

    def __call__(self, *values: Variable) -> Variable:
        return ops.quantize(values[-1], float_format(self.name))


def _cast(value: Any, dtype: str) -> Any:
    if isinstance(value, (tuple, list)):
        return [_cast(item, dtype) for item in value]
    return ops.cast(value, dtype) if isinstance(value, Variable) else value


@functools.cache
def _keywords(function: Callable[..., Any]) -> set[str]:
    if isinstance(function, ops.Primitive) or inspect.isbuiltin(function):
        return set()
    return set(inspect.getfullargspec(function).kwonlyargs)


def _arguments(node: torch.fx.Node) -> list[Any]:
    """A node's arguments in the order of its operator's schema, with the defaults filled in."""
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return list(node.args)
    given = dict(zip((x.name for x in schema.arguments), node.args, strict=False)) | dict(
        node.kwargs
    )
    return [given.get(x.name, x.default_value) for x in schema.arguments if x.name not in IGNORED]
