"""Write api.md from the docstrings: python docs/reference.py"""

import importlib
import inspect
from pathlib import Path

import symfx as sx
from symfx import ops
from symfx.graph.operators import Operators
from symfx.util.renamed import MEMBERS

PAGE = Path(__file__).with_name("api.md")
MODULES = (
    "symfx gradient nn optim compat data tensor tensor.extra_ops tensor.fft tensor.linalg tensor.slinalg "
    "tensor.special tensor.signal.pool tensor.nnet tensor.nnet.abstract_conv tensor.nnet.blocksparse "
    "tensor.nnet.bn tensor.nnet.ctc"
).split()

# Only the compiler uses these members.
INTERNAL = set(
    "backward check_params confine covering_range evaluator format_for formula forward "
    "largest_for limit loops move narrow_accumulator on_host overrides_for remake runtime_params "
    "shown_inputs sources static_shape backward_only is_uncalibrated override_for placement_for "
    "sampling".split()
)
INTERNAL.update(old for renamed in MEMBERS.values() for old in renamed)

# These values cannot carry a docstring of their own.
DESCRIPTIONS = {
    "SAMPLE": "The folder of the bundled sample of MNIST.",
    "SOURCES": "For each published data set, the files that `download` fetches.",
    "TensorLike": "The type of a tensor argument: a variable, an array, a number, or a nested list.",
}


def summary(thing):
    """A thing's own docstring, without the examples."""
    doc = vars(thing).get("__doc__") if inspect.isclass(thing) else thing.__doc__
    if hasattr(thing, "func") and "__doc__" not in vars(thing):
        doc = thing.func.__doc__
    if not doc or doc.startswith(f"{getattr(thing, '__name__', '')}("):  # A dataclass wrote it.
        return ""
    return " ".join(doc.partition(">>>")[0].split())


def call_of(thing):
    """How a thing is called, without annotations; or nothing, if it has no signature to show."""
    if isinstance(thing, ops.Elemwise):
        return ""
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return ""
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def entry(name, thing):
    if name in DESCRIPTIONS:
        return f"- **`{name}`** {DESCRIPTIONS[name]}"
    call = call_of(thing)
    return f"- **`{name}`**{f'`{call}`' if call else ''} {summary(thing)}".rstrip()


def members(cls):
    """The entries of a class's methods and properties, without those that it overrides."""
    if issubclass(cls, ops.Primitive):
        return
    own = vars(cls) | vars(Operators) if cls is sx.Variable else vars(cls)
    inherited = [] if cls is sx.Variable else dir(cls.__base__)
    for name, member in own.items():
        if name.startswith("_") or name in inherited or name in INTERNAL:
            continue
        if isinstance(member, property) or inspect.isfunction(member):
            yield f"  {entry(f'.{name}', member)}"


def section(module):
    things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    groups = {
        "Modules": inspect.ismodule,
        "Types of inputs": lambda thing: isinstance(thing, sx.tensor.TensorType),
    }
    lines = [f"## `{module.__name__}`", "", summary(module), ""]
    for title, belongs in groups.items():
        if names := [name for name, thing in things.items() if belongs(thing)]:
            lines += [f"{title}: {', '.join(f'`{name}`' for name in names)}.", ""]
            things = {name: thing for name, thing in things.items() if name not in names}
    for name, thing in things.items():
        lines.append(entry(name, thing))
        if inspect.isclass(thing):
            lines += members(thing)
    return "\n".join(lines)


def page():
    paths = [name if name == "symfx" else f"symfx.{name}" for name in MODULES]
    sections = [section(importlib.import_module(path)) for path in paths]
    head = (
        "# API reference\n\n`python docs/reference.py` writes this page from the docstrings. "
        "`symfx.torch` has [a page of its own](torch.md)."
    )
    return "\n\n".join([head, *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
