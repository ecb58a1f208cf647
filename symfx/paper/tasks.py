"""The paper's four tasks, and the settings of one run."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import symfx as sx
from symfx.data import DataError, Dataset
from symfx.formats import NAMES
from symfx.nn import ConvMaxout, Layer, Maxout

FORMATS = ("float32", "float16", "fixed", "dfxp")
"""The paper's."""
ODDITIES = {
    "class-gradient": "the output's gradient is divided by the classes, not by the batch",
    "filter-norm": "a convolution's norm limit runs across its filters, not within each",
    "norm-epsilon": "max-norm shrinks weights a little even within the limit",
    "inference-scale": "inference halves weights and biases after the first layer, for dropout",
    "epoch-interval": "the range interval starts again in each epoch, but the counters do not",
    "calibration-leak": "momenta and counters carry over from calibration",
    "pool-ties": "every maximum of a pooling window gets the whole gradient",
}
"""What the original program does that its paper would not lead one to expect."""


@dataclass(frozen=True)
class Task:
    data: str | None  # None for a user's table
    hidden: tuple[Layer, ...]  # a softmax follows
    batch: int
    epochs: int
    rate: float
    warming: int  # the momentum rises for one in this many epochs
    conv_rate: float = 1.0  # the factor on the convolutions' learning rate
    block: int | None = None  # shuffle blocks of this many batches, rather than examples
    dropout: tuple[float, float] = 0.2, 0.5  # of the first layer's inputs, and of the others'


def _conv(maps: int, pieces: int, size: int, pad: int, pool: int) -> Layer:
    return ConvMaxout(maps, pieces, size, pad, pool, pool_stride=2)


_DENSE = Maxout(240, 5), Maxout(240, 5)
_DIGITS = _conv(48, 2, 8, 0, 4), _conv(48, 2, 8, 3, 4), _conv(24, 4, 5, 3, 2)
_PHOTOS = _conv(64, 2, 5, 2, 3), _conv(128, 2, 5, 2, 3), _conv(128, 2, 5, 2, 3), Maxout(400, 5)
TASKS = {
    "pi_mnist": Task("mnist", _DENSE, batch=100, epochs=800, rate=0.05, warming=4),
    "mnist": Task("mnist", _DIGITS, batch=128, epochs=800, rate=0.02, warming=4),
    "cifar10": Task("cifar10", _PHOTOS, 128, 400, 0.02, warming=2, conv_rate=0.2),
    "svhn": Task("svhn", _PHOTOS, 128, 200, 0.05, warming=2, conv_rate=0.2, block=79),
    # A table may have few columns, none of which can be spared.
    "table": Task(None, _DENSE, batch=100, epochs=40, rate=0.1, warming=4, dropout=(0.0, 0.5)),
}
_ANY = "quantize_inputs", "rounding", "placement", "accumulator"
_FIXED = *_ANY, "bits", "storage_bits", "initial_range", "exact"
OPTIONS = {
    **dict.fromkeys(NAMES, _ANY),
    "float32": (),
    "fixed": _FIXED,
    "dfxp": (*_FIXED, "interval", "max_overflow", "calibration_epochs"),
}
"""The settings that each format uses."""


def accumulator_named(text: str) -> sx.Accumulator | sx.Float:
    """From a number of bits, as in "20" or "20,wrap", or from a float's name."""
    bits, _, overflow = text.partition(",")
    if not bits.isdecimal():
        return sx.float_format(text)
    return sx.Accumulator(int(bits), overflow or "saturate")


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result, but the data. Widths count the sign."""

    task: str
    format: str
    epochs: int
    seed: int
    batch: int
    rate: float
    oddities: tuple[str, ...]
    bits: int = 0
    storage_bits: int = 0
    initial_range: int = 0
    interval: int = 0
    max_overflow: float = 0.0
    calibration_epochs: int = 0
    quantize_inputs: bool = False
    exact: bool = False
    rounding: str | None = None
    placement: str | None = None
    accumulator: str | None = None

    def used(self) -> dict[str, Any]:
        unused = set(OPTIONS["dfxp"]).difference(OPTIONS[self.format])
        return {name: value for name, value in asdict(self).items() if name not in unused}

    def describe(self) -> str:
        if not self.bits:
            return self.format
        widths = f"{self.bits} bits, {self.storage_bits} to store"
        return f"{self.format} ({widths}, range {self.initial_range})"

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `Precision` that are not formats."""
        accumulator = sx.Accumulator(None) if self.exact else None
        return {
            "placement": self.placement,
            "accumulator": accumulator_named(self.accumulator) if self.accumulator else accumulator,
            "seed": self.seed,
        }

    def precision(self) -> sx.Precision | None:
        if self.format == "float32":
            return None
        compute = self.number_format(self.bits)
        inputs = compute if self.quantize_inputs else None
        if isinstance(compute, (sx.Binary, sx.Ternary)):  # as in BinaryConnect
            return sx.Precision(None, None, inputs, weights=sx.Scaled(compute), **self.options)
        masters = not self.bits or self.placement == "operands"
        storage = "default" if masters else self.number_format(self.storage_bits)
        return sx.Precision(compute, storage, inputs, **self.options)

    def number_format(self, bits: int) -> sx.Format:
        rounding, range = self.rounding or "away", self.initial_range
        if self.format == "dfxp":
            return sx.DynamicFixed(bits, range, self.max_overflow, None, rounding)
        if self.format == "fixed":
            return sx.Fixed(bits, bits - 1 - range, rounding=rounding, symmetric=True)
        return sx.number_format(self.format, self.rounding)


def settings_for(task: str, format: str, data: Dataset, chosen: dict[str, Any]) -> Settings:
    """The paper's settings, with the `chosen` ones in their place where the format uses them."""
    base, own = TASKS[task], TASKS[task].data is None
    batch = chosen.get(
        "batch", min(base.batch, max(1, len(data.train) // 10)) if own else base.batch
    )
    if batch > len(data.train):
        raise DataError(
            f"there are {len(data.train)} training examples, less than a batch of {batch}"
        )
    bits = chosen.get("bits", 10 if format == "dfxp" else 20)
    values = (
        {
            "epochs": base.epochs,
            "seed": 1234,
            "rate": base.rate,
            "bits": bits,
            "storage_bits": min(bits + 2, 32) if format == "dfxp" else bits,
            "initial_range": 5,
            "interval": max(1, min(100, len(data.train) // batch // 3)),  # so that small sets adapt
            "max_overflow": 1e-4,
            "calibration_epochs": 2,
            "quantize_inputs": chosen.get("exact") or chosen.get("accumulator", "")[:1].isdigit(),
            "exact": False,
            **dict.fromkeys(("rounding", "placement", "accumulator")),
        }
        | chosen
    )
    oddities = () if own else tuple(x for x in ODDITIES if x not in chosen.get("without", ()))
    used = {name: values[name] for name in ("epochs", "seed", "rate", *OPTIONS[format])}
    return Settings(task, format, batch=batch, oddities=oddities, **used)
