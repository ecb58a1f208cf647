"""What the compiler needs to know about a built-in op."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from symfx.graph import Apply, Op, Shape, TensorType, Variable, as_variable, show_shape
from symfx.ir import scalar
from symfx.ir.extent import DynamicDim
from symfx.ir.index import Position, Reader, broadcast
from symfx.ir.scalar import Scalar
from symfx.util.dtypes import Array

from .axes import NEW_AXIS, AxisRule, broadcast_axes

__all__ = ["Pointwise", "Primitive", "normal_axes"]


class Primitive(Op):
    """An op that is compiled. Subclasses are frozen dataclasses.

    Each has `make_node`, `compute` and `pullback`, and describes its kernel by one of `element`,
    `expand`, `scatter` and `side_reduction`. Those four see nodes whose shapes are all known.
    """

    @property
    def shape_inputs(self) -> tuple[int, ...]:
        """Inputs whose values decide the output's shape, and nothing else."""
        return ()

    @property
    def is_view(self) -> bool:
        """Whether the op only picks elements of its first input, at no cost."""
        return False

    @property
    def cost(self) -> int:
        """Roughly how many scalar operations an element takes. It limits the size of kernels."""
        return 1

    def compute(self, node: Apply, /, *arrays: Any) -> Any:
        """The output in NumPy; a list if there are several."""
        raise NotImplementedError

    def pullback(self, g: Variable, y: Variable, /, *inputs: Any) -> Sequence[Any]:
        """The gradients of the leading inputs, given the gradient `g` of the output `y`."""
        return []

    def element(self, node: Apply, at: Position, /, *inputs: Any) -> Scalar | Sequence[Scalar]:
        """The output at one position. Each input is a `Reader`."""
        raise NotImplementedError

    def simplify(self, node: Apply) -> Variable | None:
        """What stands for the output once shapes are known, on every device; or None."""
        return None

    def expand(self, node: Apply) -> Variable | None:
        """The output in terms of other ops, or None to keep the node."""
        return None

    def scatters(self, node: Apply) -> bool:
        """Whether `scatter` describes this node."""
        return False

    def scatter(self, node: Apply, output: Reader, /, *inputs: Any) -> Any:
        """A `Scatter` of values into a copy of the first input, which `output` reads."""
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
        """Inputs of which each element of the output is one, up to its sign, unless it is zero.

        The format analysis follows grids through them.
        """
        return (0,) if self.is_view else ()

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        """The ways in which a batch axis may pass through the node.

        Without a rule, each MPI rank computes the whole node, and a loop computes it in each step.
        """
        return ()

    def terms(self, node: Apply) -> int:
        """How many terms are reduced into each element."""
        return 1

    def faults(self, node: Apply) -> list[Variable]:
        """Boolean tensors that are true where `compute` would raise `fault`."""
        return []

    def fault(self, suffix: str) -> Exception:
        return IndexError(f"an index is out of bounds{suffix}")

    def node(self, inputs: Sequence[Variable], dtype: str, shape: Sequence[int | None]) -> Apply:
        return Apply(self, inputs, [TensorType(dtype, shape)()])

    def perform(self, node: Apply, inputs: list[Array], output_storage: list[list[Any]]) -> None:
        with np.errstate(all="ignore"):
            results = self.compute(node, *inputs)
            results = results if isinstance(results, list) else [results]
            for cell, result, output in zip(output_storage, results, node.outputs, strict=True):
                cell[0] = np.asarray(result, output.dtype)

    def grad(self, inputs: list[Variable], output_grads: list[Variable]) -> Sequence[Any]:
        return self.L_op(inputs, self.make_node(*inputs).outputs, output_grads)

    def L_op(
        self, inputs: list[Variable], outputs: list[Variable], output_grads: list[Variable]
    ) -> Sequence[Any]:
        grads = self.pullback(output_grads[0], outputs[0], *inputs)
        return [*grads, *[None] * (len(inputs) - len(grads))]

    def sources(self, node: Apply, output: int) -> Sequence[int]:
        return [i for i in range(len(node.inputs)) if i not in self.shape_inputs]

    def remake(self, node: Apply, inputs: list[Variable]) -> Apply:
        return self.make_node(*inputs)


class Pointwise(Primitive):
    """A scalar formula, applied to inputs that broadcast."""

    def formula(self, *inputs: Any) -> Any:
        """One Scalar for each output, from one for each input."""
        raise NotImplementedError

    def dtypes(self, *inputs: str) -> Sequence[str]:
        """The outputs' dtypes, from the inputs'."""
        return inputs[:1]

    def make_node(self, *inputs: Any) -> Apply:
        variables = [as_variable(x) for x in inputs]
        shape = broadcast_shapes(*(x.type.shape for x in variables))
        dtypes = self.dtypes(*(x.dtype for x in variables))
        return Apply(self, variables, [TensorType(dtype, shape)() for dtype in dtypes])

    def compute(self, node: Apply, *arrays: Array) -> Any:
        return scalar.evaluate(self.formula, *arrays)

    def axis_rules(self, node: Apply) -> Iterable[AxisRule]:
        inputs = dict(enumerate(node.inputs))
        ndim = node.outputs[0].ndim
        for axis in range(ndim):
            yield AxisRule(broadcast_axes(inputs, ndim, axis), axis)
        yield AxisRule(broadcast_axes(inputs, ndim, NEW_AXIS), NEW_AXIS, op=self)

    def element(self, node: Apply, at: Position, *inputs: Reader) -> Any:
        pairs = zip(inputs, node.inputs, strict=True)
        return self.formula(*(read(broadcast(at, x.static_shape)) for read, x in pairs))


def common_extent(extents: Sequence[int | None]) -> int | None:
    """The extent of axes that must be equal."""
    known = [n for n in extents if n is not None]
    if len(set(known)) > 1:
        raise ValueError(
            f"the extents {' and '.join(map(str, dict.fromkeys(known)))} must be equal"
        )
    return max(known, key=lambda n: isinstance(n, DynamicDim), default=None)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's rule, on shapes with unknown extents."""
    ndim = max(map(len, shapes), default=0)
    result = []
    for extents in zip(*((1,) * (ndim - len(shape)) + shape for shape in shapes), strict=True):
        stretching = [n for n in extents if n != 1]
        if len(set(stretching) - {None}) > 1:
            raise ValueError(f"shapes {' and '.join(map(show_shape, shapes))} do not broadcast")
        result.append(common_extent(stretching) if stretching else 1)
    return tuple(result)


def normal_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """An axis, several, or None for all, as non-negative numbers."""
    if axis is None:
        return tuple(range(ndim))
    axes = list(axis) if isinstance(axis, (list, tuple, range, np.ndarray)) else [axis]
    for a in axes:
        if not isinstance(a, (int, np.integer)):
            raise TypeError(f"an axis must be an integer, not {a!r}")
        if not -ndim <= a < ndim:
            raise ValueError(f"axis {a} is out of range for a tensor of rank {ndim}")
    result = tuple(int(a) % ndim for a in axes)
    if len(set(result)) < len(result):
        raise ValueError(f"an axis is repeated in {axis}")
    return result
