"""Extents that change between calls, and that kernels therefore take as arguments."""

from collections.abc import Callable, Iterable
from typing import Any

from symfx.util.traced import TracedDim


class DynamicDim(int):
    """An integer that kernels receive as an argument, so that a new value compiles nothing.

    Unlike a `TracedDim` it leaves no trace, so its plan serves this value alone.

    Arithmetic passes the mark on. Every decision is made on the value itself, so losing the mark
    costs a compilation and never changes a result. The exception is the order of a long float sum
    on CUDA, which `codegen.cuda.emitter.typical` decides.
    """

    __slots__ = ()


def derived(value: int, *sources: object) -> int:
    """Mark `value` as dynamic if a source is. 0, 1 and -1 stay literal, so unit strides are visible."""
    if isinstance(value, TracedDim):
        return value
    marked = abs(value) > 1 and any(isinstance(source, DynamicDim) for source in sources)
    return DynamicDim(value) if marked else int(value)


def _marking(name: str) -> Callable[..., Any]:
    """Wrap one of `int`'s operators so that it passes the mark on."""
    plain = getattr(int, name)

    def method(*operands: int) -> Any:
        result = plain(*operands)
        return result if result is NotImplemented else derived(result, *operands)

    return method


for _name in "add radd sub rsub mul rmul floordiv rfloordiv mod rmod neg abs".split():
    setattr(DynamicDim, f"__{_name}__", _marking(f"__{_name}__"))


def is_dynamic(n: object) -> bool:
    """Whether kernels take a number as an argument."""
    return isinstance(n, (DynamicDim, TracedDim))


def which_dynamic(values: Iterable[object]) -> tuple[bool, ...]:
    """Say of each value whether it is dynamic, which equality does not tell."""
    return tuple(map(is_dynamic, values))


def ceil_div(a: int, b: int) -> int:
    """Divide, rounding up."""
    return -(-a // b)
