"""The paper's networks as ordinary graphs: no quantizer is placed by hand."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from typing import Any

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim
from symfx.paper.feed import Feed
from symfx.paper.tasks import Settings, Task

MAX_NORM = 1.9365
"""The limit on the norm of a unit's weights."""

FIRST_FILTER_NORM = 0.9
"""The limit in the first layer, if that is a convolution."""


class Network:
    """A task's maxout network, with its compiled functions.

    `train(rows, rate, momentum)` takes a step on those rows of the feed, and `predict(rows)` gives
    their classes. Training adds to `mistakes`, and to `sound_steps` unless the output holds NaN.
    Both stay on the device, so that no step has to wait for it. If the network `divides`, the ranks
    of the MPI job share each batch.
    """

    def __init__(
        self,
        task: Task,
        settings: Settings,
        feed: Feed,
        device: str,
        precision: sx.Precision | None,
        divides: bool = False,
    ) -> None:
        data = feed.data
        self.oddities = settings.oddities
        self.precision = precision
        model = nn.Sequential(
            data.inputs.shape[1:], self._layers(task, data.classes), settings.seed
        )
        self.model = model

        rows = T.ivector("rows")
        rate = T.scalar("rate")
        momentum = T.scalar("momentum")
        x = feed.inputs[rows].astype("float32") / data.divisor
        labels = feed.labels[rows]
        y, inferred = self._outputs(x)
        error = y - T.eq(labels[:, None], T.arange(data.classes))
        divisor = data.classes if "class-gradient" in self.oddities else settings.batch
        grads = sx.grad(None, model.params, known_grads={y: error / divisor})

        rates = []
        for W in model.weights:
            if W.ndim == 4:
                rates += [rate * task.conv_rate, rate * task.conv_rate]  # The second is the bias's.
            else:
                rates += [rate, rate]
        updates = optim.momentum(grads, model.params, rates, momentum)
        self.momenta = [state for state in updates if state not in model.params]
        for i, W in enumerate(model.weights):
            limit = FIRST_FILTER_NORM if i == 0 and W.ndim == 4 else MAX_NORM
            updates[W] = self._max_norm(updates[W], limit)

        self.mistakes = sx.shared(0, "mistakes")
        self.sound_steps = sx.shared(0, "sound_steps")
        updates[self.mistakes] = self.mistakes + T.sum(T.neq(T.argmax(y, axis=1), labels))
        updates[self.sound_steps] = self.sound_steps + ~T.isnan(T.sum(y))
        options: dict[str, Any] = dict(precision=precision, device=device)
        options["parallel"] = [rows] if divides else None
        self.train = sx.function([rows, rate, momentum], [], updates, **options)
        self.predict = sx.function([rows], T.argmax(inferred, 1), **options)

    def _layers(self, task: Task, classes: int) -> list[nn.Layer]:
        """The task's hidden layers and a softmax, each with the dropout of its inputs."""
        ties = "all" if "pool-ties" in self.oddities else "first"
        first_dropout, later_dropout = task.dropout
        layers: list[nn.Layer] = []
        for layer in (*task.hidden, nn.Softmax(classes)):
            if isinstance(layer, nn.ConvMaxout):
                layer = replace(layer, ties=ties)
            layers.append(replace(layer, dropout=later_dropout if layers else first_dropout))
        return layers

    def _outputs(self, x: sx.Variable) -> tuple[sx.Variable, sx.Variable]:
        """The network's output in training, with dropout, and its output in inference."""
        model = self.model
        scales_inference = "inference-scale" in self.oddities
        y = inferred = x
        layers = zip(model.layers, model.weights, model.biases, strict=True)
        for i, (layer, W, b) in enumerate(layers):
            dropped = nn.dropout(y, layer.dropout, model.streams, rescale=not scales_inference)
            z = layer.linear(dropped, W, b)
            y = layer.activate(z)
            if scales_inference and i > 0:
                kept = 1 - layer.dropout
                inferred = layer.activate(layer.linear(inferred, W * kept, b * kept))
            else:
                inferred = layer.activate(layer.linear(inferred, W, b))
        # The error of the rounded output goes straight to the softmax's input.
        return sx.straight_through(y, z), inferred

    def _max_norm(self, W: sx.Variable, limit: float) -> sx.Variable:
        """Scale weights down where their norm exceeds `limit`, with the original's oddities."""
        axis = (1, 2, 3) if W.ndim == 4 and "filter-norm" not in self.oddities else 0
        if "norm-epsilon" not in self.oddities:
            return optim.max_norm(W, limit, axis)
        norm = T.sqrt(T.sum(T.sqr(W), axis, keepdims=True))
        return (W * T.minimum(norm, limit)) / (1e-7 + norm)

    @property
    def sites(self) -> list[sx.Site]:
        """The places where values are rounded. In float32 there are none."""
        return list(self.precision.sites.values()) if self.precision else []

    def state_sha256(self) -> str:
        """A hash of the parameters, the momenta and the ranges. A zero's sign does not count."""
        digest = hashlib.sha256()
        for variable in (*self.model.params, *self.momenta):
            digest.update((variable.get_value() + 0).astype("<f4").tobytes())
        digest.update(repr(sorted((site.name, site.range) for site in self.sites)).encode())
        return digest.hexdigest()
