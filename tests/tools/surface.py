"""Describe what programs may rely on: module paths, names, signatures, passes and flags.

    python tests/tools/surface.py > tests/release/surface.json

That file is written once for each release, and test_release.py holds every later commit to it.
"""

import argparse
import importlib
import inspect
import json
import pkgutil
import sys
from unittest import mock

import numpy as np

import symfx as sx
import symfx.tensor as T

# The manual and the benchmarks use these names, although no `__all__` lists them.
DOCUMENTED = {
    "symfx.data.dataset": "assemble",
    "symfx.graph": "Apply Constant Op TensorType Variable as_variable operands producer toposort",
    "symfx.ir.elementary": "exponent_of power_of_two",
    "symfx.ir.index": "Index broadcast fold loops ravel unravel",
    "symfx.ir.scalar": "Scalar apply clamp const evaluate maximum minimum select",
    "symfx.paper.feed": "Feed",
    "symfx.paper.model": "Network",
    "symfx.paper.tasks": "TASKS settings_for",
    "symfx.rewrite": "Graph leaves merging rebuild remake",
}

# These modules are the compiler's own. Their names stay, and their signatures may change.
COMPILERS_OWN = ("symfx.codegen", "symfx.ir.scalar.Scalar", "symfx.ops", "symfx.parallel")
EXTENSION_POINTS = ("symfx.ops.base.Primitive", "symfx.ops.base.Pointwise")

# These modules lie deep within a target, need an extra, or exist only in a checkout.
SKIPPED = ("symfx.codegen.", "symfx.export.", "symfx._checkout", "symfx.setup", "symfx.symfx")


def module_paths():
    def walk(package):
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            if not found.name.startswith(SKIPPED) and not found.name.endswith("__main__"):
                yield found.name
                if found.ispkg:
                    yield from walk(importlib.import_module(found.name))

    return sorted(["symfx", *walk(sx)])


def parameters(thing):
    """Each parameter as [name, kind] or [name, kind, default]; None if there is no signature."""
    try:
        signature = inspect.signature(thing)
    except (TypeError, ValueError):
        return None
    described = []
    for parameter in signature.parameters.values():
        kind = parameter.kind.name.lower()
        entry = ["*" if kind.startswith("var_") else parameter.name, kind]
        if parameter.default is not parameter.empty:
            entry.append(getattr(parameter.default, "__name__", None) or repr(parameter.default))
        described.append(entry)
    return described


def members(cls):
    """The public attributes that a class of symfx has, inherited ones included."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("symfx")]
    return sorted({name for base in own for name in vars(base) if not name.startswith("_")})


def public_names():
    """The signature of each public name, by its full path. A class lists its members once."""
    names, classes = {}, set()
    for path in module_paths():
        module = importlib.import_module(path)
        for name in [*getattr(module, "__all__", ()), *DOCUMENTED.get(path, "").split()]:
            thing, full = getattr(module, name), f"{path}.{name}"
            if path.startswith("symfx.ops."):
                names[f"symfx.ops.{name}"] = None
            if full.startswith(COMPILERS_OWN) and full not in EXTENSION_POINTS:
                names.setdefault(full, None)
                continue
            names[full] = parameters(thing)
            if inspect.isclass(thing) or inspect.isfunction(thing):
                home = f"{thing.__module__}.{thing.__qualname__}"  # pickles refer to this path
                if home.startswith("symfx.") and "<" not in home:
                    names.setdefault(home, None)
            if inspect.isclass(thing) and thing not in classes:
                classes.add(thing)
                names |= {f"{full}.{m}": parameters(getattr(thing, m)) for m in members(thing)}
    return dict(sorted(names.items()))


def theano_names():
    from symfx.compat.names import modules

    return {path: sorted(names) for path, names in sorted(modules().items())}


def training_function():
    """A function that has been called, and has gone through every pass that one process runs."""
    x, W = T.matrix("x"), sx.shared(np.ones((2, 2), "float32"), "W")
    cost, number = T.dot(x, W).sum(), sx.Fixed(4, 1)
    precision = sx.Precision(number, inputs=number, accumulator=sx.Accumulator(6))
    updates = [(W, W - sx.grad(cost, W))]
    train = sx.function([x], cost, updates, precision=precision, device="cpu", lazy=True)
    train(np.eye(2))
    return train


def instances():
    train = training_function()
    output, site = train.graph.outputs[0], train.precision.sites["W.weight"]
    return [train, train.precision, site, output, output.owner, sx.shared(0.0), T.constant(0.0)]


def attributes():
    """The public attributes that instances have, beside those of their classes."""
    return {
        type(thing).__name__: sorted(name for name in vars(thing) if not name.startswith("_"))
        for thing in instances()
    }


class Parsed(BaseException):
    """Stops a command at the moment when it would read its arguments."""


def options_of(command, parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from options_of(f"{command} {name}", subparser)
            continue
        choices = sorted(map(str, action.choices or ()))
        for flag in action.option_strings or [action.dest]:
            yield f"{command} {flag}", [action.nargs, repr(action.default), choices]


def flags():
    """For each option of each command: how many values it takes, its default and its choices."""

    def stop(parser, *args):
        raise Parsed(parser)

    found = {}
    for module in ("symfx.cli", "symfx.compat.__main__"):
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            try:
                importlib.import_module(module).main()
            except Parsed as parsed:
                found.update(options_of(parsed.args[0].prog, parsed.args[0]))
    return found


def main():
    sections = {
        "modules": dict.fromkeys(module_paths()),
        "names": public_names(),
        "attributes": attributes(),
        "theano": theano_names(),
        "passes": dict.fromkeys(training_function().passes),
        "flags": flags(),
    }
    blocks = []
    for title, entries in sections.items():
        lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        blocks.append(f' "{title}": {{\n' + ",\n".join(lines) + "\n }")
    sys.stdout.write("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    main()
