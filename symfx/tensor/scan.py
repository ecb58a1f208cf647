"""Theano's `scan` and its relatives, which turn a Python function for one step into an `ops.Loop`.

A *tap* is an offset from the current step at which a sequence, or an output that is fed back, is
read. The loop has one carry for each step that the taps of an output reach back.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from symfx import ops
from symfx.graph import TensorLike, Variable, as_variable
from symfx.graph.replacements import MissingInputError, checked_updates
from symfx.graph.rewrite import leaves, rebuild
from symfx.graph.shared import SharedVariable
from symfx.util import dtypes
from symfx.util.checks import check_integer, listed


class Updates(dict[SharedVariable, Variable]):
    """The new values of shared variables, as a dict that can be added to another or to a list."""

    def __add__(self, other: Any) -> Updates:
        return Updates(checked_updates([*self.items(), *dict(other).items()]))

    __radd__ = __add__


class until:
    """Ends a loop after the step in which `condition` is true. A step of `scan` returns it last."""

    def __init__(self, condition: TensorLike) -> None:
        self.condition = as_variable(condition).astype("bool")
        if self.condition.ndim:
            raise TypeError(f"until needs a scalar condition, not {self.condition.type}")


class Tapped(NamedTuple):
    """A sequence or an initial state, and the offsets at which a step reads it."""

    value: Variable
    taps: list[int]


def _tapped(entry: Any, key: str, default: int) -> Tapped | None:
    """Read one entry of `sequences`, whose key is "input", or of `outputs_info` ("initial").

    None stands for an output that is not fed back.
    """
    is_sequence = key == "input"
    if not isinstance(entry, Mapping):
        entry = {key: entry}
    if unknown := set(entry) - {key, "taps"}:
        raise ValueError(f"scan expected the keys {key!r} and 'taps', not {sorted(unknown)}")
    if entry.get(key) is None:
        if entry.get("taps") or is_sequence:
            raise ValueError(f"scan needs a value for {key!r} in {entry}")
        return None
    taps = listed(entry.get("taps")) or [default]
    for tap in taps:
        check_integer(f"a tap of {key!r}", tap, -(2**31), 2**31 if is_sequence else -1)
    value = as_variable(entry[key])
    has_steps = is_sequence or taps != [-1]
    if has_steps and not value.ndim:
        raise TypeError(f"scan needs a leading axis of steps, but {value} is {value.type}")
    return Tapped(value, list(map(int, taps)))


def _windows(sequence: Tapped, backwards: bool) -> list[Variable]:
    """For each tap of a sequence, the rows that it reads, in the order of the steps."""
    low = min(0, *sequence.taps)
    high = max(0, *sequence.taps)
    views = []
    for tap in sequence.taps:
        stop = None if tap == high else tap - high
        views.append(sequence.value if low == high else sequence.value[tap - low : stop])
    return [view[::-1] if backwards else view for view in views]


def _history(state: Tapped) -> list[Variable]:
    """The values of a state before the first step, oldest first."""
    if state.taps == [-1]:
        return [state.value]
    return [state.value[i] for i in range(-min(state.taps))]


def _is_updates(item: Any) -> bool:
    """Whether something has the form of updates: a mapping, or a list of pairs."""
    if not isinstance(item, (list, tuple)):
        return isinstance(item, Mapping)
    return all(isinstance(pair, (list, tuple)) and len(pair) == 2 for pair in item)


def _parse(returned: Any) -> tuple[list[Variable], Updates, Variable | None]:
    """Sort what a step returns into its outputs, its updates and its stopping condition."""
    parts = listed(returned)
    # Two outputs and two updates look like a list of pairs too, so the keys decide.
    is_pairs = isinstance(returned, (list, tuple)) and _is_updates(returned)
    if is_pairs and all(isinstance(key, SharedVariable) for key, _ in returned):
        parts = [returned]
    condition = None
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
    """Cast an output that is fed back to the dtype of its state, which must be able to hold it."""
    if new.ndim != old.ndim or dtypes.promote([new.dtype, old.dtype]) != old.dtype:
        raise ValueError(
            f"output {number} of the step is {new.type}, which its initial state, "
            f"{old.type}, cannot hold"
        )
    return new.astype(old.dtype)


def _add_default_updates(roots: list[Variable], given: set[Variable], updates: Updates) -> None:
    """Add to `updates` the default ones of the shared variables that a step reads, and so on.

    The search ends at the variables in `given`, which are computed outside the step.
    """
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
    n_steps: Variable | int | None,
    truncate: int | None,
    backwards: bool,
    strict: bool = False,
) -> tuple[list[Variable], list[Variable | None], Updates]:
    """Build a loop. Return each output's stack, its last value if fed back, and the updates."""
    windows: list[Variable] = []
    for entry in listed(sequences):
        if sequence := _tapped(entry, "input", default=0):
            windows += _windows(sequence, backwards)
    if n_steps is None and not windows:
        raise ValueError("scan needs a sequence or n_steps, to know how many steps to take")
    if n_steps is None:
        n_steps = functools.reduce(ops.minimum, (view.shape[0] for view in windows))

    # Call `fn` once, on variables that stand for its arguments in any step.
    step = ops.Step()(n_steps)
    carried = ops.Carries(step)
    states = [_tapped(entry, "initial", default=-1) for entry in listed(outputs_info)]
    histories = [list(map(carried, _history(state))) if state else [] for state in states]
    arguments = [ops.Row()(view[:n_steps], step) for view in windows]
    for state, history in zip(states, histories, strict=True):
        if state:
            arguments += [history[tap] for tap in state.taps]
    arguments += [as_variable(x) for x in listed(non_sequences)]
    with ops.building_step(step):
        outputs, updates, condition = _parse(fn(*arguments))
    if states and len(states) != len(outputs):
        raise ValueError(
            f"the step gives {len(outputs)} outputs, but outputs_info has {len(states)} entries; "
            "use None for an output that is not fed back"
        )

    # In each step a history drops its oldest value, and gains the new output.
    nexts: list[Variable] = []
    for number, history in enumerate(histories):
        if history:
            outputs[number] = _fitted(number, outputs[number], history[-1])
            nexts += [*history[1:], outputs[number]]

    given = {x for x in arguments if x.owner is not None}
    roots = [*outputs, *listed(condition)]
    _add_default_updates(roots, given, updates)
    if strict:
        for x in leaves(roots, given):
            if isinstance(x, SharedVariable) and x not in arguments and x not in updates:
                raise MissingInputError(f"with strict=True, {x} must be among scan's non_sequences")

    # A shared variable that the step updates becomes a carry too, after those of the histories.
    new = {x: x for x in given} | {x: carried(x) for x in updates}
    rebuild([*roots, *updates.values()], replaced=new)
    nexts = [new.get(x, x) for x in (*nexts, *updates.values())]
    outputs = [new.get(x, x) for x in outputs]
    if condition is not None:
        condition = new.get(condition, condition)
    loop = ops.Loop(step, carried.initial, carried.variables, nexts, outputs, condition, truncate)

    results = loop.run()
    finals = dict(zip(carried.variables, results[: len(nexts)], strict=True))
    stacks = results[len(nexts) :]
    last = [finals[history[-1]] if history else None for history in histories]
    return stacks, last, Updates({x: finals[new[x]] for x in updates})


def _unwrapped(outputs: Sequence[Variable], as_list: bool = False) -> Any:
    """The outputs as Theano returns them: a list of several, one on its own, or None."""
    if as_list or len(outputs) > 1:
        return list(outputs)
    return outputs[0] if outputs else None


def scan(
    fn: Callable[..., Any],
    sequences: Any = None,
    outputs_info: Any = None,
    non_sequences: Any = None,
    n_steps: Variable | int | None = None,
    truncate_gradient: int = -1,
    go_backwards: bool = False,
    mode: Any = None,
    name: str | None = None,
    profile: Any = False,
    allow_gc: bool | None = None,
    strict: bool = False,
    return_list: bool = False,
) -> tuple[Any, Updates]:
    """Build a loop. Return the outputs of `fn`, stacked over the steps, and its updates.

    `fn` takes a row of each sequence, the earlier outputs, and `non_sequences`. It returns outputs,
    perhaps updates, and perhaps `until`. `outputs_info` has each output's initial value, or None if
    it is not fed back. A sequence may be `dict(input=, taps=)` and a state `dict(initial=, taps=)`.
    `mode`, `name`, `profile` and `allow_gc` are unused.

    >>> import symfx.tensor as T
    >>> x = T.vector("x")
    >>> sums, _ = scan(lambda row, total: total + row, x, T.zeros(()))
    >>> sums.eval({x: [1, 2, 3]})
    array([1., 3., 6.], dtype=float32)
    """
    check_integer("truncate_gradient", truncate_gradient, -1, 2**62)
    truncate = None if truncate_gradient == -1 else int(truncate_gradient)
    stacks, _, updates = _loop(
        fn, sequences, outputs_info, non_sequences, n_steps, truncate, go_backwards, strict
    )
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
    """Apply `fn` to each row of the sequences. This is a `scan` in which nothing is fed back."""
    return scan(
        fn,
        sequences,
        non_sequences=non_sequences,
        truncate_gradient=truncate_gradient,
        go_backwards=go_backwards,
    )


def reduce(
    fn: Callable[..., Any],
    sequences: Any,
    outputs_info: Any,
    non_sequences: Any = None,
    go_backwards: bool = False,
    mode: Any = None,
    name: str | None = None,
) -> tuple[Any, Updates]:
    """Run a `scan`, and keep only its last outputs. After no steps, those are the initial state."""
    stacks, last, updates = _loop(
        fn,
        sequences,
        outputs_info,
        non_sequences,
        n_steps=None,
        truncate=None,
        backwards=go_backwards,
    )
    pairs = itertools.zip_longest(stacks, last)
    return _unwrapped([stack[-1] if final is None else final for stack, final in pairs]), updates


def foldl(
    fn: Callable[..., Any], sequences: Any, outputs_info: Any, non_sequences: Any = None, **_: Any
) -> tuple[Any, Updates]:
    """Fold sequences from their first row to their last, as `reduce` does by default."""
    return reduce(fn, sequences, outputs_info, non_sequences)


def foldr(
    fn: Callable[..., Any], sequences: Any, outputs_info: Any, non_sequences: Any = None, **_: Any
) -> tuple[Any, Updates]:
    """Fold sequences from their last row to their first, as `reduce` does with `go_backwards`."""
    return reduce(fn, sequences, outputs_info, non_sequences, go_backwards=True)
