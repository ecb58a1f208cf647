"""Theano's `scan` and its relatives."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from symfx import ops
from symfx.graph import Variable, as_variable
from symfx.graph.replacements import MissingInputError, checked_updates
from symfx.graph.rewrite import leaves, rebuild
from symfx.graph.shared import SharedVariable
from symfx.util import dtypes
from symfx.util.checks import check_integer, listed


class Updates(dict[SharedVariable, Variable]):
    """A dict that can be added to another, or to a list of pairs."""

    def __add__(self, other: Any) -> Updates:
        return Updates(checked_updates([*self.items(), *dict(other).items()]))

    __radd__ = __add__


class until:
    """Returned last by a step, it ends the loop after the step in which `condition` is true."""

    def __init__(self, condition: Any) -> None:
        self.condition = as_variable(condition).astype("bool")
        if self.condition.ndim:
            raise TypeError(f"until needs a scalar condition, not {self.condition.type}")


class Tapped(NamedTuple):
    """A sequence or an initial state, and the offsets at which a step reads it."""

    value: Variable
    taps: list[int]


def _tapped(entry: Any, key: str, default: int) -> Tapped | None:
    entry = entry if isinstance(entry, Mapping) else {key: entry}
    if unknown := set(entry) - {key, "taps"}:
        raise ValueError(f"scan expected the keys {key!r} and 'taps', not {sorted(unknown)}")
    if entry.get(key) is None:
        if entry.get("taps") or key == "input":
            raise ValueError(f"scan needs a value for {key!r} in {entry}")
        return None
    taps = listed(entry.get("taps")) or [default]
    for tap in taps:
        check_integer(f"a tap of {key!r}", tap, -(2**31), 2**31 if key == "input" else -1)
    value = as_variable(entry[key])
    if not value.ndim and taps != [-1] * (key == "initial"):
        raise TypeError(f"scan needs a leading axis of steps, but {value} is {value.type}")
    return Tapped(value, list(map(int, taps)))


def _windows(sequence: Tapped, backwards: bool) -> list[Variable]:
    """For each tap, the rows that it reads."""
    low, high = min(0, *sequence.taps), max(0, *sequence.taps)
    x = sequence.value
    views = [x if low == high else x[tap - low : tap - high or None] for tap in sequence.taps]
    return [view[::-1] if backwards else view for view in views]


def _history(state: Tapped) -> list[Variable]:
    """The values before the first step, oldest first."""
    if state.taps == [-1]:
        return [state.value]
    return [state.value[i] for i in range(-min(state.taps))]


def _is_updates(item: Any) -> bool:
    if not isinstance(item, (list, tuple)):
        return isinstance(item, Mapping)
    return all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in item)


def _parse(returned: Any) -> tuple[list[Variable], Updates, Variable | None]:
    """A step's outputs, updates and stopping condition."""
    parts, condition = [returned] if _is_updates(returned) else listed(returned), None
    if _is_updates(returned) and not isinstance(returned, Mapping):
        if not all(isinstance(key, SharedVariable) for key, _ in returned):
            parts = list(returned)
    if parts and isinstance(parts[-1], until):
        condition = parts.pop().condition
    updates = Updates()
    outputs: list[Variable] = []
    for part in parts:
        if isinstance(part, until):
            raise ValueError("until must be the last thing that a step returns")
        if _is_updates(part):
            updates |= checked_updates(part)
        else:
            outputs += map(as_variable, listed(part))
    return outputs, updates, condition


def _fitted(number: int, new: Variable, old: Variable) -> Variable:
    if new.ndim != old.ndim or dtypes.promote([new.dtype, old.dtype]) != old.dtype:
        raise ValueError(
            f"output {number} of the step is {new.type}, which its initial state, "
            f"{old.type}, cannot hold"
        )
    return new.astype(old.dtype)


def _add_default_updates(roots: list[Variable], given: set[Variable], updates: Updates) -> None:
    pending = [*roots, *updates.values()]
    while pending:
        found = (x for x in leaves(pending, given) if isinstance(x, SharedVariable))
        new = {x: x.default_update for x in found if x.default_update and x not in updates}
        updates |= checked_updates(new)
        pending = [updates[x] for x in new]


def _loop(
    fn: Callable[..., Any],
    sequences: Any,
    outputs_info: Any,
    non_sequences: Any,
    n_steps: Any,
    truncate: int | None,
    backwards: bool,
    strict: bool = False,
) -> tuple[list[Variable], list[Variable | None], Updates]:
    """Each output's stack, its last value if it is fed back, and the updates."""
    inputs = filter(None, (_tapped(entry, "input", 0) for entry in listed(sequences)))
    windows = [view for sequence in inputs for view in _windows(sequence, backwards)]
    if n_steps is None and not windows:
        raise ValueError("scan needs a sequence or n_steps, to know how many steps to take")
    if n_steps is None:
        n_steps = functools.reduce(ops.minimum, (view.shape[0] for view in windows))
    step = ops.Step()(n_steps)
    carried = ops.Carries(step)
    states = [_tapped(entry, "initial", -1) for entry in listed(outputs_info)]
    histories = [list(map(carried, _history(state))) if state else [] for state in states]
    arguments = [ops.Row()(view[:n_steps], step) for view in windows]
    for state, history in zip(states, histories, strict=True):
        arguments += [history[tap] for tap in state.taps] if state else []
    constants = listed(non_sequences)
    arguments += [as_variable(x) for x in constants]

    outputs, updates, condition = _parse(fn(*arguments))
    if states and len(states) != len(outputs):
        raise ValueError(
            f"the step gives {len(outputs)} outputs, but outputs_info has {len(states)} entries; "
            "use None for an output that is not fed back"
        )
    nexts: list[Variable] = []
    for number, history in enumerate(histories):
        if history:
            outputs[number] = _fitted(number, outputs[number], history[-1])
            nexts += [*history[1:], outputs[number]]
    given = {x for x in arguments if x.owner is not None}
    roots = [*outputs, *([] if condition is None else [condition])]
    _add_default_updates(roots, given, updates)
    for x in leaves(roots, given) if strict else ():
        if isinstance(x, SharedVariable) and x not in arguments and x not in updates:
            raise MissingInputError(f"with strict=True, {x} must be among scan's non_sequences")

    new = {x: x for x in given} | {x: carried(x) for x in updates}
    rebuild([*roots, *updates.values()], replaced=new)
    nexts, outputs = ([new.get(x, x) for x in xs] for xs in ([*nexts, *updates.values()], outputs))
    condition = None if condition is None else new.get(condition, condition)
    results = ops.Loop(
        step, carried.initial, carried.variables, nexts, outputs, condition, truncate
    ).run()
    finals = iter(results)
    last = [[None, *itertools.islice(finals, len(history))][-1] for history in histories]
    return results[len(nexts) :], last, Updates(zip(updates, finals, strict=False))


def _unwrapped(outputs: Sequence[Variable], as_list: bool = False) -> Any:
    return list(outputs) if as_list or len(outputs) > 1 else outputs[0] if outputs else None


def scan(
    fn: Callable[..., Any],
    sequences: Any = None,
    outputs_info: Any = None,
    non_sequences: Any = None,
    n_steps: Any = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: Any = None,
    name: str | None = None,
    profile: Any = False,
    allow_gc: bool | None = None,
    strict: bool = False,
    return_list: bool = False,
) -> tuple[Any, Updates]:
    """A loop: the outputs of `fn`, stacked over the steps, and the updates that it made.

    `fn` takes a row of each sequence, the earlier outputs, and `non_sequences`. It returns outputs,
    perhaps updates, and perhaps `until`. `outputs_info` has each output's initial value, or None
    if it is not fed back. A sequence may be `dict(input=, taps=)` and a state `dict(initial=, taps=)`.
    `mode`, `name`, `profile` and `allow_gc` are unused.

    >>> import symfx.tensor as T
    >>> x = T.vector("x")
    >>> sums, _ = scan(lambda row, total: total + row, x, T.zeros(()))
    >>> sums.eval({x: [1, 2, 3]})
    array([1., 3., 6.], dtype=float32)
    """
    check_integer("truncate_gradient", truncate_gradient, -1, 2**62)
    truncate = None if truncate_gradient == -1 else int(truncate_gradient)
    arguments = fn, sequences, outputs_info, non_sequences, n_steps
    stacks, _, updates = _loop(*arguments, truncate, go_backwards, strict)
    return _unwrapped(stacks, return_list), updates


def map_(
    fn: Callable[..., Any],
    sequences: Any,
    non_sequences: Any = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: Any = None,
    name: str | None = None,
) -> tuple[Any, Updates]:
    """`scan` with no state."""
    return scan(fn, sequences, None, non_sequences, None, truncate_gradient, go_backwards)


def reduce(
    fn: Callable[..., Any],
    sequences: Any,
    outputs_info: Any,
    non_sequences: Any = None,
    go_backwards: bool = False,
    mode: Any = None,
    name: str | None = None,
) -> tuple[Any, Updates]:
    """The last step of `scan`; after no steps, the initial state."""
    arguments = fn, sequences, outputs_info, non_sequences
    stacks, last, updates = _loop(*arguments, None, None, go_backwards)
    pairs = itertools.zip_longest(stacks, last)
    return _unwrapped([stack[-1] if final is None else final for stack, final in pairs]), updates


def foldl(
    fn: Callable[..., Any], sequences: Any, outputs_info: Any, non_sequences: Any = None, **_: Any
) -> tuple[Any, Updates]:
    """`reduce`, from the first row."""
    return reduce(fn, sequences, outputs_info, non_sequences)


def foldr(
    fn: Callable[..., Any], sequences: Any, outputs_info: Any, non_sequences: Any = None, **_: Any
) -> tuple[Any, Updates]:
    """`reduce`, from the last row."""
    return reduce(fn, sequences, outputs_info, non_sequences, go_backwards=True)
