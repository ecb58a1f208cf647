"""The scalar IR: typed expressions for one element of a tensor.

Ops describe themselves in it once, for every target. Equal expressions are the same object.
Operations on constants are done at once with NumPy, and a constant may hold a whole array, so
the same description also evaluates on the host.

Each kind of expression is a subclass of `Scalar`. Those for arithmetic are here, and those for
loops and memory are in `index`.
"""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import StrEnum, auto
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

from symfx.ir.extent import DynamicDim
from symfx.util.dtypes import FLOATS, HALF, Array
from symfx.util.traced import TracedDim, identity


class Opcode(StrEnum):
    """What an `Operation` computes. Each member equals its own name in lower case."""

    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    FLOORDIV = auto()  # It is for integers, and never meets a divisor of 0 or -1.
    NEG = auto()

    # These work on the bits of integers, and the first four on booleans too.
    AND = auto()
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()
    SHR = auto()

    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    SELECT = auto()

    # IEEE 754 fixes the results of these functions of floats.
    ABS = auto()
    SQRT = auto()
    COPYSIGN = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()
    ROUND_TO_HALF = auto()  # It rounds a float32 to the nearest float16, and keeps the dtype.

    # These call the target's math library, under the same name.
    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    LOG2 = auto()
    LOG10 = auto()
    POW = auto()
    FMOD = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ATAN2 = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    ERF = auto()
    ERFC = auto()
    TGAMMA = auto()
    LGAMMA = auto()
    J0 = auto()
    J1 = auto()

    # These change the dtype, so the functions of the same names build them, and `apply` does not.
    TO_HALF = auto()
    FROM_HALF = auto()
    POWER_OF_TWO = auto()


def from_scipy(name: str) -> Callable[..., Any]:
    """Wrap a function of `scipy.special`, so that SciPy is imported only when it is first called."""
    return lambda *args: getattr(importlib.import_module("scipy.special"), name)(*args)


_LIBM_IN_NUMPY = (
    *"exp exp2 expm1 log log1p log2 log10 pow fmod".split(),
    *"sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh".split(),
)
_LIBM_IN_SCIPY = dict(erf="erf", erfc="erfc", tgamma="gamma", lgamma="gammaln", j0="j0", j1="j1")

LIBM = (*_LIBM_IN_NUMPY, *_LIBM_IN_SCIPY)
"""The functions of floats that come from a target's math library, whose last bits may differ."""
IEEE_FUNCTIONS = ("abs", "sqrt", "copysign", "floor", "ceil", "trunc", "rint")
"""The functions of floats that give the same bits on every target."""
COMPARISONS = ("lt", "le", "eq", "ne")

NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", *COMPARISONS)},
    **{name: getattr(np, name) for name in (*_LIBM_IN_NUMPY, *IEEE_FUNCTIONS)},
    **{name: from_scipy(theirs) for name, theirs in _LIBM_IN_SCIPY.items()},
    "div": np.divide,
    "floordiv": np.floor_divide,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "select": np.where,
    "round_to_half": lambda x: x.astype("float16").astype(x.dtype),
}
"""The meaning in NumPy of each opcode that `apply` takes."""

_OPCODES = {name: Opcode(name) for name in NUMPY}  # A dict is much quicker than `Opcode(name)`.
_ON_BOOLEANS = {Opcode.ADD: Opcode.OR, Opcode.MUL: Opcode.AND}
_NOTHING: frozenset[Scalar] = frozenset()


def _operator(opcode: Opcode) -> Callable[[Scalar, Any], Scalar]:
    return lambda self, other: apply(opcode, self, other)


def _reflected(opcode: Opcode) -> Callable[[Scalar, Any], Scalar]:
    return lambda self, other: apply(opcode, other, self)


class Scalar:
    """An expression of one dtype, and the base class of every kind of expression.

    `operands` holds the expressions that it is computed from, for code that walks through all
    kinds alike; each kind also has names for its own. `free` holds its free variables: the loop
    indices, running totals and main reductions that must have values before it can be computed.

    `==` compares expressions by identity. `eq` and `ne` build comparisons of their values.
    """

    __slots__ = ("dtype", "operands", "free", "__weakref__")
    __array_ufunc__ = None  # An array on the left of an operator leaves the work to this class.

    def __init__(self, dtype: str, operands: tuple[Scalar, ...] = ()) -> None:
        self.dtype = dtype
        self.operands = operands
        self.free: frozenset[Scalar] = _NOTHING.union(*[operand.free for operand in operands])

    __add__, __radd__ = _operator(Opcode.ADD), _reflected(Opcode.ADD)
    __sub__, __rsub__ = _operator(Opcode.SUB), _reflected(Opcode.SUB)
    __mul__, __rmul__ = _operator(Opcode.MUL), _reflected(Opcode.MUL)
    __truediv__, __rtruediv__ = _operator(Opcode.DIV), _reflected(Opcode.DIV)
    __floordiv__, __rfloordiv__ = _operator(Opcode.FLOORDIV), _reflected(Opcode.FLOORDIV)
    __and__, __rand__ = _operator(Opcode.AND), _reflected(Opcode.AND)
    __or__, __ror__ = _operator(Opcode.OR), _reflected(Opcode.OR)
    __xor__, __rxor__ = _operator(Opcode.XOR), _reflected(Opcode.XOR)
    __lshift__, __rlshift__ = _operator(Opcode.SHL), _reflected(Opcode.SHL)
    __rshift__, __rrshift__ = _operator(Opcode.SHR), _reflected(Opcode.SHR)
    __lt__, __gt__ = _operator(Opcode.LT), _reflected(Opcode.LT)
    __le__, __ge__ = _operator(Opcode.LE), _reflected(Opcode.LE)
    eq = _operator(Opcode.EQ)
    ne = _operator(Opcode.NE)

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
        """Whether the dtype is a floating-point one."""
        return self.dtype in FLOATS

    def evaluated(self) -> Array:
        """The value of an expression that was built from constants alone."""
        if not isinstance(self, Const):
            raise ValueError("the expression is not a constant")
        return self.value

    def to(self, dtype: str) -> Scalar:
        """The value converted as NumPy's `astype` does."""
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return self.ne(0)
        if isinstance(self, Const):
            with np.errstate(all="ignore"):
                return const(self.value.astype(dtype), dtype)
        return interned(Convert, self, dtype)

    def view(self, dtype: str) -> Scalar:
        """The same bits as another dtype of the same size."""
        if dtype == self.dtype:
            return self
        if isinstance(self, Const):
            return const(self.value.view(dtype), dtype)
        if isinstance(self, Bitcast):
            return self.operand.view(dtype)
        return interned(Bitcast, self, dtype)


class Const(Scalar):
    """A literal. While an expression is evaluated on the host, it may hold a whole array."""

    __slots__ = ("value",)

    def __init__(self, value: Array, dtype: str) -> None:
        super().__init__(dtype)
        self.value = value


class Argument(Scalar):
    """An int64 that is known, but that a kernel takes as an argument, since it changes between calls."""

    __slots__ = ("value",)

    def __init__(self, value: int) -> None:
        super().__init__("int64")
        self.value = value


class Operation(Scalar):
    """An opcode applied to operands."""

    __slots__ = ("opcode",)

    def __init__(self, opcode: Opcode, operands: tuple[Scalar, ...], dtype: str) -> None:
        super().__init__(dtype, operands)
        self.opcode = opcode


class _Retyped(Scalar):
    """One operand under another dtype."""

    __slots__ = ()

    def __init__(self, operand: Scalar, dtype: str) -> None:
        super().__init__(dtype, (operand,))

    @property
    def operand(self) -> Scalar:
        return self.operands[0]


class Convert(_Retyped):
    """The value of `operand` in another dtype. `Scalar.to` builds it."""

    __slots__ = ()


class Bitcast(_Retyped):
    """The bits of `operand` as another dtype of the same size. `Scalar.view` builds it."""

    __slots__ = ()


_interned: WeakValueDictionary[object, Scalar] = WeakValueDictionary()


def interned(kind: Callable[..., Scalar], *fields: object, key: object = None) -> Scalar:
    """Build `kind(*fields)`, or find the equal expression that exists already.

    `key` stands for the fields where they cannot be hashed, or where their equality is too loose.
    """
    whole_key = (kind, fields if key is None else key)
    found = _interned.get(whole_key)
    if found is None:
        found = _interned[whole_key] = kind(*fields)
    return found


def const(value: ArrayLike, dtype: str) -> Scalar:
    """A number or an array as an expression. A dynamic extent becomes an argument of the kernel."""
    if isinstance(value, (DynamicDim, TracedDim)):
        return interned(Argument, value, key=identity(value)).to(dtype)
    data: Array = np.asarray(value, dtype)
    if data.ndim:
        return Const(data, dtype)
    return interned(Const, data, dtype, key=(data.tobytes(), dtype))


def _of_one_dtype(values: Sequence[Scalar | ArrayLike]) -> tuple[Scalar, ...]:
    """Give numbers the dtype of the expressions beside them, which must agree."""
    found = {value.dtype for value in values if isinstance(value, Scalar)}
    if len(found) != 1:
        raise TypeError(f"scalar operands need one dtype, not {sorted(found)}")
    dtype = found.pop()
    return tuple([value if isinstance(value, Scalar) else const(value, dtype) for value in values])


def _evaluate_or_build(opcode: Opcode, operands: tuple[Scalar, ...], dtype: str) -> Scalar:
    constants = [operand.value for operand in operands if isinstance(operand, Const)]
    if len(constants) < len(operands):
        return interned(Operation, opcode, operands, dtype)
    with np.errstate(all="ignore"):
        return const(NUMPY[opcode](*constants), dtype)


def apply(op: str, *values: Scalar | ArrayLike) -> Scalar:
    """Apply an `Opcode`, or the one of that name, to operands of one dtype."""
    opcode = _OPCODES.get(op)
    if opcode is None:
        raise ValueError(f"cannot apply {str(op)!r}; choose from {', '.join(sorted(_OPCODES))}")
    operands = _of_one_dtype(values)
    dtype = operands[0].dtype
    if dtype == "bool":
        opcode = _ON_BOOLEANS.get(opcode, opcode)
        true = const(True, "bool")
        if opcode == "and" and true in operands:
            left, right = operands
            return right if left is true else left
    return _evaluate_or_build(opcode, operands, "bool" if opcode in COMPARISONS else dtype)


def select(condition: Scalar, yes: Scalar | ArrayLike, no: Scalar | ArrayLike) -> Scalar:
    """Choose `yes` or `no`, without a branch: both are computed."""
    if_true, if_false = _of_one_dtype((yes, no))
    if isinstance(condition, Const) and not condition.value.ndim:
        return if_true if condition.value else if_false
    return _evaluate_or_build(Opcode.SELECT, (condition, if_true, if_false), if_true.dtype)


def maximum(a: Scalar, b: Scalar | ArrayLike) -> Scalar:
    """The larger of two values, or NaN if either is."""
    takes_a = (a > b) | a.ne(a) if a.is_float else a > b
    return select(takes_a, a, b)


def minimum(a: Scalar, b: Scalar | ArrayLike) -> Scalar:
    """The smaller of two values, or NaN if either is."""
    takes_a = (a < b) | a.ne(a) if a.is_float else a < b
    return select(takes_a, a, b)


def clamp(x: Scalar, low: Scalar | ArrayLike, high: Scalar | ArrayLike) -> Scalar:
    """Keep `x` within bounds that are in order, and not NaN. A NaN in `x` passes.

    Each of the two steps is one instruction on x86.
    """
    capped = select(x > high, high, x)
    return select(capped < low, low, capped)


def to_half(x: Scalar) -> Scalar:
    """Round a float32 to a float16, whose bits a uint16 holds. Only the CUDA target prints this."""
    if isinstance(x, Const):
        return const(x.value.astype("float16").view(HALF), HALF)
    return interned(Operation, Opcode.TO_HALF, (x,), HALF)


def from_half(bits: Scalar) -> Scalar:
    """Widen the float16 whose bits a uint16 holds to a float32. Only the CUDA target prints this."""
    if isinstance(bits, Const):
        return const(bits.value.view("float16"), "float32")
    return interned(Operation, Opcode.FROM_HALF, (bits,), "float32")


def evaluate(formula: Callable[..., Scalar | Iterable[Scalar]], *arrays: Array) -> list[Array]:
    """Compute the results of a formula on arrays, which broadcast."""
    results = formula(*(const(array, array.dtype.name) for array in arrays))
    if isinstance(results, Scalar):
        results = [results]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return [np.broadcast_to(result.evaluated(), shape) for result in results]


def evaluator(formula: Callable[..., Scalar]) -> Callable[..., Array]:
    """Turn a formula with one result into a function of arrays."""
    return lambda *arrays: evaluate(formula, *arrays)[0]


def walk(roots: Iterable[Scalar], skip: Iterable[Scalar] = ()) -> Iterator[Scalar]:
    """Yield every expression behind `roots` once, but none that is only behind one of `skip`."""
    stack = list(roots)
    seen = set(skip)
    while stack:
        value = stack.pop()
        if value not in seen:
            seen.add(value)
            stack.extend(value.operands)
            yield value


Kind = TypeVar("Kind", bound=Scalar)


def find(kind: type[Kind], roots: Iterable[Scalar], skip: Iterable[Scalar] = ()) -> list[Kind]:
    """List the expressions of one kind that `walk` meets."""
    return [value for value in walk(roots, skip) if isinstance(value, kind)]
