"""The object that programs know as `theano.config`, and the files and flags that set it."""

from __future__ import annotations

import configparser
import functools
import io
import os
import re
import shlex
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import charset_normalizer

from symfx import codegen
from symfx.data.layout import ENCODINGS
from symfx.precision import Precision
from symfx.util import settings

GROUPS = (
    "blas", "cmodule", "dnn", "experimental", "gcc", "gpuarray", "lib", "nvcc", "profiling", "scan",
    "tensor", "traceback", "warn",
)  # fmt: skip

FIXED = {"cast_policy": "custom", "int_division": "int"}
"""The settings that would change results, each with the only value that symfx has."""


class TheanoConfig(SimpleNamespace):
    """Theano's settings, and the options of `install`.

    `floatX`, `device`, `force_device`, `mode` and `on_unused_input` have their effect. The others tuned
    what symfx lacks.
    """

    def __init__(self) -> None:
        super().__init__(
            optimizer="fast_run",
            linker="cvm",
            cxx="",
            profile=False,
            compute_test_value="off",
            exception_verbosity="low",
            openmp=False,
            allow_gc=True,
            warn_float64="ignore",
            **FIXED,
        )
        for group in GROUPS:
            setattr(self, group, SimpleNamespace())
        self.device = "cpu"
        self.force_device = False
        self.mode: Any = "Mode"
        self.on_unused_input = "raise"
        self.precision: Precision | None = None
        self.round_away = False

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED and value != FIXED[name]:
            raise NotImplementedError(f"symfx does not support {name}={value}, only {FIXED[name]}")
        super().__setattr__(name, value)

    @property
    def floatX(self) -> str:
        """The default float dtype. It is symfx's own setting."""
        return settings.config.floatX

    @floatX.setter
    def floatX(self, dtype: str) -> None:
        settings.config.floatX = dtype

    @property
    def target(self) -> str:
        """The name that symfx has for `device`. It is a ValueError if there is none."""
        if self.device in ("cpu", "numpy"):
            return self.device
        return _gpu(_number_of(self.device), self.force_device)

    def read(self, flags: str) -> None:
        """Take the settings from `.theanorc`, and then from the text of THEANO_FLAGS, which wins."""
        given = {"floatX": "float64"} | _from_files() | _from_flags(flags)
        for name, value in given.items():
            group, _, own = name.rpartition(".")
            holder = vars(self).setdefault(group, SimpleNamespace()) if group else self
            if isinstance(holder, SimpleNamespace):
                setattr(holder, own, {"True": True, "False": False}.get(value.title(), value))
        if self.device not in ("cpu", "numpy"):
            _number_of(self.device)  # This refuses an unknown device at once.

    @contextmanager
    def change_flags(self, args: Mapping[str, Any] = {}, **flags: Any) -> Iterator[None]:
        """Change some settings for the length of a block, or of each call of a decorated function."""
        flags = {**args, **flags}
        old = {name: getattr(self, name, None) for name in flags}
        try:
            for name, value in flags.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in old.items():
                setattr(self, name, value)


def _from_flags(flags: str) -> dict[str, str]:
    """The settings in a text such as "floatX=float32,device=cuda". A value may be in quotes."""
    items = shlex.shlex(flags, posix=True)
    items.whitespace, items.whitespace_split = ",", True
    pairs = (item.partition("=") for item in items)
    return {name.strip(): value.strip() for name, equals, value in pairs if equals}


def _from_files() -> dict[str, str]:
    """The settings in the files that THEANORC lists, by the names that flags have for them."""
    usual = os.pathsep.join(["~/.theanorc", *["~/.theanorc.txt"] * (os.name == "nt")])
    parser = configparser.RawConfigParser(strict=False, inline_comment_prefixes=("#", ";"))
    paths = [
        Path(path).expanduser() for path in os.environ.get("THEANORC", usual).split(os.pathsep)
    ]
    for path in filter(Path.is_file, paths):
        text = charset_normalizer.from_path(path, cp_isolation=ENCODINGS).best()
        if text is None:
            raise ValueError(f"{path}: it is not text in UTF-8, UTF-16 or Windows-1252")
        try:
            parser.read_file(io.StringIO(str(text), newline=None), str(path))
        except configparser.Error as error:
            raise ValueError(f"cannot read Theano's settings from {path}: {error}") from None
    found = {}
    for section in parser.sections():
        prefix = "" if section == "global" else f"{section}."
        for name, value in parser.items(section):  # The parser gives names in lower case.
            found[prefix + ("floatX" if name == "floatx" else name)] = value
    return found


def _number_of(device: str) -> int:
    """The number of the GPU that a name such as "cuda1" stands for."""
    if (match := re.fullmatch(r"(?:gpu|cuda)(\d*)", device)) is None:
        raise ValueError(f"device must be cpu, gpu or cuda, perhaps with a number, not {device!r}")
    return int(match[1] or 0)


_in_use: list[int] = []
"""The number of the GPU that this process has taken, once it has."""


@functools.cache
def _gpu(number: int, is_forced: bool) -> str:
    """Take a GPU. As in Theano, the CPU stands in for one that does not work, unless it `is_forced`."""
    if _in_use and _in_use != [number]:
        raise ValueError(f"this process runs on GPU {_in_use[0]}, and cannot use GPU {number} too")
    if number and not _in_use:  # symfx uses the first that is visible.
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        chosen = [str(number)] if visible is None else visible.split(",")[number : number + 1]
        os.environ["CUDA_VISIBLE_DEVICES"] = "".join(chosen)
    _in_use[:] = [number]
    try:
        return codegen.choose_device("cuda")
    except codegen.DeviceError as error:
        if is_forced:
            raise
        warnings.warn(f"GPU {number} was asked for, but the CPU is used: {error}", stacklevel=2)
        return "cpu"


# Programs and their pickles know the class by this name.
TheanoConfig.__name__ = TheanoConfig.__qualname__ = "Config"
Config = TheanoConfig

config = TheanoConfig()
