"""The verifier of scalar expressions: the rules that every target takes for granted.

The functions that build expressions check little, since they are on the compiler's hot path. A
malformed expression would otherwise show as an error in generated source, or as a wrong result.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from symfx.ir.index import (
    COMBINE,
    RECURRENCE,
    Affine,
    Atom,
    Bounded,
    Fold,
    Load,
    LoopIndex,
    Matmul,
    Quotient,
    RunningTotal,
)
from symfx.ir.scalar import (
    COMPARISONS,
    IEEE_FUNCTIONS,
    LIBM,
    Argument,
    Bitcast,
    Const,
    Convert,
    Operation,
    Scalar,
    walk,
)
from symfx.util.dtypes import DTYPES, FLOATS, HALF, SIGNED, UNSIGNED

_INTEGERS = (*SIGNED, *UNSIGNED)
_NUMBERS = (*_INTEGERS, *FLOATS)

_BINARY = (
    *"add sub mul div floordiv and or xor shl shr copysign pow fmod atan2".split(),
    *COMPARISONS,
)
_ARITY = {**dict.fromkeys(_BINARY, 2), "select": 3}
"""How many operands an operation takes, where that is not one."""

_OPERAND_DTYPES: dict[str, Sequence[str]] = {
    **dict.fromkeys(("add", "sub", "mul", "div", "neg"), _NUMBERS),
    **dict.fromkeys(("and", "or", "xor", "not"), ("bool", *_INTEGERS)),
    **dict.fromkeys(("floordiv", "shl", "shr", "power_of_two"), _INTEGERS),
    **dict.fromkeys((*COMPARISONS, "select"), DTYPES),
    **dict.fromkeys((*IEEE_FUNCTIONS, *LIBM), FLOATS),
    "round_to_half": ("float32",),
    "to_half": ("float32",),
    "from_half": (HALF,),
}

_RESULT_DTYPES: dict[str, Sequence[str]] = {
    **dict.fromkeys(COMPARISONS, ("bool",)),
    "to_half": (HALF,),
    "from_half": ("float32",),
    "power_of_two": ("float32", "float64"),
}
"""What an operation may give, where that is not the dtype of its operands."""


class VerificationError(RuntimeError):
    """An expression or a kernel breaks a rule of the IR. The fault is an op's, or the compiler's."""


def verify(roots: Sequence[Scalar], bound: Iterable[Scalar] = ()) -> None:
    """Check the expressions behind `roots`, which may have no free variables but those in `bound`."""
    bound = frozenset(bound)
    for root in roots:
        _verify_bound(root.free, bound)
    for value in walk(roots):
        _verify_kind(value)
        if value in value.free and value.operands:
            _verify_main_reduction(value, bound)
        elif not isinstance(value, (LoopIndex, RunningTotal, Fold)):
            if value.free != frozenset().union(*[operand.free for operand in value.operands]):
                raise VerificationError(
                    f"{_name(value)} has other free variables than its operands"
                )


def verify_address(address: Scalar) -> None:
    """Check that an expression can be the address of a load or a store."""
    if address.dtype != "int64":
        raise VerificationError(f"an address must be int64, not {address.dtype}")
    if not isinstance(address, (Const, Argument, Affine)):
        raise VerificationError(f"an address must be an affine index, not {_name(address)}")


def verify_loops(loops: Sequence[Scalar]) -> None:
    """Check that expressions can be the counters of nested loops."""
    for loop in loops:
        if not isinstance(loop, LoopIndex):
            raise VerificationError(f"a loop must have a LoopIndex, not {_name(loop)}")
    if len(set(loops)) < len(loops):
        raise VerificationError("a loop is bound twice")


def verify_element(dtype: str, buffer_dtype: str, access: str) -> None:
    """Check that a load or a store, which `access` names, has the dtype of its buffer."""
    held = HALF if buffer_dtype == "float16" else buffer_dtype
    if dtype != held:
        raise VerificationError(f"a {access} of {dtype} does not suit a buffer of {held}")


def _name(value: Scalar) -> str:
    return value.opcode if isinstance(value, Operation) else type(value).__name__


def _verify_bound(free: frozenset[Scalar], bound: frozenset[Scalar]) -> None:
    if not free <= bound:
        names = sorted({_name(variable) for variable in free - bound})
        raise VerificationError(f"nothing binds a free {' or '.join(names)}")


def _verify_main_reduction(reduction: Scalar, bound: frozenset[Scalar]) -> None:
    """A main reduction hides its operands' free variables from its readers, so they are checked here."""
    assert isinstance(reduction, (Fold, Matmul))
    inner = bound.union(reduction.loops)
    if isinstance(reduction, Fold):
        inner = inner.union(reduction.running_totals)
    for operand in reduction.operands:
        _verify_bound(operand.free, inner)


def _verify_kind(value: Scalar) -> None:
    """Check one expression against the rules of its kind."""
    if value.dtype not in DTYPES:
        raise VerificationError(f"{_name(value)} has the unknown dtype {value.dtype!r}")
    match value:
        case Operation():
            _verify_operation(value)
        case Const() if value.value.ndim:
            raise VerificationError("a constant in a kernel must be one number, not an array")
        case Convert() if value.dtype == "bool":
            raise VerificationError("a conversion to bool must be a comparison with zero")
        case Bitcast() if np.dtype(value.dtype).itemsize != np.dtype(value.operand.dtype).itemsize:
            raise VerificationError(f"{value.operand.dtype} and {value.dtype} differ in size")
        case Affine():
            _verify_affine(value)
        case Quotient() if not isinstance(value.dividend, Affine) or value.divisor < 1:
            raise VerificationError("a quotient must divide an affine index by a positive number")
        case Bounded() if value.operand.dtype != "int64":
            raise VerificationError(f"an index must be int64, not {value.operand.dtype}")
        case Load():
            verify_address(value.address)
            verify_element(value.dtype, value.buffer.dtype, "load")
        case Fold():
            _verify_fold(value)
        case Matmul():
            verify_loops(value.loops)
            if value.lhs.dtype != value.rhs.dtype:
                dtypes = f"{value.lhs.dtype} and {value.rhs.dtype}"
                raise VerificationError(f"a matmul needs operands of one dtype, not {dtypes}")


def _verify_operation(operation: Operation) -> None:
    opcode = operation.opcode
    dtypes = [operand.dtype for operand in operation.operands]
    arity = _ARITY.get(opcode, 1)
    if len(dtypes) != arity:
        raise VerificationError(f"{opcode} has arity {arity}, not {len(dtypes)}")
    if opcode == "select":
        condition, *dtypes = dtypes
        if condition != "bool":
            raise VerificationError(f"select needs a bool condition, not {condition}")
    if len(set(dtypes)) > 1:
        raise VerificationError(f"{opcode} needs operands of one dtype, not {' and '.join(dtypes)}")
    dtype = dtypes[0]
    if dtype not in _OPERAND_DTYPES[opcode]:
        raise VerificationError(f"{opcode} does not take {dtype}")
    if operation.dtype not in _RESULT_DTYPES.get(opcode, (dtype,)):
        raise VerificationError(f"{opcode} of {dtype} does not give {operation.dtype}")


def _verify_affine(index: Affine) -> None:
    if not index.operands or len(index.operands) != len(index.factors):
        raise VerificationError("an affine index needs atoms, and one factor for each")
    for atom in index.operands:
        if not isinstance(atom, Atom):
            raise VerificationError(f"a term of an index must be an atom, not {_name(atom)}")


def _verify_fold(fold: Fold) -> None:
    verify_loops(fold.loops)
    if fold.kind not in (*COMBINE, RECURRENCE):
        raise VerificationError(f"a fold has the unknown kind {fold.kind!r}")
    for total in fold.running_totals:
        if fold.kind != RECURRENCE:
            raise VerificationError(f"the term of a {fold.kind} may not read a running total")
        if total.dtype != fold.dtype:
            raise VerificationError(f"a step turns a total of {total.dtype} into {fold.dtype}")
