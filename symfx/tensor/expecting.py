"""Checking the arguments of a composed function, so that errors name it rather than its parts."""

from __future__ import annotations

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.util import dtypes


class Expect:
    """Checks the shapes of the arguments of one call, and remembers their extents by name.

    A shape is written as "B 4n 2": numbers, names, and multiples of names. The first extent with a
    name defines it. Extents that are not known yet are checked when the compiled function is
    called.
    """

    def __init__(self, function: str) -> None:
        self.function = function
        self.sizes: dict[str, Variable] = {}

    def __call__(self, name: str, value: TensorLike, shape: str, integer: bool = False) -> Variable:
        """Return the argument `name` as a variable that is checked to have `shape`."""
        x = as_variable(value)
        words = shape.split()
        what = f"{self.function}: {name}, which is ({', '.join(words)})"
        if x.ndim != len(words) or (integer and x.dtype in dtypes.FLOATS):
            kind = " of integers" if integer else ""
            raise TypeError(f"{what}{kind}, cannot be {x.type}")
        actual = ops.lengths(x)
        wanted = [self._extent(word, n) for word, n in zip(words, actual, strict=True)]
        only_defines_names = all(a is b for a, b in zip(wanted, actual, strict=True))
        return x if only_defines_names else ops.SpecifyShape(ValueError, what)(x, wanted)

    def _extent(self, word: str, actual: Variable) -> Variable | int:
        """The extent that a word such as "4n" asks for. A new name is defined from `actual`."""
        name = word.lstrip("0123456789")
        factor = int(word.removesuffix(name) or 1)
        if not name:
            return factor
        if factor == 1:
            return self.sizes.setdefault(name, actual)
        return self.sizes.setdefault(name, actual // factor) * factor

    def __getitem__(self, labels: str) -> list[Variable]:
        """The extents of some names, as in `expect["B n"]`."""
        return [self.sizes[label] for label in labels.split()]
