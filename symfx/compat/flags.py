"""The object that programs know as `theano.config`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from symfx.precision import Precision
from symfx.util import settings


class TheanoConfig(SimpleNamespace):
    """Theano's settings, and the options of `install`.

    `floatX`, `device` and `on_unused_input` have their effect. The others tuned what symfx lacks.
    """

    def __init__(self) -> None:
        super().__init__(
            mode="Mode",
            optimizer="fast_run",
            linker="cvm",
            cxx="",
            profile=False,
            compute_test_value="off",
            exception_verbosity="low",
            openmp=False,
            on_unused_input="raise",
            allow_gc=True,
            cast_policy="custom",
        )
        for group in ("blas", "dnn", "gcc", "lib", "nvcc", "scan", "traceback", "warn"):
            setattr(self, group, SimpleNamespace())
        self.device = "cpu"
        self.precision: Precision | None = None
        self.round_away = False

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
        if self.device not in ("cpu", "numpy", "gpu", "gpu0", "cuda", "cuda0"):
            raise ValueError(
                f"device must be cpu, gpu or cuda, not {self.device!r}; "
                "choose among GPUs with CUDA_VISIBLE_DEVICES"
            )
        return self.device if self.device in ("cpu", "numpy") else "cuda"

    def read(self, flags: str) -> None:
        """Take the settings from the text of THEANO_FLAGS, such as "floatX=float32,device=cuda"."""
        given = {}
        for item in flags.split(","):
            name, _, value = item.partition("=")
            given[name.strip()] = value.strip().strip("'\"")
        self.device = given.get("device", "cpu")
        self.on_unused_input = given.get("on_unused_input", "raise")
        _ = self.target  # This refuses an unknown device at once.
        self.floatX = given.get("floatX", "float64")

    @contextmanager
    def change_flags(self, **flags: Any) -> Iterator[None]:
        """Change some settings for the length of a block."""
        old = {name: getattr(self, name, None) for name in flags}
        try:
            for name, value in flags.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in old.items():
                setattr(self, name, value)


# Programs and their pickles know the class by this name.
TheanoConfig.__name__ = TheanoConfig.__qualname__ = "Config"
Config = TheanoConfig

config = TheanoConfig()
