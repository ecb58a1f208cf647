"""The networks that the self-test trains. They are small unless the device is as fast as a GPU."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import symfx as sx
import symfx.tensor as T
from symfx import data, nn, optim
from symfx.gpt.model import Gpt
from symfx.inspection.profile import product_rate
from symfx.paper.feed import Feed
from symfx.paper.model import Network
from symfx.paper.tasks import TASKS, Task, settings_for
from symfx.util.dtypes import Array

FAST = 1e12
"""The float32 multiply-adds in a second from which a device gets the full sizes."""
ROUND_SECONDS = 0.05
"""For about how long steps are queued, before the host waits for them."""
RATE, MOMENTUM = 0.05, 0.5


class TrainingStep(NamedTuple):
    """A function without outputs, its arguments, and a parameter that it updates."""

    description: str
    train: sx.Function
    arguments: Sequence[Any]
    parameter: sx.SharedVariable

    def seconds(self, count: int) -> float:
        """The time that each of so many steps takes."""
        start = time.perf_counter()
        for _ in range(count):
            self.train(*self.arguments)
        self.parameter.get_value()
        return (time.perf_counter() - start) / count


def _paper_network(name: str, task: Task, device: str, **chosen: Any) -> Network:
    sample = data.load("mnist", data.SAMPLE)
    chosen |= {"quantize_inputs": True, "initial_range": 1, "batch": task.batch}
    settings = settings_for(name, "dfxp", sample, chosen)
    return Network(task, settings, Feed(sample, task.batch, None), device, settings.precision())


def _exact_hash(device: str) -> str:
    """The hash of a narrow maxout network's state, after three exact steps."""
    task = replace(TASKS["pi_mnist"], hidden=(nn.Maxout(12, 5),))
    network = _paper_network("pi_mnist", task, device, exact=True)
    for rows in np.arange(3 * task.batch).reshape(3, -1):
        network.train(rows, RATE, MOMENTUM)
    return network.state_sha256()


def compare_hashes(device: str) -> dict[str, Any]:
    """Train exactly on a device and on the CPU; or if that is the CPU, on it and with NumPy."""
    other = "numpy" if device == "cpu" else "cpu"
    hashes = {own: _exact_hash(own) for own in (device, other)}
    summary = ", ".join(f"{own} {digest[:16]}" for own, digest in hashes.items())
    return {"passed": hashes[device] == hashes[other], "summary": summary, "hashes": hashes}


def _of_the_paper(name: str, device: str, is_full: bool) -> TrainingStep:
    task = TASKS[name] if is_full else replace(TASKS[name], batch=4)
    network = _paper_network(name, task, device)
    arguments = np.arange(task.batch, dtype="int32"), RATE, MOMENTUM
    description = f"dfxp, batch {task.batch}"
    return TrainingStep(description, network.train, arguments, network.model.biases[-1])


def _on_the_device(*batch: Array) -> dict[sx.Variable, sx.Variable]:
    """An input for each array, and as its given, a shared variable that holds the array."""
    return {T.TensorType(array.dtype, array.shape)(): sx.shared(array) for array in batch}


def _gpt(device: str, is_full: bool) -> TrainingStep:
    batch, length, width, words = (16, 512, 768, 8192) if is_full else (2, 32, 64, 128)
    model = Gpt(words, seed=0, width=width, heads=width // 64, blocks=1)
    givens = _on_the_device(*np.random.default_rng(0).integers(words, size=(2, batch, length)))
    tokens, targets = givens
    loss = nn.softmax_cross_entropy(model(tokens), targets).mean()
    precision = sx.Precision(sx.recipe("fp8"), attention=sx.recipe("bfloat16"))
    train = sx.function([], [], optim.adam(loss, model.params), givens, precision, device)
    return TrainingStep(f"fp8, {batch} x {length} x {width}", train, (), model.norm.gain)


def _resnet(device: str, is_full: bool) -> TrainingStep:
    shape = (128, 64, 32, 32) if is_full else (4, 16, 8, 8)
    batch, channels, _, _ = shape
    rng = np.random.default_rng(0)
    givens = _on_the_device(rng.standard_normal(shape, "float32"), rng.integers(10, size=batch))
    images, labels = givens
    convs = [nn.Conv2d(f"conv{i}", channels, channels, 3, rng, pad=1, bias=False) for i in (0, 1)]
    norms = [nn.BatchNorm(f"norm{i}", channels) for i in (0, 1)]
    head = nn.Linear("head", channels, 10, rng)
    hidden = T.nnet.relu(norms[0](convs[0](images), training=True))
    features = T.nnet.relu(images + norms[1](convs[1](hidden), training=True)).mean((2, 3))
    loss = nn.softmax_cross_entropy(head(features), labels).mean()
    params = [x for module in (*convs, *norms, head) for x in module.params]
    updates = optim.momentum(loss, params, RATE) | norms[0].updates | norms[1].updates
    train = sx.function([], [], updates, givens, sx.Precision(sx.recipe("int8")), device)
    return TrainingStep(f"int8, {' x '.join(map(str, shape))}", train, (), head.W)


Build = Callable[[str, bool], TrainingStep]

WORKLOADS: dict[str, Build] = {
    "pi_mnist": functools.partial(_of_the_paper, "pi_mnist"),
    "mnist_conv": functools.partial(_of_the_paper, "mnist"),
    "gpt": _gpt,
    "resnet": _resnet,
}


def timed(build: Build, device: str) -> dict[str, Any]:
    """Time a network's step. It passes if the parameters are still finite."""
    step = build(device, product_rate(device, "float32") >= FAST)
    step.seconds(1)  # This compiles.
    count = max(1, round(ROUND_SECONDS / step.seconds(1)))
    seconds = statistics.median(step.seconds(count) for _ in range(3))
    profile = step.train.profile(*step.arguments)
    least = sum(kernel.least_seconds for kernel in profile.kernels)
    rates = ", ".join(f"{name} {rate / 1e9:,.1f}" for name, rate in profile.ceilings.items())
    is_finite = bool(np.isfinite(step.parameter.get_value()).all())
    summary = f"{step.description}: {seconds * 1e6:,.0f} us, {least / seconds:.0%} of the ceilings"
    return {
        "passed": is_finite,
        "summary": f"{summary} ({rates} billion a second)" + ("" if is_finite else "; not finite"),
        "description": step.description,
        "seconds": seconds,
        "least_seconds": least,
        "ceilings": profile.ceilings,
    }
