"""Keeping what a module says about its gradients, which `torch.export` would drop.

That is `no_grad`, changes by way of `.data`, and the `backward` of an `autograd.Function`. While a
module is exported, each becomes an operator in its graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import TorchFunctionMode, resolve_name
from torch.utils._pytree import tree_leaves, tree_map_only

Refuse = Callable[[str], Exception]
"""Makes the error for something that the running line does."""

LIBRARY = torch.library.Library("symfx", "DEF")
"""Operators that exist only in exported graphs. Each has the shape of its first argument."""

SCHEMAS = {
    "straight_through": "(Tensor value, Tensor receiver)",
    "seed": "(Tensor value)",
    "with_gradients": "(Tensor value, Tensor seed, Tensor[] inputs, Tensor[] gradients)",
}
for _name, _arguments in SCHEMAS.items():
    LIBRARY.define(f"{_name}{_arguments} -> Tensor")
    LIBRARY.impl(_name, lambda value, *_: value.clone(), "CompositeExplicitAutograd")

DETACHING = (Tensor.data.__get__, Tensor.detach, torch.detach)
REFUSED = (Tensor.register_hook, Tensor.retain_grad, Tensor.detach_)

ABOUT_ITSELF = (
    "__get__", "__set__", "requires_grad_", "squeeze_", "swapaxes_", "swapdims_", "t_", "transpose_",
    "unsqueeze_",
)  # fmt: skip
"""The functions that must meet a tensor itself, and not a detached view of it. None changes a value."""


class GradientRecorder(TorchFunctionMode):  # type: ignore[misc]
    """Detaches what is computed under `no_grad`, and follows changes that autograd does not see."""

    def __init__(self, refuse: Refuse) -> None:
        super().__init__()
        self._refuse = refuse
        self._originals: dict[int, tuple[Tensor, Tensor]] = {}
        """For each detached tensor, and each view of one: itself, and the tensor whose memory it is."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in REFUSED:
            raise self._refuse(f"Tensor.{func.__name__} is not supported")
        if func == Tensor.data.__set__:
            return self._assign(*args)
        if func in DETACHING:
            return self._detached(args[0])
        if func.__name__ in ABOUT_ITSELF:
            return func(*args, **kwargs)

        first = args[0] if args else None
        if not torch.is_grad_enabled():
            args, kwargs = tree_map_only(Tensor, self._detached, (args, kwargs))
        original = self._original_of(args[0]) if args else None
        if original is None:
            return func(*args, **kwargs)
        if not _writes(func, kwargs):
            result = func(*args, **kwargs)
            views = [y for y in tree_leaves(result) if getattr(y, "_base", None) is not None]
            self._originals.update((id(view), (view, original)) for view in views)
            return result
        old = original.clone()
        result = func(*args, **kwargs)
        _overwrite(original, original, old)
        return first if result is args[0] else result

    def _original_of(self, value: Any) -> Tensor | None:
        """The tensor of which `value` is a detached view, if there is one."""
        return self._originals.get(id(value), (None, None))[1]

    def _detached(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        view = tensor.detach()
        original = self._original_of(tensor)
        self._originals[id(view)] = view, tensor if original is None else original
        return view

    def _assign(self, target: Tensor, value: Tensor) -> None:
        if target.shape != value.shape or target.dtype != value.dtype:
            raise self._refuse("an assignment to .data must keep the shape and the dtype")
        _overwrite(target, value, target.clone())


def running_function(frames: Iterable[FrameType]) -> str:
    """The name of the function of PyTorch that a recorder was calling in some frames."""
    own = (x for x in frames if x.f_code is GradientRecorder.__torch_function__.__code__)
    return next(
        (resolve_name(x.f_locals["func"]) or str(x.f_locals["func"]) for x in own), "Python"
    )


def _writes(func: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a function changes the values of its first argument."""
    name: str = func.__name__
    if name.startswith("__"):
        return name == "__setitem__" or (
            name.startswith("__i") and hasattr(Tensor, f"__r{name[3:]}")
        )
    return name.endswith("_") or bool(kwargs.get("inplace"))


def _overwrite(target: Tensor, value: Tensor, receiver: Tensor) -> None:
    """Give a tensor another value, whose gradient goes to `receiver`."""
    with torch.no_grad():
        target.copy_(torch.ops.symfx.straight_through(value, receiver))


@contextmanager
def recording_gradients(refuse: Refuse) -> Iterator[None]:
    """Within the block, all that steers a gradient leaves an operator in the exported graph."""

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        """Run an `autograd.Function`, and then its `backward` on a stand-in for the gradient."""
        is_wanted = torch.is_grad_enabled()
        are_floats = [isinstance(x, Tensor) and x.is_floating_point() for x in args]
        pairs = list(zip(args, are_floats, strict=True))
        # A copy that requires a gradient makes autograd keep what `backward` needs.
        copies = [x.detach().requires_grad_().clone() if is_float else x for x, is_float in pairs]
        result = super(_SingleLevelFunction, function).apply(*copies, **kwargs)
        results = result if isinstance(result, tuple) else (result,)
        ends = [y for y in results if isinstance(y, Tensor) and y.grad_fn is not None]
        if not is_wanted or not ends:
            return result
        if len(ends) > 1:
            raise refuse(f"{function.__name__} has several outputs with gradients")

        (end,) = ends
        seed = torch.ops.symfx.seed(end.detach())
        with torch.no_grad():
            found = end.grad_fn.apply(*(seed if y is end else None for y in results))
        found = found if isinstance(found, (tuple, list)) else [found]
        given = [
            (x, g)
            for (x, is_float), g in zip(pairs, found, strict=False)
            if is_float and g is not None
        ]
        y = torch.ops.symfx.with_gradients(end, seed, [x for x, _ in given], [g for _, g in given])
        return tuple(y if x is end else x for x in result) if isinstance(result, tuple) else y

    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply)):
        with torch.enable_grad(), GradientRecorder(refuse):
            yield
