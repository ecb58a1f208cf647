"""The shapes for which an exported graph holds. Export calls the conditions on them guards."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from symfx import ops
from symfx.graph import Apply, Variable, show_shape
from symfx.util.dtypes import Array
from symfx.util.traced import computed

Shapes = Sequence[Sequence[int]]


class OpenExtentError(Exception):
    """An extent that export has left open must be fixed, so the module has to be exported again."""


def fixed(n: Any) -> int:
    """The value of an extent or of an option, for a rule that cannot do with a symbolic one."""
    value = ops.static_int(n) if isinstance(n, Variable) else n
    if value is None:
        raise OpenExtentError
    return int(value)


@dataclass(frozen=True)
class Guards:
    """A formula for each extent of each argument, and the conditions on the symbols in those."""

    extents: tuple[tuple[sympy.Expr, ...], ...]
    conditions: tuple[sympy.Expr, ...]

    @staticmethod
    def of(arguments: Sequence[torch.Tensor]) -> Guards:
        """The guards of the stand-ins that export has made for the arguments."""
        extents = tuple(tuple(map(_formula, x.shape)) for x in arguments)
        symbolic = [n for x in arguments for n in x.shape if isinstance(n, torch.SymInt)]
        if not symbolic:
            return Guards(extents, ())
        known = symbolic[0].node.shape_env
        conditions = [known.replace(guard.expr) for guard in known.guards]
        symbols = _symbols(*extents)
        for symbol in symbols:
            bounds = known.var_to_range[symbol]
            conditions.append(symbol >= bounds.lower)
            if isinstance(bounds.upper, sympy.Integer):
                conditions.append(symbol <= bounds.upper)
        if any(x.free_symbols - symbols for own in (*extents, conditions) for x in own):
            raise OpenExtentError
        return Guards(extents, tuple(dict.fromkeys(x for x in conditions if x is not sympy.true)))

    def hold(self, shapes: Shapes) -> bool:
        """Whether the graph is right for arguments of these shapes."""
        pairs = [
            (formula, sympy.Integer(n))
            for own, shape in zip(self.extents, shapes, strict=True)
            for formula, n in zip(own, shape, strict=True)
        ]
        values = {formula: n for formula, n in pairs if formula.is_symbol}
        fits = all(formula.xreplace(values) == n for formula, n in pairs)
        return fits and all(condition.xreplace(values) for condition in self.conditions)

    def for_each_argument(self) -> list[Guards]:
        """The guards that each argument must meet by itself. An open extent may be 1, as in PyTorch."""
        symbols = [_symbols(own) for own in self.extents]
        assumed = {symbol >= 2 for own in symbols for symbol in own}
        conditions = [x for x in self.conditions if x not in assumed]
        if not all(any(x.free_symbols <= own for own in symbols) for x in conditions):
            raise OpenExtentError
        found = []
        for extents, own in zip(self.extents, symbols, strict=True):
            if any(x.free_symbols - own for x in extents):
                raise OpenExtentError
            found.append(Guards((extents,), tuple(x for x in conditions if x.free_symbols <= own)))
        return found


def _formula(n: int | torch.SymInt) -> sympy.Expr:
    return sympy.Integer(n) if isinstance(n, int) else n.node.expr


def _symbols(*shapes: Sequence[sympy.Expr]) -> set[sympy.Expr]:
    """The symbols whose values some shapes tell at once."""
    return {formula for shape in shapes for formula in shape if formula.is_symbol}


@dataclass(frozen=True)
class Guarded(ops.View):
    """Gives an argument as it is, and refuses a shape for which the module may do something else."""

    guards: Guards

    def make_node(self, x: Variable) -> Apply:
        if None not in x.type.shape and not computed(self._admits, *x.static_shape):
            (extents,) = self.guards.extents
            conditions = " and ".join(map(str, self.guards.conditions)) or "nothing else"
            raise ValueError(
                f"the module was imported for the shape {extents}, where {conditions}; "
                f"import it again for {show_shape(x.type.shape)}"
            )
        return self.node([x], x.dtype, x.type.shape)

    def _admits(self, *shape: int) -> bool:
        return self.guards.hold([shape])

    def compute(self, node: Apply, x: Array) -> Array:
        return x

    def pullback(self, g: Variable, y: Variable, x: Variable) -> ops.Gradients:
        return [g]

    def simplify(self, node: Apply) -> Variable:
        return node.inputs[0]
