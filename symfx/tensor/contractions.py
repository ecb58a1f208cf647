"""Products over any axes. Each pair of tensors becomes one product of matrices, or of stacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.tensor.arranging import diagonal

__all__ = ["batched_dot", "batched_tensordot", "einsum", "tensordot"]


class Labelled(NamedTuple):
    tensor: Variable
    labels: list[Hashable]

    def ordered(self, labels: Sequence[Hashable]) -> Variable:
        return self.tensor.transpose([self.labels.index(label) for label in labels])

    @property
    def lengths(self) -> dict[Hashable, Variable]:
        return dict(zip(self.labels, ops.lengths(self.tensor), strict=True))


def _contract(a: Labelled, b: Labelled, kept: Sequence[Hashable]) -> Labelled:
    """The product, summed over the labels that both have, unless they are `kept`."""
    stack = [label for label in a.labels if label in b.labels and label in kept]
    summed = [label for label in a.labels if label in b.labels and label not in kept]
    rows, columns = ([x for x in own.labels if x not in (*stack, *summed)] for own in (a, b))
    sizes = b.lengths | a.lengths

    def matrices(own: Labelled, *groups: list[Hashable]) -> Variable:
        labels = [label for group in groups for label in group]
        x = ops.specify_shape(own.ordered(labels), [sizes[label] for label in labels])
        return ops.reshape(x, [ops.product_of([sizes[x] for x in g]) for g in groups[not stack :]])

    product = ops.Dot()(matrices(a, stack, rows, summed), matrices(b, stack, summed, columns))
    labels = [*stack, *rows, *columns]
    return Labelled(ops.reshape(product, [sizes[label] for label in labels]), labels)


def _tensordot(x: Any, y: Any, axes: Any, batched: bool) -> Variable:
    a, b = as_variable(x), as_variable(y)
    if not isinstance(axes, Sequence) and not getattr(axes, "ndim", 0):
        if not 0 <= axes <= min(a.ndim, b.ndim) - batched:
            raise ValueError(f"cannot sum over {axes} axes of {a.type} and {b.type}")
        axes = range(a.ndim - axes, a.ndim), range(batched, batched + axes)
    if len(axes) != 2:
        raise ValueError(f"axes must be a number, or a pair of lists of axes, not {axes}")
    left, right = (ops.normal_axes(own, z.ndim) for own, z in zip(axes, (a, b), strict=True))
    if len(left) != len(right) or (batched and 0 in (*left, *right)):
        raise ValueError(f"the axes {left} and {right} cannot be paired")
    twins = dict(zip(right, left, strict=True)) | ({0: 0} if batched else {})
    labels: list[Hashable] = [twins.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    return _contract(Labelled(a, [*range(a.ndim)]), Labelled(b, labels), [0] * batched).tensor


def tensordot(a: Any, b: Any, axes: Any = 2) -> Variable:
    return _tensordot(a, b, axes, batched=False)


def batched_tensordot(x: Any, y: Any, axes: Any = 2) -> Variable:
    """`tensordot` of each pair `x[i]`, `y[i]`. Axes are numbered as in `x` and `y`."""
    return _tensordot(x, y, axes, batched=True)


def batched_dot(a: Any, b: Any) -> Variable:
    """`dot` of each pair `a[i]`, `b[i]`."""
    a, b = as_variable(a), as_variable(b)
    if not a.ndim or not b.ndim:
        raise TypeError(f"batched_dot needs a batch axis in {a.type} and {b.type}")
    axes = 0 if min(a.ndim, b.ndim) == 1 else [[a.ndim - 1], [max(1, b.ndim - 2)]]
    return _tensordot(a, b, axes, batched=True)


def _labels(term: str, ndim: int) -> list[Hashable]:
    """The axes under an ellipsis are numbered from the last, with negative numbers."""
    before, dots, after = term.partition("...")
    hidden = ndim - len(before + after)
    if not (before + after + "a").isalpha() or hidden < 0 or (hidden and not dots):
        raise ValueError(f"einsum: {term!r} does not describe a tensor of rank {ndim}")
    return [*before, *range(-hidden, 0), *after]


def _simplified(x: Labelled, kept: Sequence[Hashable]) -> Labelled:
    """With diagonals taken for repeated labels, and summed over those that are not `kept`."""
    tensor, labels = x
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            pair = [axis for axis, own in enumerate(labels) if own == label][:2]
            shape = ops.lengths(tensor)
            shape[pair[1]] = shape[pair[0]]
            tensor = diagonal(ops.specify_shape(tensor, shape), 0, *pair)
            labels = [*(own for axis, own in enumerate(labels) if axis not in pair), label]
    dropped = [axis for axis, label in enumerate(labels) if label not in kept]
    return Labelled(tensor.sum(dropped, tensor.dtype), [x for x in labels if x in kept])


def _stretched(x: Labelled, other: Labelled) -> Labelled:
    """With each axis of length 1 broadcast to its twin."""
    twins = other.lengths
    shape = [
        ops.switch(ops.eq(n, 1), twins[k], n) if k in twins else n for k, n in x.lengths.items()
    ]
    return x._replace(tensor=ops.broadcast_to(x.tensor, shape))


def einsum(subscripts: str, *operands: Any) -> Variable:
    """NumPy's `einsum`. The operands are multiplied from left to right.

    >>> einsum("ij,j", [[1, 2], [3, 4]], [1, 10]).eval()
    array([21, 43])
    """
    given, arrow, wanted = subscripts.replace(" ", "").partition("->")
    tensors, terms = [as_variable(x) for x in operands], given.split(",")
    if len(terms) != len(tensors):
        raise ValueError(
            f"einsum: {subscripts!r} has {len(terms)} terms for {len(tensors)} tensors"
        )
    parts = [Labelled(x, _labels(term, x.ndim)) for x, term in zip(tensors, terms, strict=True)]
    counts = Counter(label for part in parts for label in part.labels)
    hidden = sum(isinstance(label, int) for label in counts)
    if not arrow:
        wanted = "..." + "".join(
            sorted(x for x, n in counts.items() if isinstance(x, str) and n == 1)
        )
    output = _labels(wanted, len(wanted.replace("...", "")) + hidden)
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ValueError(
            f"einsum: each label of {wanted!r} must be in an operand, and be there once"
        )

    result, *rest = parts
    while rest:
        part, *rest = rest
        kept = [*output, *(label for later in rest for label in later.labels)]
        a, b = _simplified(result, kept + part.labels), _simplified(part, kept + result.labels)
        result = _contract(_stretched(a, b), _stretched(b, a), kept)
    return _simplified(result, output).ordered(output)
