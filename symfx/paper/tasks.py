"""The paper's four tasks, and the settings of one run."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import symfx as sx
from symfx.data import DataError, Dataset
from symfx.formats import NAMES
from symfx.nn import ConvMaxout, Layer, Maxout
from symfx.precision.spellings import accumulator_named, recipe_named

FORMATS = ("float32", "float16", "fixed", "dfxp")
"""The formats that the paper compares."""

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
    """A network, and how the paper trains it."""

    data: str | None
    """The name of the data set, or None for a user's table."""

    hidden: tuple[Layer, ...]
    """The hidden layers. A softmax follows them."""

    batch: int
    """The number of examples in a step."""

    epochs: int
    """The number of epochs."""

    rate: float
    """The first learning rate."""

    warming: int
    """The momentum rises during the first `epochs // warming` epochs."""

    conv_rate: float = 1.0
    """The factor on the convolutions' learning rate."""

    block: int | None = None
    """If it is given, blocks of this many batches are shuffled, rather than examples."""

    dropout: tuple[float, float] = 0.2, 0.5
    """The dropout of the first layer's inputs, and that of the other layers' inputs."""


def _conv(maps: int, pieces: int, size: int, pad: int, pool: int) -> Layer:
    return ConvMaxout(maps, pieces, size, pad, pool, pool_stride=2)


_DENSE = Maxout(240, 5), Maxout(240, 5)
_DIGITS = _conv(48, 2, 8, 0, 4), _conv(48, 2, 8, 3, 4), _conv(24, 4, 5, 3, 2)
_PHOTOS = _conv(64, 2, 5, 2, 3), _conv(128, 2, 5, 2, 3), _conv(128, 2, 5, 2, 3), Maxout(400, 5)
TASKS = {
    "pi_mnist": Task("mnist", _DENSE, batch=100, epochs=800, rate=0.05, warming=4),
    "mnist": Task("mnist", _DIGITS, batch=128, epochs=800, rate=0.02, warming=4),
    "cifar10": Task("cifar10", _PHOTOS, batch=128, epochs=400, rate=0.02, warming=2, conv_rate=0.2),
    "svhn": Task(
        "svhn", _PHOTOS, batch=128, epochs=200, rate=0.05, warming=2, conv_rate=0.2, block=79
    ),
    # A table may have few columns, none of which can be spared.
    "table": Task(None, _DENSE, batch=100, epochs=40, rate=0.1, warming=4, dropout=(0.0, 0.5)),
}
"""The paper's four tasks, and "table" for a user's own data."""

_COMMON_OPTIONS = "quantize_inputs", "rounding", "placement", "accumulator"
_FIXED_POINT_OPTIONS = *_COMMON_OPTIONS, "bits", "storage_bits", "initial_range", "exact"
OPTIONS = {
    **dict.fromkeys(NAMES, _COMMON_OPTIONS),
    "float32": (),
    "fixed": _FIXED_POINT_OPTIONS,
    "dfxp": (*_FIXED_POINT_OPTIONS, "interval", "max_overflow", "calibration_epochs"),
}
"""The settings that each format uses."""


def options_of(format: str) -> tuple[str, ...]:
    """The settings that a format uses. The format "recipe" stands for a recipe, and uses no other."""
    return ("recipe",) if format == "recipe" else OPTIONS[format]


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result, but the data. Widths count the sign."""

    task: str
    """A key of `TASKS`."""

    format: str
    """A key of `OPTIONS` or "recipe", which says which of the later fields apply."""

    epochs: int
    """The number of epochs, without those of calibration."""

    seed: int
    """The seed of the weights, the dropout masks, the order of examples and stochastic rounding."""

    batch: int
    """The number of examples in a step."""

    rate: float
    """The first learning rate."""

    oddities: tuple[str, ...]
    """The keys of `ODDITIES` that the run reproduces."""

    bits: int = 0
    """The width of fixed-point values in the propagations, or 0 in other formats."""

    storage_bits: int = 0
    """The width of stored fixed-point parameters."""

    initial_range: int = 0
    """Fixed-point values lie below 2 to this power, until dynamic fixed point moves their range."""

    interval: int = 0
    """The number of steps between range updates, or 0 for none."""

    max_overflow: float = 0.0
    """The share of values that may overflow before a range grows."""

    calibration_epochs: int = 0
    """The number of epochs that find the first ranges."""

    quantize_inputs: bool = False
    """Whether the data is rounded too."""

    exact: bool = False
    """Whether products are summed exactly, so that every device gives the same bits."""

    rounding: str | None = None
    """The rounding mode, or None for the default."""

    placement: str | None = None
    """Whether "values" or only "operands" are rounded, or None for the default."""

    accumulator: str | None = None
    """The accumulator, as `accumulator_named` reads it, or None for the default."""

    recipe: str | None = None
    """The recipe, as `recipe_named` reads it."""

    def identity(self) -> dict[str, Any]:
        """All the settings by name. Without a recipe they are those of release 0.1.0, whose runs resume."""
        return {name: value for name, value in asdict(self).items() if name != "recipe" or value}

    @property
    def label(self) -> str:
        """The start of the name of a run's folder."""
        widths = f"-{self.bits}-{self.storage_bits}" if self.bits else ""
        return (self.recipe or self.format).replace("/", "-") + widths

    def used(self) -> dict[str, Any]:
        """The settings by name, without those that mean nothing in this format."""
        unused = set(OPTIONS["dfxp"]).difference(options_of(self.format))
        return {name: value for name, value in self.identity().items() if name not in unused}

    def describe(self) -> str:
        """The format and its widths, in words."""
        if not self.bits:
            return self.recipe or self.format
        widths = f"{self.bits} bits, {self.storage_bits} to store"
        return f"{self.format} ({widths}, range {self.initial_range})"

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `Precision` that are not formats."""
        accumulator = None
        if self.accumulator:
            accumulator = accumulator_named(self.accumulator)
        elif self.exact:
            accumulator = sx.Accumulator(None)
        return {"placement": self.placement, "accumulator": accumulator, "seed": self.seed}

    def precision(self) -> sx.Precision | None:
        """A new `Precision` for these settings, or None in float32."""
        if self.format == "float32":
            return None
        if self.recipe:
            return sx.Precision(recipe_named(self.recipe), seed=self.seed)
        compute = self.number_format(self.bits)
        inputs = compute if self.quantize_inputs else None
        if isinstance(compute, (sx.Binary, sx.Ternary)):
            # As in BinaryConnect, the weights take the format, and activations stay floats.
            return sx.Precision(None, None, inputs, weights=sx.Scaled(compute), **self.options)
        if self.bits and self.placement != "operands":
            storage = self.number_format(self.storage_bits)
            return sx.Precision(compute, storage, inputs, **self.options)
        return sx.Precision(compute, "default", inputs, **self.options)

    def number_format(self, bits: int) -> sx.Format:
        """The run's format at this width. Only fixed point takes notice of the width."""
        rounding = self.rounding or "away"
        if self.format == "dfxp":
            return sx.DynamicFixed(bits, self.initial_range, self.max_overflow, None, rounding)
        if self.format == "fixed":
            frac_bits = bits - 1 - self.initial_range
            return sx.Fixed(bits, frac_bits, rounding=rounding, symmetric=True)
        return sx.number_format(self.format, self.rounding)


def settings_for(task: str, format: str, data: Dataset, chosen: dict[str, Any]) -> Settings:
    """The paper's settings, with the `chosen` ones in their place where the format uses them."""
    base = TASKS[task]
    examples = len(data.train)
    if base.data is None:  # A user's table may be small, and has no original to match.
        usual_batch = min(base.batch, max(1, examples // 10))
        oddities: tuple[str, ...] = ()
    else:
        usual_batch = base.batch
        oddities = tuple(name for name in ODDITIES if name not in chosen.get("without", ()))
    batch = chosen.get("batch", usual_batch)
    if batch > examples:
        raise DataError(f"there are {examples} training examples, less than a batch of {batch}")
    bits = chosen.get("bits", 10 if format == "dfxp" else 20)
    # Integer accumulators and tensor cores cannot take raw data.
    first_register = chosen.get("accumulator", "float").partition("/")[0]
    needs_rounded_inputs = "float" not in first_register
    defaults = {
        "epochs": base.epochs,
        "seed": 1234,
        "rate": base.rate,
        "bits": bits,
        "storage_bits": min(bits + 2, 32) if format == "dfxp" else bits,
        "initial_range": 5,
        # A small data set gets about three range updates in an epoch, so that its ranges adapt.
        "interval": max(1, min(100, examples // batch // 3)),
        "max_overflow": 1e-4,
        "calibration_epochs": 2,
        "quantize_inputs": chosen.get("exact") or needs_rounded_inputs,
        "exact": False,
        "rounding": None,
        "placement": None,
        "accumulator": None,
    }
    values = defaults | chosen
    used = {name: values[name] for name in ("epochs", "seed", "rate", *options_of(format))}
    return Settings(task, format, batch=batch, oddities=oddities, **used)
