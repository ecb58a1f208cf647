"""`wrap`: a module that runs in symfx, within PyTorch's own autograd."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from symfx import codegen
from symfx.compile.functions import Function
from symfx.precision import Precision
from symfx.torch.graphs import check_module
from symfx.torch.running import Runner
from symfx.util.checks import check_choice

SHARED = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
"""The containers of a module that its wrapper has in common with it."""

HOOKS = (
    "_state_dict_hooks",
    "_state_dict_pre_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
"""These are in common too. The module's forward hooks are a part of its graph."""


class WrappedModule(torch.nn.Module):  # type: ignore[misc]
    """The base of what `wrap` returns, which is also an instance of the module's own class.

    It has the module's attributes. Its methods are the module's too, and where one of them calls the
    model, as `generate` does, that call runs in symfx.
    """

    _symfx: Runner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the module's graph. The first call of each kind imports and compiles it."""
        return self._symfx(args, kwargs)

    @property
    def precision(self) -> Precision | None:
        """The precision that was given to `wrap`."""
        return self._symfx.precision

    @property
    def functions(self) -> Sequence[Function]:
        """The functions that have been compiled so far, for `sx.save`, `sx.load` and `sx.show`."""
        return self._symfx.functions()

    def __getattr__(self, name: str) -> Any:
        if name == "_symfx":
            raise AttributeError(name)
        return getattr(self._symfx.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            self.__dict__[name] = value
        else:
            setattr(self._symfx.module, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy has a module and a precision of its own, and compiles again."""
        return _wrapper, (self._symfx,)


def wrap(
    module: torch.nn.Module, precision: Precision | None = None, device: str = "auto"
) -> WrappedModule:
    """Make a module that has the parameters and buffers of `module`, and computes the same in symfx.

    `precision` rounds its forward and backward passes. `device` is as in `sx.function`, but "auto"
    stands for the device that the module's tensors are on.
    """
    check_module(module)
    if precision is not None and not isinstance(precision, Precision):
        raise TypeError(f"precision must be an sx.Precision(...), not {precision!r}")
    check_choice("device", device, ("auto", "cpu", "cuda", "numpy"))
    if device != "auto":
        codegen.choose_device(device)
    return _wrapper(Runner(module, precision, device))


def _wrapper(runner: Runner) -> WrappedModule:
    module = runner.module
    fields = vars(torch.nn.Module())
    del fields["training"]
    fields |= {name: vars(module)[name] for name in (*SHARED, *HOOKS)}
    wrapper: WrappedModule = object.__new__(_class_for(module.__class__))
    wrapper.__dict__.update(fields, _symfx=runner)
    return wrapper


@functools.cache
def _class_for(kind: type[torch.nn.Module]) -> type[WrappedModule]:
    """A subclass with the name and the signature of a module's class, which libraries look at."""

    @functools.wraps(kind.forward)
    def forward(self: WrappedModule, *args: Any, **kwargs: Any) -> Any:
        return WrappedModule.forward(self, *args, **kwargs)

    def __getattribute__(self: WrappedModule, name: str) -> Any:
        """The module's own attributes come before the defaults of its class."""
        own = object.__getattribute__(self, "__dict__")
        if name not in own and not hasattr(WrappedModule, name):
            if name in (theirs := vars(own["_symfx"].module)):
                return theirs[name]
        return object.__getattribute__(self, name)

    def __new__(_: type, *args: Any, **kwargs: Any) -> torch.nn.Module:
        """What a method builds of its own class, as a slice of a `Sequential` is, is not wrapped."""
        return kind(*args, **kwargs)

    members = {
        "__new__": __new__,
        "forward": forward,
        "__getattribute__": __getattribute__,
        "__module__": kind.__module__,
    }
    return type(kind.__name__, (WrappedModule, kind), members)
