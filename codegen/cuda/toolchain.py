"""NVIDIA's packages: which are installed, and what they need. This imports none of them."""

from __future__ import annotations

import functools
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import NamedTuple


class Toolkit(NamedTuple):
    """A major version of CUDA."""

    major: int
    least_capability: tuple[int, int]
    least_driver: int
    extra: str
    """The extra of symfx that installs it."""
    cublas_extra: str
    linker: str
    """The package that holds its nvJitLink."""


TOOLKITS = (
    Toolkit(13, (7, 5), 580, "cuda", "cublas", "nvidia-nvjitlink"),
    Toolkit(12, (5, 0), 525, "cuda12", "cublas12", "nvidia-nvjitlink-cu12"),
)
"""The newest comes first."""

PACKAGES = (
    *("numpy", "numba", "llvmlite", "numba-cuda", "cuda-core", "cuda-bindings", "cuda-pathfinder"),
    *("nvidia-nvvm", "nvidia-cuda-nvcc-cu12", *(toolkit.linker for toolkit in TOOLKITS)),
    *("nvidia-cublas", "nvidia-cublas-cu12"),
)
"""Those that decide whether a kernel compiles and runs, and what it computes."""


@functools.cache
def versions() -> dict[str, str]:
    """The version of each of `PACKAGES` that is installed."""
    found = {}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def installed_toolkit() -> Toolkit | None:
    """The version of CUDA that the installed bindings are for."""
    major, _, _ = versions().get("cuda-bindings", "").partition(".")
    return next((toolkit for toolkit in TOOLKITS if str(toolkit.major) == major), None)
