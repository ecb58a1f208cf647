"""Putting back the names that Python, NumPy and setuptools have removed since Theano's time."""

from __future__ import annotations

import builtins
import collections
import collections.abc
import fractions
import functools
import importlib.metadata
import importlib.util
import inspect
import io
import math
import pickle
import sys
import time
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np


class Casts:
    """NumPy's `cast`, in which `cast["float32"]` converts to that dtype."""

    def __getitem__(self, dtype: Any) -> Callable[[Any], Any]:
        return functools.partial(np.array, dtype=dtype)


IN_NUMPY = {
    **{kind.__name__: kind for kind in (complex, float, int, object, str)},
    "Inf": np.inf,
    "Infinity": np.inf,
    "NINF": -np.inf,
    "NaN": np.nan,
    "PINF": np.inf,
    "alltrue": np.all,
    "asfarray": lambda a, dtype=float: np.asarray(a, dtype),
    "asscalar": lambda a: a.item(),
    "cast": Casts(),
    "cumproduct": np.cumprod,
    "float_": np.float64,
    "in1d": lambda a, b, **options: np.isin(a, b, **options).ravel(),
    "infty": np.inf,
    "mat": np.asmatrix,
    "math": math,
    "product": np.prod,
    "round_": np.round,
    "row_stack": np.vstack,
    "sometrue": np.any,
    "string_": np.bytes_,
    "trapz": np.trapezoid,
    "unicode": str,
    "unicode_": np.str_,
}

ArgSpec = collections.namedtuple("ArgSpec", "args varargs keywords defaults")


def restore_names() -> None:
    """Give this process the old names. One that still exists stays as it is."""
    old: dict[ModuleType, dict[str, Any]] = {
        builtins: {"xrange": range},
        collections: {name: getattr(collections.abc, name) for name in collections.abc.__all__},
        fractions: {"gcd": math.gcd},
        inspect: {"getargspec": lambda f: ArgSpec(*inspect.getfullargspec(f)[:4])},
        np: IN_NUMPY,
        np.lib: {"pad": np.pad},
        time: {"clock": time.process_time},
    }
    for module, names in old.items():
        vars(module).update(names | vars(module))
    np.linspace = _with_float_count(np.linspace)
    sys.modules.setdefault("cPickle", _c_pickle())
    if "pkg_resources" not in sys.modules and importlib.util.find_spec("pkg_resources") is None:
        sys.modules["pkg_resources"] = _pkg_resources()


def _with_float_count(linspace: Callable[..., Any]) -> Callable[..., Any]:
    """Make `linspace` take a float for the number of its points again."""

    @functools.wraps(linspace)
    def call(start: Any, stop: Any, num: Any = 50, *args: Any, **options: Any) -> Any:
        return linspace(start, stop, int(num), *args, **options)

    return call


def _module(name: str, **contents: Any) -> ModuleType:
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    vars(module).update(contents)
    return module


def _c_pickle() -> ModuleType:
    """`pickle` as Python 2 had it: it reads that version's arrays, and takes files in text mode."""

    def binary(file: Any) -> Any:
        return file.buffer if isinstance(file, io.TextIOWrapper) else file

    def load(file: Any, encoding: str = "latin1", **options: Any) -> Any:
        return pickle.load(binary(file), encoding=encoding, **options)

    def dump(value: Any, file: Any, *args: Any, **options: Any) -> None:
        pickle.dump(value, binary(file), *args, **options)

    loads = functools.partial(pickle.loads, encoding="latin1")
    same = {name: getattr(pickle, name) for name in pickle.__all__}
    return _module("cPickle", **same | {"load": load, "loads": loads, "dump": dump})


def _pkg_resources() -> ModuleType:
    """The part of `pkg_resources` by which a package looks its own version up."""

    def get_distribution(name: str) -> SimpleNamespace:
        found = importlib.metadata.distribution(name)
        return SimpleNamespace(
            project_name=found.name, version=found.version, location=str(found.locate_file(""))
        )

    missing = importlib.metadata.PackageNotFoundError
    return _module("pkg_resources", get_distribution=get_distribution, DistributionNotFound=missing)
