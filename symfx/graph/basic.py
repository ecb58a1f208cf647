"""The graph: typed variables, and the Apply nodes that compute them with an Op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Literal, TypeAlias, overload

import numpy as np

from symfx.graph.operators import Operators
from symfx.graph.origin import Origin, current_origin, inheriting, locate, new_lineage
from symfx.util import dtypes
from symfx.util.dtypes import Array
from symfx.util.traced import TracedDim

Shape = tuple[int | None, ...]
"""The extent of each axis. None is one that is not known until the function is called."""


@dataclass(frozen=True, init=False)
class TensorType:
    """The type of a tensor: a dtype, and a shape in which None is an unknown extent.

    Calling a type makes an input variable. Theano's broadcast patterns are shapes too: True stands
    for 1 and False for None.
    """

    dtype: str
    shape: Shape

    def __init__(
        self,
        dtype: Any,
        shape: Iterable[int | None] = (),
        broadcastable: Iterable[bool] | None = None,
        name: str | None = None,  # Theano took this, and it had no effect.
    ) -> None:
        extents = shape if broadcastable is None else map(bool, broadcastable)
        object.__setattr__(self, "dtype", dtypes.checked(dtype))
        object.__setattr__(self, "shape", tuple(map(_extent, extents)))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def broadcastable(self) -> tuple[bool, ...]:
        """For each axis, whether it is known to have length 1."""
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
    """Check one entry of a shape or of a broadcast pattern, and return it as an extent."""
    if isinstance(value, (bool, np.bool_)):
        return 1 if value else None
    if isinstance(value, TracedDim):  # An extent of 0 or 1 is a case of its own.
        if value > 1:
            return value
        value = int(value)
    if value is None or (isinstance(value, int) and value >= 0):
        return value
    if isinstance(value, np.integer) and value >= 0:
        return int(value)
    raise ValueError(f"an extent must be a non-negative integer or None, not {value!r}")


def show_shape(shape: Shape) -> str:
    """A shape as messages show it, with a question mark for an unknown extent."""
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
        """The name of the elements' type, such as "float32"."""
        return self.type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.type.ndim

    @property
    def broadcastable(self) -> tuple[bool, ...]:
        """For each axis, whether it is known to have length 1."""
        return self.type.broadcastable

    @property
    def static_shape(self) -> tuple[int, ...]:
        """The shape as integers, in a graph that has been specialised to its arguments."""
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
        """Pickle the nodes first and in order, so that a deep graph needs no deep recursion."""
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

    @property
    def value(self) -> Array:
        """The same as `data`, under Theano's name."""
        return self.data

    @property
    def content(self) -> object:
        """A key that equal constants share. It holds their bytes, as 0.0 == -0.0 and NaN != NaN."""
        return self.type, self.varying, self.data.tobytes() if self.data.size <= 1024 else id(self)

    def __repr__(self) -> str:
        if self.name is not None:
            return self.name
        if self.data.size > 6:
            return "<constant>"
        return str(self.data.tolist() if self.ndim else self.data)


TensorLike: TypeAlias = "Variable | Array | np.generic | float | Sequence[Any]"
"""What an op takes for a tensor: a variable, an array, a number, or a nested list of them."""


def as_variable(value: TensorLike, name: str | None = None) -> Variable:
    """Return a variable as it is, and turn any other tensor into a constant."""
    if isinstance(value, Variable):
        return value
    if dtypes.is_weak(value):
        return Constant(np.array(value, dtypes.literal_dtype(value)), name)
    if isinstance(value, (list, tuple)):
        if any(isinstance(item, Variable) for item in value):
            return Operators.from_items(value)
        if _holds_python_floats(value):
            return Constant(np.array(value, dtypes.checked(None)), name)
    if np.asarray(value).dtype.kind not in "biuf":
        raise TypeError(f"cannot use {value!r} as a tensor")
    return Constant(value, name)


def _holds_python_floats(items: Sequence[Any]) -> bool:
    """Whether a nested list is of floats that have no dtype of their own, and so take floatX."""
    if np.asarray(items).dtype != "float64":
        return False
    return all(map(dtypes.is_weak, np.array(items, object).flat))


class Apply:
    """A node of the graph: one use of an op, on some inputs.

    It takes ownership of `outputs`, and never changes afterwards.
    """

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
        self.lineage = new_lineage()
        for index, output in enumerate(outputs):
            output.owner, output.index = self, index
        if loops := op.loops(self):
            for output in outputs:
                output.loops = loops

    def __reduce__(self) -> Any:
        inputs = [x if x.owner is None else (x.owner, x.index) for x in self.inputs]
        outputs = [(y.type, y.name) for y in self.outputs]
        return _restored, (self.op, inputs, outputs, self.origin)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.inputs))})"


def _restored(op: Op, inputs: list[Any], outputs: list[Any], origin: Origin) -> Apply:
    """Rebuild a pickled node. An input is a leaf, or a node and the number of one of its outputs."""
    variables = [x if isinstance(x, Variable) else x[0].outputs[x[1]] for x in inputs]
    with inheriting(origin):
        return Apply(op, variables, [type(name) for type, name in outputs])


class Op:
    """An operation on tensors, with Theano's signatures.

    A subclass with `perform`, and `make_node` or else `itypes` and `otypes`, runs on every device,
    by way of the host. With `grad` it is differentiable. Ops whose `__props__` are equal are
    merged.
    """

    __props__: tuple[str, ...] | None = None
    itypes: Sequence[TensorType] | None = None
    otypes: Sequence[TensorType] | None = None
    default_output: int | None = None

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
        """The same as `grad`, for an op whose gradient reads its outputs."""
        return self.grad(inputs, output_grads)

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        """The positions of the inputs on whose values an output depends."""
        pattern = self.connection_pattern(node)
        return [i for i in range(len(node.inputs)) if pattern is None or pattern[i][output]]

    def connection_pattern(self, node: Apply) -> Sequence[Sequence[bool]] | None:
        """For each input, whether each output depends on its values. None says that all do."""
        return None

    def shown_inputs(self, node: Apply) -> Sequence[Variable]:
        """The inputs that listings and the viewer show."""
        return node.inputs

    def loops(self, node: Apply) -> frozenset[Variable]:
        """The steps of the loops within which the node's outputs change."""
        return frozenset().union(*(x.loops for x in node.inputs))

    def remake(self, node: Apply, inputs: list[Variable]) -> Apply:
        """Make a node like `node`, on other inputs."""
        return Apply(self, inputs, [output.type() for output in node.outputs])

    @overload
    def __call__(
        self, *inputs: TensorLike, return_list: Literal[False] = False, **options: Any
    ) -> Variable: ...

    @overload
    def __call__(
        self, *inputs: TensorLike, return_list: Literal[True], **options: Any
    ) -> list[Variable]: ...

    def __call__(
        self, *inputs: TensorLike, return_list: bool = False, **options: Any
    ) -> Variable | list[Variable]:
        """Apply the op, and return its output. An op with several outputs returns a list of them.

        Typed code asks for that list with `return_list=True`, which gives one for any op.
        """
        try:
            outputs = self.make_node(*inputs, **options).outputs
        except (TypeError, ValueError, IndexError) as error:
            locate(error, describe(self, inputs), current_origin())
            raise
        if self.default_output is not None:
            outputs = [outputs[self.default_output]]
        return outputs if return_list or len(outputs) != 1 else outputs[0]

    def _identity(self) -> object:
        """What two ops must have in common to be equal."""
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
    """Show an op with the dtypes and shapes of its inputs, for error messages."""

    def shown(x: Any) -> str:
        if not isinstance(x, Variable):
            return repr(x)
        return str(x.type) if x.name is None else f"{x.name}: {x.type}"

    return f"{op}({', '.join(map(shown, inputs))})"


def producer(variable: Variable) -> Op | None:
    """The op that computes a variable, or None for a leaf."""
    return None if variable.owner is None else variable.owner.op


def operands(variable: Variable) -> list[Variable]:
    """The inputs of the node that computes a variable. A leaf has none."""
    return [] if variable.owner is None else variable.owner.inputs


def toposort(
    roots: Iterable[Variable],
    stop: Container[Variable] = (),
    follow: Callable[[Apply], Sequence[Variable]] = lambda node: node.inputs,
) -> list[Apply]:
    """The nodes that compute `roots`, each after those that it reads.

    The walk is depth first. It takes the inputs that `follow` gives, and ends at those in `stop`.
    """
    order: list[Apply] = []
    seen: set[Apply] = set()
    stack: list[Variable | Apply] = [*roots]  # A node stands for the moment when it is complete.
    stack.reverse()
    while stack:
        item = stack.pop()
        if isinstance(item, Apply):
            order.append(item)
        elif item.owner is not None and item.owner not in seen and item not in stop:
            seen.add(item.owner)
            stack.append(item.owner)
            stack.extend(reversed(follow(item.owner)))
    return order
