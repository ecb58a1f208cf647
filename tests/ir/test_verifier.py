"""Each rule of the verifiers fires on something malformed, and lets the like of it pass."""

from dataclasses import dataclass

import numpy as np
import pytest

import symfx as sx
import symfx.tensor as T
from symfx.codegen.kernel import Kernel, SideReduction, Store
from symfx.codegen.verify import verify_kernel
from symfx.graph import TensorType
from symfx.ir.index import (
    RECURRENCE,
    Affine,
    Bounded,
    Fold,
    Index,
    Load,
    LoopIndex,
    Matmul,
    Quotient,
    RunningTotal,
    Summing,
)
from symfx.ir.scalar import Bitcast, Convert, Opcode, Operation, apply, const, select, to_half
from symfx.ir.verify import VerificationError, verify

ROW, COLUMN, TERM = LoopIndex(4), LoopIndex(6), LoopIndex(40)
row, column, term = (Index(0, {loop: 1}) for loop in (ROW, COLUMN, TERM))
flat = row * 6 + column


def buffer(dtype="float32", size=240):
    return TensorType(dtype, [size])("data")


def load(index, dtype="float32", size=240):
    return Load(buffer(dtype, size), index.scalar(), dtype)


def long_sum(value):
    return Fold("sum", value, [TERM], is_main=True)


def matmul(lhs, rhs):
    return Matmul(lhs, rhs, TERM, Summing(40), "float32")


def without_free_variables(value):
    value.free = frozenset()
    return value


x, n = load(row), load(row, "int32")
left, right = load(row * 40 + term), load(term * 6 + column)

MALFORMED_EXPRESSIONS = {
    "sqrt has arity 1, not 2": apply("sqrt", x, x),
    "add has arity 2, not 1": apply("add", x),
    "add needs operands of one dtype": Operation(Opcode.ADD, (x, n), "float32"),
    "xor does not take float32": x ^ x,
    "floor does not take int32": apply("floor", n),
    "to_half does not take float64": to_half(x.to("float64")),
    "lt of float32 does not give float32": Operation(Opcode.LT, (x, x), "float32"),
    "neg of int32 does not give int64": Operation(Opcode.NEG, (n,), "int64"),
    "select needs a bool condition, not int32": select(n, x, x),
    "Convert has the unknown dtype 'complex64'": x.to("complex64"),
    "must be one number, not an array": x + np.ones(3),
    "a conversion to bool": Convert(x, "bool"),
    "float32 and int64 differ in size": Bitcast(x, "int64"),
    "one factor for each": Affine(0, (1, 2), (ROW,)),
    "must be an atom, not Load": Affine(0, (1,), (load(row, "int64"),)),
    "a quotient must divide an affine index": Quotient(load(row, "int64"), 2, 2),
    "by a positive number": Quotient(row.scalar(), 0, 2),
    "an index must be int64, not int32": Bounded(n, 4),
    "an address must be int64, not int32": Load(buffer(), n, "float32"),
    "an address must be an affine index, not add": Load(buffer(), row.scalar() + 1, "float32"),
    "a load of int32 does not suit a buffer of float32": Load(buffer(), row.scalar(), "int32"),
    "unknown kind 'mean'": Fold("mean", left, [TERM], is_main=False),
    "a loop must have a LoopIndex, not Load": Fold("sum", x, [n], is_main=False),
    "a loop is bound twice": Fold("sum", left, [TERM, TERM], is_main=False),
    "may not read a running total": Fold("sum", RunningTotal("int32"), [TERM], is_main=False),
    "turns a total of int32 into float32": Fold(
        RECURRENCE, RunningTotal("int32").to("float32"), [TERM], is_main=False
    ),
    "nothing binds a free LoopIndex": load(column),
    "nothing binds a free RunningTotal": x + RunningTotal("float32"),
    "nothing binds a free Fold": long_sum(left),
    "has other free variables than its operands": without_free_variables(-load(column)),
}


@pytest.mark.parametrize("rule", MALFORMED_EXPRESSIONS)
def test_a_malformed_expression_is_refused(rule):
    with pytest.raises(VerificationError, match=rule):
        verify([MALFORMED_EXPRESSIONS[rule]], bound=[ROW])


def test_sound_expressions_pass():
    running = Fold(RECURRENCE, RunningTotal("float32") * 2 + left, [TERM], is_main=False)
    half = Load(buffer("float16"), row.scalar(), "uint16")
    verify([select(x < 0, x.view("int32"), n >> 1), to_half(x), running, half], bound=[ROW])


def kernel(value, address=None, dtype="float32", **fields):
    """A kernel that stores a value in a matrix of 4 by 6."""
    address = flat.scalar() if address is None else address
    fields.setdefault("axes", [ROW, COLUMN])
    return Kernel(stores=[Store(buffer(dtype, 24), address, value)], **fields)


def around(reduction, **fields):
    return kernel(reduction + 1, main_reduction=reduction, **fields)


def counting(value, dtype):
    return kernel(x, side_reductions=[SideReduction(buffer(dtype, 1), value)])


first, second = long_sum(left), long_sum(right)

MALFORMED_KERNELS = [
    ("xor does not take float32", kernel(x ^ x)),
    ("a loop must have a LoopIndex, not Affine", kernel(x, axes=[ROW, column.scalar()])),
    ("a loop is bound twice", kernel(x, serial=[ROW])),
    ("a loop is bound twice", around(first, axes=[ROW, COLUMN, TERM])),
    ("nothing binds a free LoopIndex", kernel(left)),
    ("nothing binds a free LoopIndex", kernel(x, axes=[ROW])),
    ("nothing binds a free LoopIndex", around(long_sum(load(Index(0, {LoopIndex(3): 1}))))),
    ("nothing binds a free Fold", kernel(first)),
    ("it has 2 main reductions", kernel(first + second, main_reduction=first)),
    ("it has 2 main reductions", around(long_sum(first * right))),
    ("both a main reduction and serial loops", around(first, axes=[ROW], serial=[COLUMN])),
    ("an axis of rows and an axis of columns", around(matmul(left, right), axes=[ROW])),
    ("left operand of its matmul depends on the column", around(matmul(right, right))),
    ("right operand of its matmul depends on the row", around(matmul(left, left))),
    ("a matmul needs operands of one dtype", around(matmul(left, right.to("float64")))),
    ("a store of int32 does not suit a buffer of float32", kernel(n)),
    ("a side reduction of bool does not suit a buffer of int32", counting(x > 0, "int32")),
    ("a side reduction of int32 does not suit a buffer of int64", counting(n, "int64")),
    ("a side reduction of float32 does not suit a buffer of float32", counting(x, "float32")),
    ("an address must be int64, not int32", kernel(x, const(0, "int32"))),
    ("a store reaches element 24 of data, of size 24", kernel(x, (flat + 1).scalar())),
    ("a load reaches element -1 of", kernel(load(row - column + 4))),
    ("a load reaches element 240 of", kernel(load(Index(240)))),
    ("a load reaches element 4 of", kernel(load(flat // 5, size=4))),
    ("a load reaches element 39 of", around(long_sum(load(term, size=39)))),
]


@pytest.mark.parametrize(("rule", "malformed"), MALFORMED_KERNELS)
def test_a_malformed_kernel_is_refused(rule, malformed):
    with pytest.raises(VerificationError, match=f"^the kernel for copy is malformed: .*{rule}"):
        verify_kernel(malformed)


SOUND_KERNELS = {
    "reversed": kernel(load(flat * -1 + 23, size=24)),
    "remainder": kernel(load(flat % 5, size=5)),
    "slice_from_data": kernel(load(Index.of(load(Index(), "int64"), 8) + column, size=8)),
    "float16": kernel(to_half(x), dtype="float16"),
    "fold": around(first),
    "matmul": around(matmul(left, right)),
    "count": counting(x > 0, "int64"),
    "maximum": counting(x.view("int32"), "float32"),
}


@pytest.mark.parametrize("name", SOUND_KERNELS)
def test_a_sound_kernel_passes(name):
    verify_kernel(SOUND_KERNELS[name])


@dataclass(frozen=True)
class Successor(sx.ops.Primitive):
    """A faulty op: each element is the next one, and the last has none."""

    def make_node(self, x):
        return self.node([x], x.dtype, x.type.shape)

    def element(self, node, at, x):
        return x([at[0] + 1])


@pytest.mark.parametrize("lazy", [False, True])
def test_an_op_that_reads_out_of_range_is_caught_before_it_runs(lazy):
    vector = T.vector("v")
    f = sx.function([vector], Successor()(vector), device="cpu", lazy=lazy)
    with pytest.raises(VerificationError, match="kernel for Successor.* element 3 of v, of size 3"):
        f([1, 2, 3])


def test_nothing_is_verified_unless_the_setting_is_on(monkeypatch):
    monkeypatch.setattr(sx.config, "verify_kernels", False)
    vector = T.vector("v")
    assert "def kernel" in sx.function([vector], Successor()(vector), device="cpu").source(
        [1, 2, 3]
    )
