"""The attributes of a module that its graph takes for constants, such as `training` and a dropout's `p`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

Settings = dict[tuple[str, str], object]
"""A value for each attribute, by the path of its holder and its name."""

PLAIN = (int, float, str, type(None))
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks", "_backward_pre_hooks")


def settings_of(module: torch.nn.Module) -> Settings:
    """All that would call for another graph if it changed, apart from the parameters and the buffers."""
    settings: Settings = {}
    seen: set[int] = set()
    for path, part in module.named_modules():
        own = vars(part)
        settings[path, "__class__"] = part, *(number for name in HOOKS for number in own[name])
        for name, value in own.items():
            if _is_plain(value):
                settings[path, name] = value
            elif isinstance(value, torch.Tensor):
                if not own["_forward_pre_hooks"]:  # A hook computes a pruned weight anew.
                    settings[path, name] = id(value), value._version  # noqa: SLF001
            elif hasattr(value, "__dict__") and id(value) not in seen:
                seen.add(id(value))
                settings[path, name] = id(value)
                settings |= {(path, f"{name}.{field}"): x for field, x in _plain_fields(value)}
    return settings


def changed_since(settings: Settings, module: torch.nn.Module) -> list[str]:
    """The names of the attributes that have other values now. A configuration may gain fields."""
    pairs = settings_of(module).items()
    changed = [key for key, value in pairs if settings.get(key) != value]
    own = [(path, name) for path, name in changed if (path, name) in settings or "." not in name]
    return [f"{path}.{name}".removeprefix(".") for path, name in own]


def _is_plain(value: Any) -> bool:
    return isinstance(value, PLAIN) or (type(value) is tuple and all(map(_is_plain, value)))


def _plain_fields(holder: object) -> Iterator[tuple[str, object]]:
    """The plain attributes that are set in another object, such as a model's configuration."""
    return ((name, x) for name, x in vars(holder).items() if x is not None and _is_plain(x))
