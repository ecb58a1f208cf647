"""Sizes that leave a trace, so that a plan made for some can serve others.

While a plan is made, a size that varies is a `TracedDim`. It notes all that is computed from it, and
every decision that reads it. The plan holds for any sizes at which those decisions come out the same.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

OTHER_SIZES = (3, 6, 16, 37, 101, 256, 1010, 4099, 100_003)
MULTIPLES = (2, 3, 35)
"""A size is also followed through these other sizes, and these multiples of itself."""

_recording: ContextVar[Trace | None] = ContextVar("recording", default=None)

# It is no int, since C code would read an int's value without a trace.
_Integer = int if TYPE_CHECKING else object


@Integral.register
class TracedDim(_Integer):  # type: ignore[misc, valid-type, unused-ignore]
    """A dynamic integer that belongs to a `Trace`. It behaves as its `value` does.

    `samples` holds what it would be for some other sizes. They show which facts are coincidences.
    """

    __slots__ = ("trace", "number", "value", "samples", "key")
    __array_priority__ = 1  # A NumPy integer on the left of an operator leaves the work to this.

    def __init__(self, trace: Trace, value: int, samples: tuple[int, ...]) -> None:
        self.trace = trace
        self.value = value
        self.samples = samples
        self.number = trace.count
        self.key = object()
        trace.count += 1

    def __index__(self) -> int:
        """The plain value. The plan then holds for that value alone."""
        value: int = self.trace.decide(int, self)
        return value

    __int__ = __index__

    def __getattr__(self, name: str) -> Any:
        """An int's other methods, such as `bit_length`, read the plain value."""
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"an extent has no attribute {name!r}")
        return getattr(int(self), name)

    def __round__(self, digits: Any = None) -> int:
        return round(int(self), digits)

    def __invert__(self) -> int:
        return -1 - self

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(int(self), dtype)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return self.trace.apply(abs, self)

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _traced(function: Callable[..., Any], how: str, is_reflected: bool) -> Callable[..., Any]:
    """Make an operator that goes through the trace's method `how`, or else takes the plain value."""

    def method(self: TracedDim, other: Any) -> Any:
        if isinstance(other, np.integer):
            other = int(other)
        if how and isinstance(other, (int, TracedDim)):
            operands = (other, self) if is_reflected else (self, other)
            return getattr(self.trace, how)(function, *operands)
        if isinstance(other, (int, TracedDim, float, np.generic, np.ndarray)):
            other = int(other) if isinstance(other, TracedDim) else other
            return function(other, int(self)) if is_reflected else function(int(self), other)
        return NotImplemented

    return method


for _name in "add sub mul floordiv mod truediv divmod pow lshift rshift and or xor".split():
    _how = "apply" if _name in ("add", "sub", "mul", "floordiv", "mod") else ""
    _function = getattr(operator, f"__{_name}__", divmod)
    setattr(TracedDim, f"__{_name}__", _traced(_function, _how, is_reflected=False))
    setattr(TracedDim, f"__r{_name}__", _traced(_function, _how, is_reflected=True))
for _name in "eq ne lt le gt ge".split():
    setattr(TracedDim, f"__{_name}__", _traced(getattr(operator, _name), "decide", False))

Step = tuple[Callable[..., Any], tuple[int, ...], Any]
"""A function, its arguments and its result."""


class Trace:
    """What has been computed from some sizes, and decided by them, in order."""

    def __init__(self) -> None:
        self.count = 0
        self.sizes: list[TracedDim] = []
        self.steps: list[Step] = []
        self._results: dict[object, Any] = {}
        self._by_samples: dict[tuple[int, ...], TracedDim] = {}
        self._unmerged: set[object] = set()
        self._live = list(range(len(OTHER_SIZES) + len(MULTIPLES)))
        """The samples for which every decision so far would have come out the same."""

    def size(self, value: int) -> int:
        """The symbol for a size that varies. Sizes that are equal now share one."""
        for known in self.sizes:
            if known.value == value:
                return known
        turn = len(self.sizes)  # So that no size is the larger in all samples.
        others = [
            OTHER_SIZES[(i + turn) % len(OTHER_SIZES)] + turn for i in range(len(OTHER_SIZES))
        ]
        samples = (*others, *(value * factor for factor in MULTIPLES))
        symbol = self._by_samples[value, *samples] = TracedDim(self, value, samples)
        self.sizes.append(symbol)
        return symbol

    def _in_samples(self, function: Callable[..., Any], numbers: Sequence[int]) -> tuple[Any, ...]:
        count = len(OTHER_SIZES) + len(MULTIPLES)
        columns = [n.samples if isinstance(n, TracedDim) else [int(n)] * count for n in numbers]
        return tuple(_or_zero(function, row) for row in zip(*columns, strict=True))

    def apply(self, function: Callable[..., int], *numbers: int, merges: bool = True) -> int:
        """Compute a number. If it `merges`, one that agrees in all samples is taken for the same.

        What follows from a number that does not merge does not either.
        """
        key = function, *map(identity, numbers)
        if key not in self._results:
            merges = merges and self._unmerged.isdisjoint(key)
            value = function(*map(current, numbers))
            samples = self._in_samples(function, numbers)
            result = self._by_samples.get((value, *samples)) if merges else None
            if merges and set(samples) == {value}:
                result = value  # type: ignore[assignment]
            elif result is None:
                result = TracedDim(self, value, samples)
                if merges:
                    self._by_samples[value, *samples] = result
                else:
                    self._unmerged.add(result.key)
            self._results[key] = result
            self.steps.append((function, numbers, result))
        found: int = self._results[key]
        return found

    def decide(self, test: Callable[..., Any], *numbers: int) -> Any:
        """Apply a test to the present values. A plan that is being recorded relies on its outcome."""
        if _recording.get() is not self:
            return test(*map(current, numbers))
        key = test, *map(identity, numbers)
        if key not in self._results:
            outcome = self._results[key] = test(*map(current, numbers))
            samples = self._in_samples(test, numbers)
            self._live = [i for i in self._live if samples[i] == outcome]
            self.steps.append((test, numbers, outcome))
        return self._results[key]

    def always(self, test: Callable[..., bool], *numbers: int) -> bool:
        """Whether a test holds for all the sizes that the plan may serve. A no is always safe."""
        key = "always", test, *map(identity, numbers)
        if key not in self._results:
            self._results[key] = self._in_samples(test, numbers)
        samples = self._results[key]
        holds = test(*map(current, numbers)) and all(samples[i] for i in self._live)
        return holds and self.decide(test, *numbers)

    def replay(self, sizes: Sequence[int], length: int) -> Callable[[int], int] | None:
        """Repeat the first `length` steps for other sizes, or return None if one comes out otherwise.

        The result gives the value that a number then has.
        """
        values: dict[int, int] = {x.number: n for x, n in zip(self.sizes, sizes, strict=True)}

        def value_of(n: int) -> int:
            return values[n.number] if type(n) is TracedDim else int(n)

        for function, numbers, result in self.steps[:length]:
            try:
                found = function(*map(value_of, numbers))
            except ZeroDivisionError:
                return None
            if found != (
                values.setdefault(result.number, found) if type(result) is TracedDim else result
            ):
                return None
        return value_of


def _or_zero(function: Callable[..., Any], numbers: Sequence[int]) -> Any:
    """A sample may lie where the plan does not hold, and divide by zero there."""
    try:
        return function(*numbers)
    except ZeroDivisionError:
        return 0


@contextmanager
def recording(trace: Trace | None) -> Iterator[None]:
    """Let a trace note the decisions that are made within; or with None, let none."""
    token = _recording.set(trace)
    try:
        yield
    finally:
        _recording.reset(token)


def identity(n: int) -> object:
    """A key that two numbers share only if they are equal for all sizes, and both dynamic or neither."""
    if type(n) is int:
        return n
    return n.key if isinstance(n, TracedDim) else (type(n), int(n))


def current(n: int) -> int:
    """A number's present value, with no trace. No result of a plan for other sizes may depend on it."""
    return n.value if isinstance(n, TracedDim) else int(n)


def _trace_of(numbers: Iterable[int]) -> Trace | None:
    for n in numbers:
        if type(n) is TracedDim:
            return n.trace
    return None


def always(test: Callable[..., bool], *numbers: int) -> bool:
    """Whether a test holds, and not by a coincidence of the present sizes. A no must be safe."""
    trace = _trace_of(numbers)
    return test(*numbers) if trace is None else trace.always(test, *numbers)


always_equal = functools.partial(always, operator.eq)
always_at_most = functools.partial(always, operator.le)
always_less = functools.partial(always, operator.lt)


def are_same(a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two shapes are `always` equal."""
    return len(a) == len(b) and all(map(always_equal, a, b))


def at_least(n: int, least: int) -> int:
    """The larger of two numbers, without a decision."""
    trace = _trace_of([n])
    return max(n, least) if trace is None else trace.apply(max, n, least)


def is_multiple(n: int, unit: int) -> bool:
    """Whether `unit` divides `n`."""
    return n % unit == 0


def computed(function: Callable[..., int], *numbers: int) -> int:
    """Apply a function whose own decisions are made anew for each size."""
    trace = _trace_of(numbers)
    return function(*numbers) if trace is None else trace.apply(function, *numbers, merges=False)


def computed_each(function: Callable[..., Sequence[int]], *numbers: int) -> list[int]:
    """As `computed`, for a function with several results."""
    count = len(function(*map(current, numbers)))
    return [computed(_picking(function, position), *numbers) for position in range(count)]


@functools.cache
def _picking(function: Callable[..., Sequence[int]], position: int) -> Callable[..., int]:
    return lambda *numbers: function(*numbers)[position]
