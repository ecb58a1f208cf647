"""The operators and NumPy-style methods of variables.

They are found in `symfx.ops` and `symfx.tensor` when they are called, because the ops are built on the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import symfx

if TYPE_CHECKING:
    from symfx.graph.basic import Variable


def _forward(name: str) -> Callable[..., Variable]:
    def method(self: Any, *args: Any, **options: Any) -> Any:
        function = getattr(symfx.ops, name, None) or getattr(symfx.tensor, name)
        return function(self, *args, **options)

    method.__doc__ = f"`T.{name}` of this variable."
    return method


def _pair(name: str) -> tuple[Callable[..., Variable], Callable[..., Variable]]:
    return _forward(name), lambda self, other: getattr(symfx.ops, name)(other, self)


def _unpacked(args: tuple[Any, ...]) -> Any:
    """`f(a, b)` and `f((a, b))` mean the same."""
    rank = getattr(args[0], "ndim", 0) if len(args) == 1 else None
    return args[0] if rank or (rank == 0 and isinstance(args[0], (list, tuple))) else args


class Operators:
    __array_ufunc__ = None  # makes `array * variable` symbolic

    __add__, __radd__ = _pair("add")
    __sub__, __rsub__ = _pair("sub")
    __mul__, __rmul__ = _pair("mul")
    __truediv__, __rtruediv__ = _pair("true_div")
    __floordiv__, __rfloordiv__ = _pair("int_div")
    __mod__, __rmod__ = _pair("mod")
    __pow__, __rpow__ = _pair("pow")
    __matmul__, __rmatmul__ = _pair("matmul")
    __and__, __rand__ = _pair("and_")
    __or__, __ror__ = _pair("or_")
    __xor__, __rxor__ = _pair("xor")
    __lt__, __le__, __gt__, __ge__ = _forward("lt"), _forward("le"), _forward("gt"), _forward("ge")
    __neg__, __abs__, __invert__ = _forward("neg"), _forward("abs_"), _forward("invert")
    __getitem__ = _forward("subtensor")

    sum, prod, mean = _forward("sum"), _forward("prod"), _forward("mean")
    var, std = _forward("var"), _forward("std")
    max, min, all, any = _forward("max"), _forward("min"), _forward("all"), _forward("any")
    argmax, argmin = _forward("argmax"), _forward("argmin")
    astype, clip, round, dot = (
        _forward("cast"),
        _forward("clip"),
        _forward("round"),
        _forward("dot"),
    )
    flatten, ravel = _forward("flatten"), _forward("flatten")
    squeeze, swapaxes = _forward("squeeze"), _forward("swapaxes")
    zeros_like, ones_like = _forward("zeros_like"), _forward("ones_like")
    cumsum, cumprod, fill = _forward("cumsum"), _forward("cumprod"), _forward("fill")
    sort, argsort, searchsorted = _forward("sort"), _forward("argsort"), _forward("searchsorted")
    nonzero, nonzero_values = _forward("nonzero"), _forward("nonzero_values")
    repeat, take, norm, ptp = (
        _forward("repeat"),
        _forward("take"),
        _forward("norm"),
        _forward("ptp"),
    )
    diagonal, trace = _forward("diagonal"), _forward("trace")

    def __pos__(self: Any) -> Variable:
        return self

    def __divmod__(self, other: Any) -> tuple[Variable, Variable]:
        return self // other, self % other

    def compress(self, condition: Any, axis: int | None = None) -> Variable:
        return symfx.tensor.compress(condition, self, axis)

    def copy(self, name: str | None = None) -> Variable:
        """The same value as a variable of its own."""
        result = symfx.ops.Identity()(self)
        result.name = name
        return result

    def eval(self, inputs_to_values: Mapping[Variable, Any] | None = None) -> Any:
        """The value, given those of its inputs. The function that computes it is kept."""
        values, kept = dict(inputs_to_values or {}), vars(self).setdefault("_functions", {})
        if (inputs := tuple(values)) not in kept:
            kept[inputs] = self._compiled(inputs)
        return kept[inputs](*values.values())

    def _compiled(self, inputs: Sequence[Variable]) -> Callable[..., Any]:
        return symfx.function(inputs, self, on_unused_input="ignore", lazy=True)

    @property
    def shape(self) -> Variable:
        return symfx.ops.shape(self)

    @property
    def size(self) -> Variable:
        return symfx.ops.size(self)

    @property
    def T(self) -> Variable:
        return symfx.ops.transpose(self)

    def transpose(self, *axes: Any) -> Variable:
        given = axes and axes[0] is not None
        return symfx.ops.transpose(self, _unpacked(axes) if given else None)

    def dimshuffle(self, *pattern: Any) -> Variable:
        return symfx.ops.dimshuffle(self, _unpacked(pattern))

    def reshape(self, *shape: Any, ndim: int | None = None) -> Variable:
        if len(shape) == 2 and _unpacked(shape[:1]) is shape[0]:  # Theano's (shape, ndim)
            return symfx.ops.reshape(self, *shape)
        return symfx.ops.reshape(self, _unpacked(shape), ndim)

    def __iter__(self: Any) -> Iterator[Variable]:
        if not self.ndim or self.type.shape[0] is None:
            raise TypeError(f"cannot iterate over {self}: its length is not known")
        return (self[i] for i in range(self.type.shape[0]))

    @staticmethod
    def from_items(items: Sequence[Any]) -> Variable:
        return symfx.ops.stack(items)
