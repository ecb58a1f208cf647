"""Products over any axes. Each pair of tensors becomes one product of matrices, or of stacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.ops import rounds_once
from symfx.tensor.arranging import diagonal

__all__ = ["batched_dot", "batched_tensordot", "einsum", "tensordot"]


class Labelled(NamedTuple):
    """A tensor with a label for each axis, as in Einstein's notation."""

    tensor: Variable
    labels: list[Hashable]

    def ordered(self, labels: Sequence[Hashable]) -> Variable:
        """The tensor, transposed so that its axes are in the order of `labels`."""
        return self.tensor.transpose([self.labels.index(label) for label in labels])

    @property
    def lengths(self) -> dict[Hashable, Variable]:
        """The length of each axis, by its label."""
        return dict(zip(self.labels, ops.lengths(self.tensor), strict=True))


def _contract(a: Labelled, b: Labelled, kept: Sequence[Hashable]) -> Labelled:
    """Multiply two tensors, and sum over the labels that both have, unless they are `kept`."""
    common = [label for label in a.labels if label in b.labels]
    batch = [label for label in common if label in kept]
    summed = [label for label in common if label not in kept]
    rows = [label for label in a.labels if label not in common]
    columns = [label for label in b.labels if label not in common]
    sizes = b.lengths | a.lengths

    def as_matrices(operand: Labelled, down: list[Hashable], across: list[Hashable]) -> Variable:
        """Join each group of axes into one, which gives a matrix or a stack of matrices."""
        labels = [*batch, *down, *across]
        x = ops.specify_shape(operand.ordered(labels), [sizes[label] for label in labels])
        groups = [batch, down, across] if batch else [down, across]
        shape = [ops.product_of([sizes[label] for label in group]) for group in groups]
        return ops.reshape(x, shape)

    product = ops.Dot()(as_matrices(a, rows, summed), as_matrices(b, summed, columns))
    labels = [*batch, *rows, *columns]
    return Labelled(ops.reshape(product, [sizes[label] for label in labels]), labels)


def _tensordot(x: TensorLike, y: TensorLike, axes: Any, batched: bool) -> Variable:
    a = as_variable(x)
    b = as_variable(y)
    batch_axes = [0] if batched else []
    is_count = not isinstance(axes, Sequence) and not getattr(axes, "ndim", 0)
    if is_count:
        first = len(batch_axes)
        if not 0 <= axes <= min(a.ndim, b.ndim) - first:
            raise ValueError(f"cannot sum over {axes} axes of {a.type} and {b.type}")
        axes = range(a.ndim - axes, a.ndim), range(first, first + axes)
    if len(axes) != 2:
        raise ValueError(f"axes must be a number, or a pair of lists of axes, not {axes}")
    axes_of_a, axes_of_b = axes
    left = ops.normal_axes(axes_of_a, a.ndim)
    right = ops.normal_axes(axes_of_b, b.ndim)
    if len(left) != len(right) or (batched and 0 in (*left, *right)):
        raise ValueError(f"the axes {left} and {right} cannot be paired")

    # An axis of `a` has its number as its label. One of `b` has its partner's label, or a new one.
    partners = dict(zip([*batch_axes, *right], [*batch_axes, *left], strict=True))
    labels_of_a: list[Hashable] = list(range(a.ndim))
    labels_of_b: list[Hashable] = [partners.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    return _contract(Labelled(a, labels_of_a), Labelled(b, labels_of_b), batch_axes).tensor


def tensordot(a: TensorLike, b: TensorLike, axes: int | Sequence[Any] = 2) -> Variable:
    """Multiply two tensors and sum over pairs of their axes, as NumPy's `tensordot` does.

    A number `axes` pairs that many last axes of `a` with the first ones of `b`. Two lists name the
    axes of each. The result has the other axes of `a`, and then those of `b`.
    """
    return _tensordot(a, b, axes, batched=False)


def batched_tensordot(x: TensorLike, y: TensorLike, axes: int | Sequence[Any] = 2) -> Variable:
    """The `tensordot` of each pair `x[i]`, `y[i]`. Axes are numbered as in `x` and `y`."""
    return _tensordot(x, y, axes, batched=True)


def batched_dot(a: TensorLike, b: TensorLike) -> Variable:
    """The `dot` of each pair `a[i]`, `b[i]`."""
    a = as_variable(a)
    b = as_variable(b)
    if not a.ndim or not b.ndim:
        raise TypeError(f"batched_dot needs a batch axis in {a.type} and {b.type}")
    has_scalars = min(a.ndim, b.ndim) == 1
    axes = 0 if has_scalars else [[a.ndim - 1], [max(1, b.ndim - 2)]]
    return _tensordot(a, b, axes, batched=True)


def _labels(term: str, ndim: int) -> list[Hashable]:
    """The label of each axis in one term of `einsum`'s subscripts.

    The axes under an ellipsis are numbered from the last, with negative numbers.
    """
    before, ellipsis, after = term.partition("...")
    letters = before + after
    unnamed = ndim - len(letters)
    fits = unnamed >= 0 if ellipsis else unnamed == 0
    if not fits or not all(letter.isalpha() for letter in letters):
        raise ValueError(f"einsum: {term!r} does not describe a tensor of rank {ndim}")
    return [*before, *range(-unnamed, 0), *after]


def _simplified(x: Labelled, kept: Sequence[Hashable]) -> Labelled:
    """Take the diagonal for each repeated label, and sum over the labels that are not `kept`."""
    tensor, labels = x
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            first = labels.index(label)
            second = labels.index(label, first + 1)
            shape = ops.lengths(tensor)
            shape[second] = shape[first]
            tensor = diagonal(ops.specify_shape(tensor, shape), 0, first, second)
            others = [other for axis, other in enumerate(labels) if axis not in (first, second)]
            labels = [*others, label]
    summed = [axis for axis, label in enumerate(labels) if label not in kept]
    remaining = [label for label in labels if label in kept]
    return Labelled(tensor.sum(summed, tensor.dtype), remaining)


def _stretched(x: Labelled, other: Labelled) -> Labelled:
    """Broadcast each axis of length 1 to the length that its label has in `other`."""
    other_lengths = other.lengths
    shape = []
    for label, length in x.lengths.items():
        if label in other_lengths:
            length = ops.switch(ops.eq(length, 1), other_lengths[label], length)
        shape.append(length)
    return x._replace(tensor=ops.broadcast_to(x.tensor, shape))


def _output_labels(term: str | None, operands: Sequence[Labelled]) -> list[Hashable]:
    """The labels of `einsum`'s result. Without a term, the letters that appear once are kept."""
    counts = Counter(label for operand in operands for label in operand.labels)
    if term is None:
        letters = [label for label in counts if isinstance(label, str) and counts[label] == 1]
        term = "..." + "".join(sorted(letters))
    unnamed = [label for label in counts if isinstance(label, int)]
    labels = _labels(term, len(term.replace("...", "")) + len(unnamed))
    if len(set(labels)) < len(labels) or any(label not in counts for label in labels):
        raise ValueError(f"einsum: each label of {term!r} must be in an operand, and be there once")
    return labels


@rounds_once
def einsum(subscripts: str, *operands: TensorLike) -> Variable:
    """A sum of products in Einstein's notation, as in NumPy's `einsum`.

    The operands are multiplied from left to right.

    >>> einsum("ij,j", [[1, 2], [3, 4]], [1, 10]).eval()
    array([21, 43])
    """
    input_terms, arrow, output_term = subscripts.replace(" ", "").partition("->")
    tensors = [as_variable(x) for x in operands]
    terms = input_terms.split(",")
    if len(terms) != len(tensors):
        raise ValueError(
            f"einsum: {subscripts!r} has {len(terms)} terms for {len(tensors)} tensors"
        )
    factors = [Labelled(x, _labels(term, x.ndim)) for x, term in zip(tensors, terms, strict=True)]
    output = _output_labels(output_term if arrow else None, factors)

    result, *rest = factors
    while rest:
        factor, *rest = rest
        kept = [*output, *(label for later in rest for label in later.labels)]
        a = _simplified(result, kept + factor.labels)
        b = _simplified(factor, kept + result.labels)
        result = _contract(_stretched(a, b), _stretched(b, a), kept)
    return _simplified(result, output).ordered(output)
