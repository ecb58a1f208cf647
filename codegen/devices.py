"""Choosing the device: CUDA where a kernel really runs, and otherwise saying why none does."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import warnings
from typing import NamedTuple

from .cuda.toolchain import TOOLKITS, Toolkit, installed_toolkit, versions
from .errors import DeviceError
from .threads import thread_count

DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
MAJOR, MINOR, MULTIPROCESSORS = 75, 76, 16  # CUdevice_attribute


class Gpus(NamedTuple):
    """What the driver says of the visible GPUs, which it does without opening a context."""

    number: int
    newest_cuda: tuple[int, int]
    """The newest version of CUDA that the driver supports."""
    name: str
    """That of the first GPU, to which the remaining fields belong too."""
    capability: tuple[int, int]
    multiprocessors: int

    def suit(self, toolkit: Toolkit) -> bool:
        """Whether they run what a toolkit compiles."""
        return self.capability >= toolkit.least_capability and self.newest_cuda[0] >= toolkit.major


@functools.cache
def _gpus() -> Gpus | str:
    """The GPUs, or why there are none."""
    try:
        driver = ctypes.CDLL(DRIVER)
    except OSError:
        return f"no NVIDIA driver is installed ({DRIVER} was not found)"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver found no usable GPU (cuInit returned {status})"

    def ask(function: str, *args: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *args)
        return answer.value

    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), 0)
    cuda = divmod(ask("cuDriverGetVersion") // 10, 100)
    major, minor, count = (
        ask("cuDeviceGetAttribute", x, 0) for x in (MAJOR, MINOR, MULTIPROCESSORS)
    )
    return Gpus(ask("cuDeviceGetCount"), cuda, name.value.decode(), (major, minor), count)


@functools.cache
def _problem() -> str | None:
    """Why symfx cannot use CUDA, and what to do about it; or None if it can."""
    gpus = _gpus()
    if isinstance(gpus, str):
        return gpus
    best = next(filter(gpus.suit, TOOLKITS), None)
    if best is None:
        return _misfit(gpus, TOOLKITS[-1])
    installed = installed_toolkit()
    if installed is None or "numba-cuda" not in versions():
        return f"the CUDA extra is not installed: pip install 'symfx[{best.extra}]'"
    if not gpus.suit(installed):
        remedy = f"in a fresh environment, pip install 'symfx[{best.extra}]'"
        return f"{_misfit(gpus, installed)}; {remedy}"
    try:
        from .cuda.probe import run_a_kernel

        run_a_kernel()
    except MemoryError:
        return (
            "the GPU has no free memory; end the programs that nvidia-smi lists, or choose "
            "another GPU with CUDA_VISIBLE_DEVICES"
        )
    except Exception as error:  # NVIDIA's packages fail in many ways if their versions do not fit.
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        packages = ", ".join(f"{name} {version}" for name, version in versions().items())
        remedy = f"pip install --upgrade 'symfx[{installed.extra}]'"
        return f"a trivial kernel failed with {packages} ({cause}); {remedy}"
    return None


def _misfit(gpus: Gpus, toolkit: Toolkit) -> str:
    """Say why some GPUs do not run what a toolkit compiles."""
    if gpus.capability < toolkit.least_capability:
        has, needs = ("{}.{}".format(*own) for own in (gpus.capability, toolkit.least_capability))
        return f"the GPU has compute capability {has}, and CUDA {toolkit.major} needs {needs}"
    return (
        f"the driver supports CUDA {gpus.newest_cuda[0]}, and CUDA {toolkit.major} needs "
        f"driver {toolkit.least_driver} or later"
    )


def choose_device(device: str) -> str:
    """Resolve "auto", and refuse "cuda" where it cannot work."""
    if device not in ("auto", "cuda"):
        return device
    problem = _problem()
    if problem is None:
        return "cuda"
    if device == "cuda":
        _problem.cache_clear()  # The user may free the GPU, and ask again.
        raise DeviceError(f"cannot use CUDA: {problem}")
    if not isinstance(_gpus(), str):
        _warn_once(problem)
    return "cpu"


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(f"there is a GPU, but symfx uses the CPU: {problem}", stacklevel=4)


def gpu_count(device: str = "auto") -> int:
    """How many GPUs there are for functions on this device. It is 0 if they run on the CPU."""
    return len(visible_gpus()) if choose_device(device) == "cuda" else 0


def visible_gpus() -> list[str]:
    """The name of each GPU that this process sees, as `CUDA_VISIBLE_DEVICES` takes it."""
    gpus = _gpus()
    number = 0 if isinstance(gpus, str) else gpus.number
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    return chosen.split(",")[:number] if chosen else list(map(str, range(number)))


def hardware(device: str) -> dict[str, object]:
    """Facts about the processor and, unless the device is the CPU, about the GPU or its absence."""
    from .cpu.host import processor

    facts: dict[str, object] = {"cpu": processor()[0], "threads": thread_count()}
    if device == "cpu":
        return facts
    gpus = _gpus()
    if isinstance(gpus, str):
        return facts | {"gpu": f"none: {gpus}"}
    facts |= {
        "gpu": gpus.name,
        "capability": "{}.{}".format(*gpus.capability),
        "multiprocessors": gpus.multiprocessors,
        "driver_cuda": "{}.{}".format(*gpus.newest_cuda),
    }
    return facts | ({"problem": problem} if (problem := _problem()) else {})
