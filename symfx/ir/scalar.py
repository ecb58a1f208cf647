"""The scalar IR: typed expressions for one element of a tensor.

Ops describe themselves in it once, for every target. Equal expressions are the same object.
Operations on constants are done at once with NumPy, and a constant may hold a whole array, so
the same description also evaluates on the host.
"""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from symfx.ir.extent import DynamicDim
from symfx.util.dtypes import FLOATS, Array


def from_scipy(name: str) -> Callable[..., Any]:
    """A special function, for which SciPy is imported when it is first called."""
    return lambda *args: getattr(importlib.import_module("scipy.special"), name)(*args)


_IN_NUMPY = (
    *"exp exp2 expm1 log log1p log2 log10 pow fmod".split(),
    *"sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh".split(),
)
_IN_SCIPY = dict(erf="erf", erfc="erfc", tgamma="gamma", lgamma="gammaln", j0="j0", j1="j1")
LIBM = (*_IN_NUMPY, *_IN_SCIPY)
COMPARISONS = ("lt", "le", "eq", "ne")
NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", *COMPARISONS)},
    **{name: getattr(np, name) for name in (*_IN_NUMPY, "abs", "sqrt", "copysign")},
    **{name: from_scipy(theirs) for name, theirs in _IN_SCIPY.items()},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint")},
    "div": np.divide,
    "floordiv": np.floor_divide,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "select": np.where,
}
"""The primitives, by their meaning in NumPy. `floordiv` is for integers, and never meets 0 or -1."""


def _binary(op: str) -> tuple[Callable[[Scalar, Any], Scalar], Callable[[Scalar, Any], Scalar]]:
    return lambda a, b: apply(op, a, b), lambda a, b: apply(op, b, a)


class Scalar:
    """`op` applied to `args`. `free` holds the loops and anchors that must be open to compute it."""

    __slots__ = ("op", "dtype", "args", "attr", "free", "__weakref__")
    __array_ufunc__ = None

    def __init__(self, op: str, dtype: str, args: tuple[Scalar, ...] = (), attr: Any = None):
        self.op, self.dtype, self.args, self.attr = op, dtype, args, attr
        self.free: frozenset[Scalar] = frozenset().union(*(arg.free for arg in args))

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("sub")
    __mul__, __rmul__ = _binary("mul")
    __truediv__, __rtruediv__ = _binary("div")
    __floordiv__, __rfloordiv__ = _binary("floordiv")
    __and__, __rand__ = _binary("and")
    __or__, __ror__ = _binary("or")
    __xor__, __rxor__ = _binary("xor")
    __lshift__, __rlshift__ = _binary("shl")
    __rshift__, __rrshift__ = _binary("shr")
    __lt__, __gt__ = _binary("lt")
    __le__, __ge__ = _binary("le")
    eq, ne = _binary("eq")[0], _binary("ne")[0]

    def __neg__(self) -> Scalar:
        return apply("neg", self)

    def __abs__(self) -> Scalar:
        return apply("abs", self) if self.is_float else select(self < 0, -self, self)

    def __invert__(self) -> Scalar:
        return apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a scalar expression has no truth value; use select")

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def evaluated(self) -> Array:
        """The value of an expression that was built from constants alone."""
        if self.op != "const":
            raise ValueError("the expression is not a constant")
        value: Array = self.attr
        return value

    def to(self, dtype: str) -> Scalar:
        """The value converted as NumPy's `astype` does."""
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return self.ne(0)
        if self.op == "const":
            with np.errstate(all="ignore"):
                return const(self.attr.astype(dtype), dtype)
        return node("cast", dtype, self)

    def view(self, dtype: str) -> Scalar:
        """The same bits as another dtype of the same size."""
        if dtype == self.dtype:
            return self
        if self.op == "const":
            return const(self.attr.view(dtype), dtype)
        if self.op == "view":
            return self.args[0].view(dtype)
        return node("view", dtype, self)


_interned: WeakValueDictionary[object, Scalar] = WeakValueDictionary()


def node(op: str, dtype: str, *args: Scalar, attr: Any = None, key: object = None) -> Scalar:
    """The one Scalar with these fields. `key` stands for `attr` where its equality is too loose."""
    identity = (op, dtype, args, attr if key is None else key)
    found = _interned.get(identity)
    if found is None:
        found = _interned[identity] = Scalar(op, dtype, args, attr)
    return found


def const(value: Any, dtype: str) -> Scalar:
    if isinstance(value, DynamicDim):
        return node("argument", "int64", attr=value).to(dtype)
    data: Array = np.asarray(value, dtype)
    if data.ndim:
        return Scalar("const", dtype, attr=data)
    return node("const", dtype, attr=data, key=data.tobytes())


def _typed(values: tuple[Any, ...]) -> list[Scalar]:
    """Numbers take the dtype of the expressions beside them, which must agree."""
    found = {value.dtype for value in values if isinstance(value, Scalar)}
    if len(found) != 1:
        raise TypeError(f"scalar operands need one dtype, not {sorted(found)}")
    dtype = found.pop()
    return [value if isinstance(value, Scalar) else const(value, dtype) for value in values]


def _fold_or_build(op: str, dtype: str, args: list[Scalar]) -> Scalar:
    if all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            return const(NUMPY[op](*(arg.attr for arg in args)), dtype)
    return node(op, dtype, *args)


def apply(op: str, *values: Any) -> Scalar:
    """A primitive of `NUMPY` on operands of one dtype."""
    args = _typed(values)
    if args[0].dtype == "bool":
        op = {"add": "or", "mul": "and"}.get(op, op)
        if op == "and" and (true := const(True, "bool")) in args:
            return args[args[0] is true]
    return _fold_or_build(op, "bool" if op in COMPARISONS else args[0].dtype, args)


def select(condition: Scalar, yes: Any, no: Any) -> Scalar:
    """`yes` or `no`, without a branch: both are computed."""
    a, b = _typed((yes, no))
    if condition.op == "const" and not condition.attr.ndim:
        return a if condition.attr else b
    return _fold_or_build("select", a.dtype, [condition, a, b])


def maximum(a: Scalar, b: Any) -> Scalar:
    """The larger value; NaN if either is."""
    return select((a > b) | a.ne(a) if a.is_float else a > b, a, b)


def minimum(a: Scalar, b: Any) -> Scalar:
    return select((a < b) | a.ne(a) if a.is_float else a < b, a, b)


def clamp(x: Scalar, low: Any, high: Any) -> Scalar:
    """`x` within bounds that are not NaN. A NaN in `x` passes."""
    return select(x < low, low, select(x > high, high, x))


def to_half(x: Scalar) -> Scalar:
    """The bits of a float32 as a float16, in a uint16. Only the CUDA target prints it."""
    if x.op == "const":
        return const(x.attr.astype("float16").view("uint16"), "uint16")
    return node("to_half", "uint16", x)


def from_half(bits: Scalar) -> Scalar:
    if bits.op == "const":
        return const(bits.attr.view("float16"), "float32")
    return node("from_half", "float32", bits)


def evaluate(formula: Callable[..., Any], *arrays: Array) -> list[Array]:
    """The results of a formula on arrays, which broadcast."""
    results = formula(*(const(array, array.dtype.name) for array in arrays))
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    results = [results] if isinstance(results, Scalar) else results
    return [np.broadcast_to(result.attr, shape) for result in results]


def evaluator(formula: Callable[..., Scalar]) -> Callable[..., Array]:
    return lambda *arrays: evaluate(formula, *arrays)[0]


def walk(roots: Iterable[Scalar], skip: Iterable[Scalar] = ()) -> Iterator[Scalar]:
    """Every expression behind `roots`, once, but none that is only behind one of `skip`."""
    stack, seen = list(roots), set(skip)
    while stack:
        if (value := stack.pop()) not in seen:
            seen.add(value)
            stack.extend(value.args)
            yield value
