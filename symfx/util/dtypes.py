"""Which dtypes exist, how they combine, and how users' values are cast to them."""

from collections.abc import Iterable
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from symfx.util.settings import config

Array = NDArray[Any]

SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "float32", "float64")
DTYPES = ("bool", *SIGNED, *UNSIGNED, *FLOATS)

# How the compiler holds the integer codes of fixed-point values.
HALF = "uint16"
"""The dtype that holds the bits of a float16."""
NO_CODE = -(2**15)
"""Stands for NaN in an int16. Products take it for a number, so a guard must look for it."""
POISON = 2**40
"""Stands for NaN in an int64. A sum holds one exactly if it reaches half of this, provided that it
has fewer than 2**22 terms and that its other terms cannot."""

DLPACK_CUDA = 2
"""The number by which DLPack says that a tensor lies in a GPU's memory."""


def checked(dtype: Any) -> str:
    """The name of a supported dtype. None and "floatX" stand for `config.floatX`."""
    if dtype is None or (isinstance(dtype, str) and dtype == "floatX"):
        return config.floatX
    if isinstance(dtype, str) and dtype in DTYPES:
        return str(dtype)  # It may be a NumPy string.
    name: str = np.dtype(dtype).name
    if name not in DTYPES:
        raise TypeError(f"tensors cannot have dtype {name}; choose from {', '.join(DTYPES)}")
    return name


def in_memory(dtype: str) -> str:
    """The dtype as which kernels load and store values of `dtype`."""
    return {"bool": "uint8", "float16": "uint16"}.get(dtype, dtype)


def promote(dtypes: Iterable[str]) -> str:
    """The common dtype by NumPy's rules, except that integers never widen a float.

    >>> promote(["int64", "float32"]), promote(["int8", "uint8"])
    ('float32', 'int16')
    """
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    return np.result_type(*(distinct.intersection(FLOATS) or distinct)).name


def float_for(dtype: str) -> str:
    """The dtype in which a real function of `dtype` is computed. Integers get one by their width."""
    if dtype in FLOATS:
        return dtype
    return "float32" if np.dtype(dtype).itemsize <= 2 else "float64"


def is_weak(value: object) -> TypeGuard[float]:
    """Whether a value is a Python number, which takes its dtype from the tensors that it meets."""
    return type(value) in (bool, int, float)


def literal_dtype(value: float, beside: str | None = None) -> str:
    """The dtype of a Python number, alone or beside a tensor of the given dtype."""
    if isinstance(value, bool):
        return "bool"
    if beside in FLOATS:
        return str(beside)
    if isinstance(value, float):
        return config.floatX
    for dtype in (beside, *SIGNED, "uint64"):
        if dtype and dtype != "bool" and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
            return dtype
    raise OverflowError(f"{value} does not fit in 64 bits")


def cast_value(value: Any, dtype: str, what: str, downcast: bool = False) -> Array:
    """Convert a user's value to a C-ordered array of `dtype`. Errors call it `what`.

    Unless `downcast`, an integer dtype refuses floats, and integers that do not fit.
    """
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise TypeError(f"{what} is not an array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{what} must hold real numbers, not {type(value).__name__} ({array.dtype})"
        )
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    if array.dtype.kind == "f" and dtype not in FLOATS and array.size and not downcast:
        raise TypeError(f"{what} has dtype {array.dtype}, which cannot be cast safely to {dtype}")
    result = array.astype(dtype, order="C")
    if dtype not in FLOATS and not downcast and (result != array).any():
        raise ValueError(f"{what} holds values that do not fit in {dtype}")
    return result
