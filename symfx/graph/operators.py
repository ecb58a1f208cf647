"""The operators and NumPy-style methods of variables.

The ops are built on the graph, so this module cannot import them. A method looks its function up in
`symfx.ops` or `symfx.tensor` when it is called.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import symfx

if TYPE_CHECKING:
    from symfx.graph.basic import TensorLike, Variable

    BinaryOperator = Callable[[Any, TensorLike], Variable]


def _forward(name: str) -> Callable[..., Variable]:
    """The method that calls the function `name`, with the variable as its first argument."""

    def method(self: Any, *args: Any, **options: Any) -> Any:
        function = getattr(symfx.ops, name, None) or getattr(symfx.tensor, name)
        return function(self, *args, **options)

    method.__doc__ = f"The same as `T.{name}` of this variable."
    return method


def _pair(name: str) -> tuple[BinaryOperator, BinaryOperator]:
    """The methods for an operator with the variable on its left, and with it on its right."""

    def reflected(self: Any, other: TensorLike) -> Any:
        return getattr(symfx.ops, name)(other, self)

    return _forward(name), reflected


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0


def _unpacked(args: tuple[Any, ...]) -> Any:
    """The items of `f(a, b)`, or of `f((a, b))`, which means the same."""
    return args[0] if len(args) == 1 and _is_sequence(args[0]) else args


class Operators:
    """The part of `Variable` that builds new nodes."""

    __array_ufunc__ = None  # This makes `array * variable` symbolic.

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
    __lt__ = _forward("lt")
    __le__ = _forward("le")
    __gt__ = _forward("gt")
    __ge__ = _forward("ge")
    __neg__ = _forward("neg")
    __abs__ = _forward("abs_")
    __invert__ = _forward("invert")
    __getitem__ = _forward("subtensor")

    all = _forward("all")
    any = _forward("any")
    arccos = _forward("arccos")
    arccosh = _forward("arccosh")
    arcsin = _forward("arcsin")
    arcsinh = _forward("arcsinh")
    arctan = _forward("arctan")
    arctanh = _forward("arctanh")
    argmax = _forward("argmax")
    argmin = _forward("argmin")
    argsort = _forward("argsort")
    astype = _forward("cast")
    ceil = _forward("ceil")
    choose = _forward("choose")
    clip = _forward("clip")
    cos = _forward("cos")
    cosh = _forward("cosh")
    cumprod = _forward("cumprod")
    cumsum = _forward("cumsum")
    deg2rad = _forward("deg2rad")
    diagonal = _forward("diagonal")
    dot = _forward("dot")
    exp = _forward("exp")
    exp2 = _forward("exp2")
    expm1 = _forward("expm1")
    fill = _forward("fill")
    flatten = _forward("flatten")
    floor = _forward("floor")
    inc = _forward("inc_subtensor")
    log = _forward("log")
    log10 = _forward("log10")
    log1p = _forward("log1p")
    log2 = _forward("log2")
    max = _forward("max")
    mean = _forward("mean")
    min = _forward("min")
    nonzero = _forward("nonzero")
    nonzero_values = _forward("nonzero_values")
    norm = _forward("norm")
    ones_like = _forward("ones_like")
    prod = _forward("prod")
    ptp = _forward("ptp")
    rad2deg = _forward("rad2deg")
    ravel = _forward("flatten")
    repeat = _forward("repeat")
    round = _forward("round")
    searchsorted = _forward("searchsorted")
    set = _forward("set_subtensor")
    sin = _forward("sin")
    sinh = _forward("sinh")
    sort = _forward("sort")
    sqrt = _forward("sqrt")
    squeeze = _forward("squeeze")
    std = _forward("std")
    sum = _forward("sum")
    swapaxes = _forward("swapaxes")
    take = _forward("take")
    tan = _forward("tan")
    tanh = _forward("tanh")
    trace = _forward("trace")
    trunc = _forward("trunc")
    var = _forward("var")
    zeros_like = _forward("zeros_like")

    def __pos__(self) -> Self:
        return self

    def __divmod__(self, other: TensorLike) -> tuple[Variable, Variable]:
        return self // other, self % other

    def __iter__(self: Any) -> Iterator[Variable]:
        if not self.ndim or self.type.shape[0] is None:
            raise TypeError(f"cannot iterate over {self}: its length is not known")
        return (self[i] for i in range(self.type.shape[0]))

    def compress(self: Any, condition: TensorLike, axis: int | None = None) -> Variable:
        """The slices along `axis` where `condition` is true, as in `T.compress`."""
        return symfx.tensor.compress(condition, self, axis)

    def copy(self: Any, name: str | None = None) -> Variable:
        """The same value as a variable of its own."""
        result = symfx.ops.Identity()(self)
        result.name = name
        return result

    def eval(self, inputs_to_values: Mapping[Variable, Any] | None = None) -> Any:
        """Compute the value, given those of its inputs. The function that does so is kept."""
        values = dict(inputs_to_values or {})
        functions = vars(self).setdefault("_functions", {})
        if (inputs := tuple(values)) not in functions:
            functions[inputs] = self.evaluator(inputs)
        return functions[inputs](*values.values())

    def evaluator(self, inputs: Sequence[Variable]) -> Callable[..., Any]:
        """Compile the function that `eval` calls. `symfx.compat` puts Theano's in its place."""
        return symfx.function(inputs, self, on_unused_input="ignore", lazy=True)

    @property
    def shape(self: Any) -> Variable:
        """The shape, as a symbolic vector."""
        return symfx.ops.shape(self)

    @property
    def size(self: Any) -> Variable:
        """The number of elements, as a symbolic scalar."""
        return symfx.ops.size(self)

    @property
    def T(self: Any) -> Variable:
        """The tensor with its axes in reverse order."""
        return symfx.ops.transpose(self)

    @property
    def mT(self: Any) -> Variable:
        """The tensor with its last two axes exchanged."""
        return symfx.ops.swapaxes(self, -1, -2)

    def transpose(self: Any, *axes: Any) -> Variable:
        """The tensor with its axes in the given order, or by default in reverse order."""
        is_given = bool(axes) and axes[0] is not None
        return symfx.ops.transpose(self, _unpacked(axes) if is_given else None)

    def dimshuffle(self: Any, *pattern: Any) -> Variable:
        """Reorder the axes. An "x" inserts an axis of length 1, and such an axis may be left out."""
        return symfx.ops.dimshuffle(self, _unpacked(pattern))

    def reshape(self: Any, *shape: Any, ndim: int | None = None) -> Variable:
        """The elements in C order, in another shape. One extent may be -1."""
        if len(shape) == 2 and _is_sequence(shape[0]):  # This is Theano's (shape, ndim).
            return symfx.ops.reshape(self, *shape)
        return symfx.ops.reshape(self, _unpacked(shape), ndim)

    @staticmethod
    def from_items(items: Sequence[TensorLike]) -> Variable:
        """Stack a list that holds variables, for `as_variable`."""
        return symfx.ops.stack(items)
