"""Taking the tensors out of a module's arguments and results, and putting others in their places.

PyTorch's pytrees open the usual containers. What is in them may be any Python object, as the caches
of transformers are, and pickling walks those.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import TreeSpec, tree_flatten

LEAVES = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Structure:
    """An object with holes where its tensors were. Two are equal if all the rest is."""

    tree: TreeSpec = field(hash=False)
    pickled: bytes
    identities: tuple[int, ...]
    code: tuple[Any, ...] = field(compare=False)
    """The classes, functions and modules that it refers to, which are not copied."""

    def filled(self, leaves: Sequence[Any]) -> Any:
        """Make a copy of the object, with these in the holes."""
        return self.tree.unflatten(_Filler(self, leaves).load())


def take_apart(value: Any) -> tuple[Structure, list[Any]]:
    """The structure of a value, and its tensors in order. One that a container has twice is listed twice."""
    items, tree = tree_flatten(value)
    file = io.BytesIO()
    emptier = _Emptier(file)
    try:
        emptier.dump([_Item(x) if isinstance(x, LEAVES) else x for x in items])
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"a module's arguments and results must be copyable: {error}") from error
    code = tuple(emptier.code)
    return Structure(tree, file.getvalue(), tuple(map(id, code)), code), emptier.leaves


@dataclass
class _Item:
    """A leaf that lies directly in a container."""

    leaf: Any


class _Emptier(pickle.Pickler):
    """Writes a number for each leaf, and a negative one for each piece of code."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.leaves: list[Any] = []
        self.code: list[Any] = []
        self._numbers: dict[int, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        if isinstance(value, (_Item, *LEAVES)):
            if id(value) not in self._numbers:
                self._numbers[id(value)] = len(self.leaves)
                self.leaves.append(value.leaf if isinstance(value, _Item) else value)
            return self._numbers[id(value)]
        if callable(value):
            self.code.append(value)
            return -len(self.code)
        return None


class _Filler(pickle.Unpickler):
    """Reads what `_Emptier` has written in this process."""

    def __init__(self, structure: Structure, leaves: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(structure.pickled))
        self._code = structure.code
        self._leaves = leaves

    def persistent_load(self, number: int) -> Any:
        return self._leaves[number] if number >= 0 else self._code[-1 - number]
