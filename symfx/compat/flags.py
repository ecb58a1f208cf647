"""`theano.config`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from symfx.precision import Precision
from symfx.util import settings


class Config(SimpleNamespace):
    """`floatX` and `device` have their effect. Theano's other settings tuned what symfx lacks."""

    def __init__(self) -> None:
        super().__init__(mode="Mode", optimizer="fast_run", linker="cvm", cxx="", profile=False)
        vars(self).update(compute_test_value="off", exception_verbosity="low", openmp=False)
        vars(self).update(on_unused_input="raise", allow_gc=True, cast_policy="custom")
        for group in ("blas", "dnn", "gcc", "lib", "nvcc", "scan", "traceback", "warn"):
            setattr(self, group, SimpleNamespace())
        self.device = "cpu"
        self.precision: Precision | None = None
        self.round_away = False

    @property
    def floatX(self) -> str:
        return settings.config.floatX

    @floatX.setter
    def floatX(self, dtype: str) -> None:
        settings.config.floatX = dtype

    @property
    def target(self) -> str:
        """symfx's name for `device`."""
        if self.device not in ("cpu", "numpy", "gpu", "gpu0", "cuda", "cuda0"):
            raise ValueError(
                f"device must be cpu, gpu or cuda, not {self.device!r}; "
                "choose among GPUs with CUDA_VISIBLE_DEVICES"
            )
        return self.device if self.device in ("cpu", "numpy") else "cuda"

    def read(self, flags: str) -> None:
        """Take in THEANO_FLAGS."""
        pairs = (item.partition("=") for item in flags.split(","))
        given = {name.strip(): value.strip().strip("'\"") for name, _, value in pairs}
        self.device = given.get("device", "cpu")
        self.on_unused_input = given.get("on_unused_input", "raise")
        _ = self.target
        self.floatX = given.get("floatX", "float64")

    @contextmanager
    def change_flags(self, **flags: Any) -> Iterator[None]:
        old = {name: getattr(self, name, None) for name in flags}
        try:
            for name, value in flags.items():
                setattr(self, name, value)
            yield
        finally:
            for name, value in old.items():
                setattr(self, name, value)


config = Config()
