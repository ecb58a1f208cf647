"""Write api.md from the docstrings: python docs/reference.py"""

import importlib
import inspect
from pathlib import Path

import symfx as sx
from symfx import ops
from symfx.graph.operators import Operators

MODULES = (
    "symfx gradient nn optim compat data tensor tensor.extra_ops tensor.fft tensor.slinalg "
    "tensor.signal.pool tensor.nnet tensor.nnet.abstract_conv tensor.nnet.blocksparse "
    "tensor.nnet.bn tensor.nnet.ctc"
)
INTERNAL = "backward confine extents formula forward grid limit loops move on_host remake sources"
PAGE = Path(__file__).with_name("api.md")


def summary(thing):
    """Its own docstring, without the examples."""
    doc = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    if hasattr(thing, "func") and "__doc__" not in vars(thing):
        doc = thing.func.__doc__
    if not doc or doc.startswith(f"{getattr(thing, '__name__', '')}("):  # a dataclass's own
        return ""
    return " ".join(doc.partition(">>>")[0].split())


def entry(name, thing):
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):
        return f"- **`{name}`** {summary(thing) if inspect.isclass(thing) else ''}".rstrip()
    plain = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return f"- **`{name}`**`{inspect.Signature(plain)}` {summary(thing)}".rstrip()


def members(cls):
    """Without those that it overrides, and those that only the compiler uses."""
    inherited = [] if cls is sx.Variable else dir(cls.__base__)
    own = vars(cls) | (vars(Operators) if cls is sx.Variable else {})
    for name, member in {} if issubclass(cls, ops.Primitive) else own.items():
        if name.startswith("_") or name in inherited or name in INTERNAL.split():
            continue
        if isinstance(member, property):
            yield f"  - **`.{name}`** {summary(member)}".rstrip()
        elif inspect.isfunction(member):
            yield f"  {entry(f'.{name}', member)}"


def section(module):
    things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    groups = {
        "Modules": lambda x: inspect.ismodule(x),
        "Types of inputs": lambda x: isinstance(x, sx.tensor.TensorType),
        "Elementwise, with broadcasting": lambda x: isinstance(x, ops.Elemwise),
    }
    lines = [f"## `{module.__name__}`", "", summary(module), ""]
    for title, belongs in groups.items():
        if names := [name for name, thing in things.items() if belongs(thing)]:
            lines += [f"{title}: {', '.join(f'`{name}`' for name in names)}.", ""]
            things = {name: thing for name, thing in things.items() if name not in names}
    for name, thing in things.items():
        lines.append(entry(name, thing))
        lines += members(thing) if inspect.isclass(thing) else []
    return "\n".join(lines)


def page():
    names = (name if name == "symfx" else f"symfx.{name}" for name in MODULES.split())
    sections = (section(importlib.import_module(name)) for name in names)
    head = "# API reference\n\n`python docs/reference.py` writes this page from the docstrings."
    return "\n\n".join([head, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
