"""How expressions are built: their kinds, their fields, and which are the same object."""

import numpy as np
import pytest

import symfx.tensor as T
from symfx.ir.extent import DynamicDim
from symfx.ir.index import SHORT, Affine, Index, Load, LoopIndex, Quotient, fold
from symfx.ir.scalar import NUMPY, Argument, Opcode, Operation, apply, const, interned


def element(dtype="float32"):
    return interned(Load, T.vector(dtype=dtype), const(0, "int64"), dtype)


def test_an_opcode_may_be_given_by_its_name():
    x = element()
    floor = apply("floor", x)
    assert floor is apply(Opcode.FLOOR, x)
    assert isinstance(floor, Operation) and floor.opcode is Opcode.FLOOR


@pytest.mark.parametrize("name", ["flor", "to_half"])
def test_an_opcode_that_cannot_be_applied_is_named(name):
    with pytest.raises(ValueError, match=f"cannot apply '{name}'; choose from .*floor"):
        apply(name, element())


def test_every_opcode_that_keeps_its_dtype_has_a_meaning_in_numpy():
    assert set(Opcode) - set(NUMPY) == {"to_half", "from_half", "power_of_two"}


def test_equal_expressions_are_one_object():
    x = element()
    assert (x * 2 + 1).to("int32") is (x * 2 + 1).to("int32")
    assert x.view("int32") is not x.to("int32")
    assert x.view("int32").view("float32") is x
    assert const(np.nan, "float32") is const(np.nan, "float32")
    assert const(0.0, "float32") is not const(-0.0, "float32")
    assert const(0, "int32") is not const(0, "float32")
    assert LoopIndex(5) is not LoopIndex(5)


def test_a_dynamic_number_is_never_taken_for_a_literal():
    i = Index(0, {LoopIndex(100): 1})
    assert isinstance(const(DynamicDim(7), "int64"), Argument)
    assert (i * 7).scalar() is (i * 7).scalar()
    assert (i * 7).scalar() is not (i * DynamicDim(7)).scalar()
    assert (i // 7).same(i // 7)
    assert not (i // 7).same(i // DynamicDim(7))


def test_an_index_keeps_only_the_division_that_it_must():
    row, column = LoopIndex(4), LoopIndex(6)
    flat = Index(0, {row: 6, column: 1})
    assert (flat // 6).same(Index(0, {row: 1}))

    half = (flat // 2 + 1).scalar()
    assert isinstance(half, Affine) and (half.offset, half.factors) == (1, (3, 1))
    _, quotient = half.operands
    assert isinstance(quotient, Quotient) and (quotient.divisor, quotient.extent) == (2, 3)
    assert quotient.dividend.free == {column}


def test_only_a_long_fold_is_a_free_variable():
    def total(terms):
        return fold("sum", "int64", [terms], lambda at: at[0].scalar())

    assert not total(SHORT).free
    long = total(SHORT + 1)
    assert (long + 1).free == {long}
