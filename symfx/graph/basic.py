"""The graph: typed variables, and the Apply nodes that compute them with an Op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from symfx.graph.operators import Operators
from symfx.graph.origin import Origin, current_origin, inheriting, locate
from symfx.util import dtypes
from symfx.util.dtypes import Array

Shape = tuple[int | None, ...]


@dataclass(frozen=True, init=False)
class TensorType:
    """A dtype and a shape in which None is an unknown extent.

    Theano's broadcast patterns are shapes too: True stands for 1 and False for None.
    """

    dtype: str
    shape: Shape

    def __init__(
        self,
        dtype: Any,
        shape: Iterable[int | None] = (),
        broadcastable: Iterable[bool] | None = None,
        name: str | None = None,  # Theano's, which had no effect
    ) -> None:
        extents = shape if broadcastable is None else map(bool, broadcastable)
        object.__setattr__(self, "dtype", dtypes.checked(dtype))
        object.__setattr__(self, "shape", tuple(map(_extent, extents)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def broadcastable(self) -> tuple[bool, ...]:
        return tuple(extent == 1 for extent in self.shape)

    def admits(self, shape: Shape) -> bool:
        """Whether a tensor of `shape` may have this type."""
        return len(shape) == self.ndim and all(
            a is None or b is None or a == b for a, b in zip(self.shape, shape, strict=True)
        )

    def __call__(self, name: str | None = None) -> Variable:
        return Variable(self, name=name)

    def __str__(self) -> str:
        return f"{self.dtype}{show_shape(self.shape)}"


def _extent(value: Any) -> int | None:
    if isinstance(value, bool):
        return 1 if value else None
    if value is None or (isinstance(value, int) and value >= 0):
        return value
    if isinstance(value, np.integer) and value >= 0:
        return int(value)
    raise ValueError(f"an extent must be a non-negative integer or None, not {value!r}")


def show_shape(shape: Shape) -> str:
    return str(tuple(shape)).replace("None", "?")


class Variable(Operators):
    """A tensor in a graph: an input if it has no `owner`, else output number `index` of that node.

    `==` compares identity, so variables serve as keys. `T.eq` compares values.
    """

    owner: Apply | None = None
    loops: frozenset[Variable] = frozenset()
    """The step counters of the loops within which it changes."""

    def __init__(self, type: TensorType, name: str | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"a variable's name must be a string or None, not {name!r}")
        self.type = type
        self.name = name
        self.index = 0

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return self.type.ndim

    @property
    def broadcastable(self) -> tuple[bool, ...]:
        return self.type.broadcastable

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape, in a graph that has been specialised to its arguments."""
        if None in self.type.shape:
            raise ValueError(f"the shape of {self} is not known yet: {self.type}")
        return self.type.shape  # type: ignore[return-value]

    @functools.cached_property
    def tag(self) -> SimpleNamespace:
        """A place for the user's notes."""
        return SimpleNamespace()

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_functions", "loops", "owner")
        return {key: value for key, value in vars(self).items() if key not in derived}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The nodes go first, in order, so that pickling one finds the earlier ones done."""
        if self.owner is None:
            return super().__reduce_ex__(protocol)
        nodes = toposort([self])
        roots = [x for node in nodes for x in node.inputs if x.owner is None]
        return _output_of_last, (roots, nodes, self.index), self.__getstate__()

    def __bool__(self) -> bool:
        if self.dtype == "bool":
            raise TypeError("a symbolic condition has no truth value; use T.switch")
        return True

    def __repr__(self) -> str:
        if self.name is not None:
            return self.name
        return f"<{self.type}>" if self.owner is None else f"{self.owner.op}.{self.index}"


def _output_of_last(roots: list[Variable], nodes: list[Apply], index: int) -> Variable:
    return nodes[-1].outputs[index]


class Constant(Variable):
    """A variable with a fixed value. Kernels read a `varying` one at run time."""

    def __init__(self, data: Any, name: str | None = None, varying: bool = False) -> None:
        self.data: Array = np.array(data, order="C")
        self.data = self.data.astype(dtypes.checked(self.data.dtype), copy=False)
        self.data.flags.writeable = False
        self.varying = varying
        super().__init__(TensorType(self.data.dtype, self.data.shape), name)

    def __repr__(self) -> str:
        if self.name is None:
            return (
                str(self.data.tolist() if self.ndim else self.data)
                if self.data.size <= 6
                else "<constant>"
            )
        return self.name


def as_variable(value: Any, name: str | None = None) -> Variable:
    """`value` itself if it is a variable, else a constant."""
    if isinstance(value, Variable):
        return value
    if dtypes.is_weak(value):
        return Constant(np.array(value, dtypes.literal_dtype(value)), name)
    if isinstance(value, (list, tuple)):
        if any(isinstance(item, Variable) for item in value):
            return Operators.from_items(value)
        if np.asarray(value).dtype == "float64" and all(
            map(dtypes.is_weak, np.array(value, object).flat)
        ):
            return Constant(np.array(value, dtypes.checked(None)), name)
    if np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(f"cannot use {value!r} as a tensor")
    return Constant(value, name)


class Apply:
    """One use of an op. It takes ownership of `outputs`, and never changes afterwards."""

    def __init__(self, op: Op, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        for variable in (*inputs, *outputs):
            if not isinstance(variable, Variable):
                raise TypeError(f"Apply of {op} needs variables, not {variable!r}")
        if any(output.owner is not None or output in inputs for output in outputs):
            raise ValueError(f"the outputs of {op} must be new variables, such as x.type()")
        self.op = op
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self.origin = current_origin()
        for index, output in enumerate(outputs):
            output.owner, output.index = self, index
        if loops := op.loops(self):
            for output in outputs:
                output.loops = loops

    def __reduce__(self) -> Any:
        inputs = [x if x.owner is None else (x.owner, x.index) for x in self.inputs]
        return _restored, (self.op, inputs, [(y.type, y.name) for y in self.outputs], self.origin)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.inputs))})"


def _restored(op: Op, inputs: list[Any], outputs: list[Any], origin: Origin) -> Apply:
    variables = [x if isinstance(x, Variable) else x[0].outputs[x[1]] for x in inputs]
    with inheriting(origin):
        return Apply(op, variables, [type(name) for type, name in outputs])


class Op:
    """An operation on tensors, with Theano's signatures.

    A subclass with `perform`, and `make_node` or else `itypes` and `otypes`, runs on every device,
    by way of the host.
    With `grad` it is differentiable. Ops whose `__props__` are equal are merged.
    """

    __props__: tuple[str, ...] | None = None
    itypes: Sequence[TensorType] | None = None
    otypes: Sequence[TensorType] | None = None
    default_output: int | None = None

    @property
    def _shown(self) -> int | None:
        """How many of its inputs listings show; None for all."""
        return None

    def make_node(self, *inputs: Any) -> Apply:
        """Check the inputs and return the node that computes the outputs from them."""
        if self.itypes is None or self.otypes is None:
            raise NotImplementedError(f"{self} has no make_node method, nor itypes and otypes")
        variables = [as_variable(x) for x in inputs]
        if [(x.dtype, x.ndim) for x in variables] != [(t.dtype, t.ndim) for t in self.itypes]:
            raise TypeError(f"the inputs must be {', '.join(map(str, self.itypes))}")
        return Apply(self, variables, [type() for type in self.otypes])

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        """Compute with NumPy, and put output `i` in `output_storage[i][0]`."""
        raise NotImplementedError(f"{self} has no perform method")

    def grad(self, inputs: list[Variable], output_grads: list[Variable]) -> Sequence[Any]:
        """The gradient for each input; None stands for zero."""
        raise NotImplementedError(f"{self} has no grad method, so it cannot be differentiated")

    def L_op(
        self, inputs: list[Variable], outputs: list[Variable], output_grads: list[Variable]
    ) -> Sequence[Any]:
        """`grad`, for ops that reuse their outputs."""
        return self.grad(inputs, output_grads)

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        """The positions of the inputs on whose values an output depends."""
        pattern = self.connection_pattern(node)
        return [i for i in range(len(node.inputs)) if pattern is None or pattern[i][output]]

    def connection_pattern(self, node: Apply) -> Sequence[Sequence[bool]] | None:
        """For each input, whether each output depends on its values. None says that all do."""
        return None

    def loops(self, node: Apply) -> frozenset[Variable]:
        """The `loops` of the outputs."""
        return frozenset().union(*(x.loops for x in node.inputs))

    def remake(self, node: Apply, inputs: list[Variable]) -> Apply:
        """`node` on other inputs."""
        return Apply(self, inputs, [output.type() for output in node.outputs])

    def __call__(self, *inputs: Any, return_list: bool = False, **options: Any) -> Any:
        try:
            outputs = self.make_node(*inputs, **options).outputs
        except (TypeError, ValueError, IndexError) as error:
            locate(error, describe(self, inputs), current_origin())
            raise
        if self.default_output is not None:
            outputs = [outputs[self.default_output]]
        return outputs[0] if len(outputs) == 1 and not return_list else outputs

    def _identity(self) -> object:
        if self.__props__ is None:
            return id(self)
        return type(self), *(getattr(self, name) for name in self.__props__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Op) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __str__(self) -> str:
        return type(self).__name__


def describe(op: Op, inputs: Iterable[Any]) -> str:
    """An op with the dtypes and shapes of its inputs, for error messages."""
    shown = (
        f"{x.name}: " * (x.name is not None) + str(x.type) if isinstance(x, Variable) else repr(x)
        for x in inputs
    )
    return f"{op}({', '.join(shown)})"


def producer(variable: Variable) -> Op | None:
    return None if variable.owner is None else variable.owner.op


def operands(variable: Variable) -> list[Variable]:
    return [] if variable.owner is None else variable.owner.inputs


def toposort(
    roots: Iterable[Variable],
    stop: Container[Variable] = (),
    follow: Callable[[Apply], Sequence[Variable]] = lambda node: node.inputs,
) -> list[Apply]:
    """The nodes that compute `roots`, depth first, without those behind a variable in `stop`."""
    order: list[Apply] = []
    seen: set[Apply] = set()
    stack: list[Variable | Apply] = list(roots)[::-1]  # type: ignore[assignment]
    while stack:
        item = stack.pop()
        if isinstance(item, Apply):
            order.append(item)
        elif item.owner is not None and item.owner not in seen and item not in stop:
            seen.add(item.owner)
            stack.append(item.owner)
            stack.extend(reversed(follow(item.owner)))
    return order
