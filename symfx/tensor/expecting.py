"""Checking the arguments of a composed function, so that errors name it rather than its parts."""

from __future__ import annotations

from typing import Any

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.util import dtypes


class Expect:
    """Of one call. A shape is written as "B 4n 2": numbers, names, and multiples of names.

    The first extent with a name defines it. Extents that are not known yet are checked at the call.
    """

    def __init__(self, function: str) -> None:
        self.function, self.sizes = function, dict[str, Variable]()

    def __call__(self, name: str, value: Any, shape: str, integer: bool = False) -> Variable:
        x, words = as_variable(value), shape.split()
        what = f"{self.function}: {name}, which is ({', '.join(words)})"
        if x.ndim != len(words) or (integer and x.dtype in dtypes.FLOATS):
            raise TypeError(f"{what}{' of integers' * integer}, cannot be {x.type}")
        own, wanted = ops.lengths(x), list[Any]()
        for word, n in zip(words, own, strict=True):
            label = word.lstrip("0123456789")
            factor = int(word.removesuffix(label) or 1)
            size = self.sizes.setdefault(label, n if factor == 1 else n // factor) if label else 1
            wanted.append(size if factor == 1 else size * factor)
        defines = all(a is b for a, b in zip(wanted, own, strict=True))
        return x if defines else ops.SpecifyShape(ValueError, what)(x, wanted)

    def __getitem__(self, labels: str) -> list[Variable]:
        return [self.sizes[label] for label in labels.split()]
