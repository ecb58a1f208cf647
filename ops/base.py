"""How to describe a built-in op.

An op is a frozen dataclass that derives from `Primitive`. Its fields are its parameters, and two
ops with equal fields are equal. It is described once, for all devices, in four parts:

1. `make_node` checks the inputs and gives the outputs' types. It runs when the graph is built,
   while some extents are still None, and again for each set of argument shapes.
2. `compute` gives the outputs in NumPy. It is the reference that kernels are checked against.
3. `pullback` builds the gradients of the inputs from that of the output.
4. One of these methods describes the kernel. They see only nodes whose shapes are all known.

   - `element` gives the output at one position, in the scalar IR. Most ops use this, since the
     compiler can then fuse them with their neighbours.
   - `expand` gives the output as a graph of other ops, as a softmax or a convolution does.
   - `scatter` gives values and the positions to write them to, as `inc_subtensor` does.
   - `side_reduction` gives what each element adds to a count or a maximum, as `Overflow` does.

The other members of `Primitive` have defaults. They tell the compiler which inputs are shapes
(`shape_inputs`), what can go wrong at run time (`faults`), how much work an element is (`cost`,
`terms`, `is_view`), and what it may do with the node (`simplify`, `picks_from`, `axis_rules`).

An elementwise op derives from `Pointwise`, where one `formula` serves as both `compute` and
`element`. An op that needs no gradient, kernel or name of its own is better written as a plain
function of other ops. `DimShuffle` in views.py is a short example; docs/extending.md has another.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from symfx.graph import Apply, Op, Shape, TensorLike, TensorType, Variable, as_variable, show_shape
from symfx.ir import scalar
from symfx.ir.extent import is_dynamic
from symfx.ir.index import Position, Reader, broadcast
from symfx.ir.scalar import Scalar
from symfx.util.dtypes import Array

from .axes import NEW_AXIS, AxisRule, broadcast_axes

if TYPE_CHECKING:
    from .indexing import Scatter

__all__ = ["AxisLike", "Gradients", "Pointwise", "Primitive", "normal_axes"]

AxisLike: TypeAlias = int | Sequence[int] | Array | None
"""An axis, several of them, or None for all. A negative axis counts from the end."""

Gradients: TypeAlias = Sequence[Variable | None]
"""The gradients of a node's inputs, in their order. None stands for zero."""

ArrayOrVariable = TypeVar("ArrayOrVariable", Array, Variable)
"""For a helper that serves both `compute` and `expand`."""


class Primitive(Op):
    """An op that the compiler turns into kernels. The module's docstring says how to write one.

    The methods that take `*inputs` or `*arrays` get one argument for each input of the node. These
    are typed as `Any` here, so that a subclass can give each its own name.
    """

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        """The positions of the inputs whose values decide the output's shape, and nothing else."""
        return ()

    @property
    def is_view(self) -> bool:
        """Whether the op only picks elements of its first input, at no cost."""
        return False

    @property
    def cost(self) -> int:
        """Roughly how many scalar operations an element takes. It limits the size of kernels."""
        return 1

    def compute(self, node: Apply, /, *arrays: Any) -> Array | list[Array]:
        """Compute the output with NumPy, or a list of them if there are several.

        Each input is an array. The results are converted to the outputs' dtypes afterwards.
        """
        raise NotImplementedError

    def pullback(self, g: Variable, y: Variable, /, *inputs: Any) -> Gradients:
        """Build the gradients of the inputs, given the gradient `g` of the output `y`.

        Each input is a variable. The list may stop early, and the remaining inputs then get zero.
        """
        return []

    def element(self, node: Apply, at: Position, /, *inputs: Any) -> Scalar | Sequence[Scalar]:
        """The output at the position `at` in the scalar IR, or one scalar for each output.

        Each input is a `Reader`: a function from a position to that input's element there.
        """
        raise NotImplementedError

    def simplify(self, node: Apply) -> Variable | None:
        """A variable that replaces the output on every device once shapes are known, or None."""
        return None

    def expand(self, node: Apply) -> Variable | None:
        """The output as a graph of other ops, to make kernels of; or None to keep the node."""
        return None

    def scatters(self, node: Apply) -> bool:
        """Whether `scatter` describes this node."""
        return False

    def scatter(self, node: Apply, output: Reader, /, *inputs: Any) -> Scatter:
        """The values to write into a copy of the first input, and their positions.

        Each input is a `Reader`, and `output` reads the copy as it has been written so far.
        """
        raise NotImplementedError

    @property
    def is_side_reduction(self) -> bool:
        """Whether `side_reduction` describes this op."""
        return False

    def side_reduction(self, node: Apply, at: Position, /, *inputs: Any) -> Sequence[Scalar]:
        """For each scalar output, what one element of the first input contributes.

        Booleans are counted. Of int32 values, which must not be negative, the largest is kept.
        Neither depends on order, so any kernel that visits those elements can do it on the side.
        """
        raise NotImplementedError

    def picks_from(self, node: Apply) -> Sequence[int]:
        """The positions of the inputs from which the output takes its elements.

        Each element of the output must be zero or, up to its sign, an element of one of them. The
        output is then fixed point if they are, and `FixedPointAnalysis` can give it a type.
        """
        return (0,) if self.is_view else ()

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        """The ways in which a batch axis may pass through the node.

        Without a rule, each MPI rank computes the whole node, and a loop computes it in each step.
        """
        return ()

    def terms(self, node: Apply) -> int:
        """How many terms are reduced into each element of the output."""
        return 1

    def faults(self, node: Apply) -> list[Variable]:
        """Boolean tensors that are true where `compute` would raise the error of `fault`.

        Kernels cannot raise, so the compiler adds a guard that tests each of these.
        """
        return []

    def fault(self, suffix: str) -> Exception:
        """The error to raise when one of `faults` is true. Its message ends with `suffix`."""
        return IndexError(f"an index is out of bounds{suffix}")

    def node(self, inputs: Sequence[Variable], dtype: str, shape: Sequence[int | None]) -> Apply:
        """Make a node of this op with one output, for `make_node` to return."""
        return Apply(self, inputs, [TensorType(dtype, shape)()])

    # The remaining methods implement Theano's interface, that of `Op`, with those above.

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        with np.errstate(all="ignore"):
            computed = self.compute(node, *inputs)
            results = computed if isinstance(computed, list) else [computed]
            for cell, result, output in zip(output_storage, results, node.outputs, strict=True):
                cell[0] = np.asarray(result, output.dtype)

    def grad(self, inputs: list[Variable], output_grads: list[Variable]) -> Gradients:
        return self.L_op(inputs, self.make_node(*inputs).outputs, output_grads)

    def L_op(
        self, inputs: list[Variable], outputs: list[Variable], output_grads: list[Variable]
    ) -> Gradients:
        grads = self.pullback(output_grads[0], outputs[0], *inputs)
        return [*grads, *[None] * (len(inputs) - len(grads))]

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        return [i for i in range(len(node.inputs)) if i not in self.shape_inputs]

    def remake(self, node: Apply, inputs: list[Variable]) -> Apply:
        return self.make_node(*inputs)


class Pointwise(Primitive):
    """An op that applies a scalar formula to each element of inputs that broadcast.

    A subclass defines `formula`, and `dtypes` unless its one output has the first input's dtype.
    """

    def formula(self, *inputs: Any) -> Scalar | Sequence[Scalar]:
        """The output's element, or one for each output, from a `Scalar` for each input."""
        raise NotImplementedError

    def dtypes(self, *inputs: str) -> Sequence[str]:
        """The dtype of each output, given that of each input."""
        return inputs[:1]

    def make_node(self, *inputs: TensorLike) -> Apply:
        variables = [as_variable(x) for x in inputs]
        shape = broadcast_shapes(*(x.type.shape for x in variables))
        dtypes = self.dtypes(*(x.dtype for x in variables))
        return Apply(self, variables, [TensorType(dtype, shape)() for dtype in dtypes])

    def compute(self, node: Apply, *arrays: Array) -> Array | list[Array]:
        return scalar.evaluate(self.formula, *arrays)

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        inputs = dict(enumerate(node.inputs))
        ndim = node.outputs[0].ndim
        for axis in range(ndim):
            yield AxisRule(broadcast_axes(inputs, ndim, axis), axis)
        yield AxisRule(broadcast_axes(inputs, ndim, NEW_AXIS), NEW_AXIS, op=self)

    def element(self, node: Apply, at: Position, *inputs: Reader) -> Scalar | Sequence[Scalar]:
        pairs = zip(inputs, node.inputs, strict=True)
        return self.formula(*(read(broadcast(at, x.static_shape)) for read, x in pairs))


def known_shape(x: Array | Variable) -> tuple[int, ...]:
    """The shape of an array, or of a variable whose extents are all known."""
    return x.static_shape if isinstance(x, Variable) else x.shape


def common_extent(extents: Sequence[int | None]) -> int | None:
    """Check that some extents can be equal, and return their value if it is known."""
    known = [n for n in extents if n is not None]
    if len(set(known)) > 1:
        distinct = " and ".join(map(str, dict.fromkeys(known)))
        raise ValueError(f"the extents {distinct} must be equal")
    # If one of them changes between calls, so does the result.
    return max(known, key=is_dynamic, default=None)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape to which NumPy broadcasts some shapes, whose extents may be unknown."""
    ndim = max(map(len, shapes), default=0)
    padded = [(1,) * (ndim - len(shape)) + shape for shape in shapes]
    result = []
    for extents in zip(*padded, strict=True):
        deciding = [n for n in extents if n != 1]
        if len(set(deciding) - {None}) > 1:
            raise ValueError(f"shapes {' and '.join(map(show_shape, shapes))} do not broadcast")
        result.append(common_extent(deciding) if deciding else 1)
    return tuple(result)


def normal_axes(axis: AxisLike, ndim: int) -> tuple[int, ...]:
    """Check an axis argument for a tensor of rank `ndim`, and return its axes, counted from 0."""
    if axis is None:
        return tuple(range(ndim))
    axes: list[Any] = list(axis) if isinstance(axis, (list, tuple, range, np.ndarray)) else [axis]
    for a in axes:
        if not isinstance(a, (int, np.integer)):
            raise TypeError(f"an axis must be an integer, not {a!r}")
        if not -ndim <= a < ndim:
            raise ValueError(f"axis {a} is out of range for a tensor of rank {ndim}")
    result = tuple(int(a) % ndim for a in axes)
    if len(set(result)) < len(result):
        raise ValueError(f"an axis is repeated in {axis}")
    return result
