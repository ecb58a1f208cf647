"""Printing the statement IR as Python: for users to read, and for Numba CUDA to compile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from symfx.util.dtypes import FLOATS, SIGNED

from .syntax import (
    Accumulate,
    Assign,
    Call,
    Code,
    Declare,
    Element,
    Expr,
    For,
    If,
    Invoke,
    Let,
    Literal,
    Name,
    Nest,
    Return,
    VectorFor,
    Verbatim,
)

INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "floordiv": "//", "and": "&", "or": "|",
    "xor": "^", "shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!=",
}  # fmt: skip
PREFIX = {"neg": "-", "not": "~"}

_SPELLINGS = {
    "abs": "fabs",
    "convert": "{}",
    "bitcast": "as_{}",
    "pointer": "pointer_to_{}",
    "power_of_two": "power_of_two_{}",
    "lone_mul": "mul",
}
"""The functions that source calls by another name, in which {} stands for the result's dtype."""

_ACCUMULATORS = {
    "sum": "add_in_any_order",
    "prod": "multiply_in_any_order",
    "max": "larger",
    "min": "smaller",
}


def text_of(value: Expr) -> str:
    """The source of an expression."""
    match value:
        case Name():
            return value.text
        case Literal():
            number = repr(bool(value.value) if value.dtype == "bool" else value.value)
            return number if value.dtype in ("bool", "int64") else f"{value.dtype}({number})"
        case Element():
            return f"{text_of(value.pointer)}[{text_of(value.index)}]"
    assert isinstance(value, Call)
    function = value.function
    if function in PREFIX:
        symbol = "not " if function == "not" and value.dtype == "bool" else PREFIX[function]
        text = symbol + _operand(value, 0)
    elif function in INFIX:
        text = f"{_operand(value, 0)} {INFIX[function]} {_operand(value, 1)}"
    else:
        name = _SPELLINGS.get(function, function).format(value.dtype)
        return f"{name}({_listed(value.arguments)})"
    return f"{value.dtype}({text})" if _is_wrapped(value) else text


def _is_wrapped(value: Call) -> bool:
    """Numba computes integers in 64 bits, so an operator's narrower result has to be wrapped."""
    return value.dtype not in ("bool", "int64", *FLOATS)


def _operand(parent: Call, position: int) -> str:
    """The source of an operator's operand, in brackets unless it binds more tightly."""
    value = parent.arguments[position]
    if isinstance(value, Literal) and value.dtype in SIGNED:  # A bare literal is signed too.
        return f"({value.value})" if value.value < 0 else str(value.value)
    text = text_of(value)
    if isinstance(value, Name):
        return f"({text})" if " " in text else text
    if not isinstance(value, Call) or value.function not in (*INFIX, *PREFIX) or _is_wrapped(value):
        return text
    tighter = ("mul", "add", "sub") if position == 0 else ("mul",)
    return text if parent.function in ("add", "sub") and value.function in tighter else f"({text})"


def _listed(values: Sequence[Expr]) -> str:
    return ", ".join(map(text_of, values))


def lines_of(body: Sequence[Code], indent: str = "") -> Iterator[str]:
    """Yield the source of some statements, line by line."""
    for statement in body:
        yield indent + _first_line(statement)
        if isinstance(statement, Nest):
            yield from lines_of(statement.body, indent + "    ")


def _first_line(statement: Code) -> str:
    match statement:
        case Let() | Declare() | Assign():
            return f"{text_of(statement.target)} = {text_of(statement.value)}"
        case Accumulate(target, kind, value):
            function = _ACCUMULATORS[kind] if value.dtype == target.dtype else "count"
            return f"{target.text} = {function}({target.text}, {text_of(value)})"
        case Invoke(function, arguments):
            return f"{function}({_listed(arguments)})"
        case Return():
            return "return"
        case For():
            return f"for {statement.counter.text} in range({_bounds(statement)}):"
        case VectorFor():
            counters = statement.counter.text
            options = f"lanes={statement.lanes}"
            if statement.inner:
                counter, extent = statement.inner
                counters += f", {counter.text}"
                options += f", inner={extent}"
            if statement.has_rest:
                options += ", rest=True"
            return f"for {counters} in vectors({_bounds(statement)}, {options}):"
        case If():
            return f"if {text_of(statement.condition)}:"
        case Verbatim():
            return statement.text


def _bounds(loop: For | VectorFor) -> str:
    return _listed([loop.start, loop.stop]).removeprefix("0, ")


def as_comment(text: str) -> str:
    """Make text one line of comment. It may hold users' names, so it is escaped."""
    return f"# {ascii(text)[1:-1]}\n"


def indented(lines: Sequence[str]) -> list[str]:
    """Indent lines of source by one level."""
    return [f"    {line}" for line in lines]
