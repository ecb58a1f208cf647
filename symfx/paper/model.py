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
FIRST_FILTER_NORM = 0.9


class Network:
    """`train(rows, rate, momentum)` takes a step, and `predict(rows)` gives classes.

    Training adds to `mistakes`, and to `sound_steps` unless the output holds NaN. Both stay on the
    device, so that no step has to wait for it. If it `divides`, the ranks of the MPI job share each batch.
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
        self.oddities, data = settings.oddities, feed.data
        ties = "all" if "pool-ties" in self.oddities else "first"
        layers = [replace(x, ties=ties) if isinstance(x, nn.ConvMaxout) else x for x in task.hidden]
        layers.append(nn.Softmax(data.classes))
        layers = [replace(x, dropout=task.dropout[i > 0]) for i, x in enumerate(layers)]
        self.model = model = nn.Sequential(data.inputs.shape[1:], layers, settings.seed)

        rows, rate, momentum = T.ivector("rows"), T.scalar("rate"), T.scalar("momentum")
        x, labels = feed.inputs[rows].astype("float32") / data.divisor, feed.labels[rows]
        y, inferred = self._outputs(x)
        error = y - T.eq(labels[:, None], T.arange(data.classes))
        divisor = data.classes if "class-gradient" in self.oddities else settings.batch
        grads = sx.grad(None, model.params, known_grads={y: error / divisor})
        rates = [
            rate * task.conv_rate if W.ndim == 4 else rate for W in model.weights for _ in "Wb"
        ]
        updates = optim.momentum(grads, model.params, rates, momentum)
        self.momenta = [v for v in updates if v not in model.params]
        for i, W in enumerate(model.weights):
            limit = FIRST_FILTER_NORM if (i, W.ndim) == (0, 4) else MAX_NORM
            updates[W] = self._max_norm(updates[W], limit)

        self.mistakes, self.sound_steps = sx.shared(0, "mistakes"), sx.shared(0, "sound_steps")
        updates[self.mistakes] = self.mistakes + T.sum(T.neq(T.argmax(y, axis=1), labels))
        updates[self.sound_steps] = self.sound_steps + ~T.isnan(T.sum(y))
        self.precision = precision
        options: dict[str, Any] = dict(precision=precision, device=device)
        options["parallel"] = [rows] if divides else None
        self.train = sx.function([rows, rate, momentum], [], updates, **options)
        self.predict = sx.function([rows], T.argmax(inferred, 1), **options)

    def _outputs(self, x: sx.Variable) -> tuple[sx.Variable, sx.Variable]:
        """In training, and in inference."""
        model, y, inferred = self.model, x, x
        late = "inference-scale" in self.oddities
        for i, (layer, W, b) in enumerate(
            zip(model.layers, model.weights, model.biases, strict=True)
        ):
            z = layer.linear(nn.dropout(y, layer.dropout, model.streams, rescale=not late), W, b)
            y = layer.activate(z)
            scaled = [p * (1 - layer.dropout) if late and i else p for p in (W, b)]
            inferred = layer.activate(layer.linear(inferred, *scaled))
        # The error of the rounded output goes straight to the softmax's input.
        return sx.straight_through(y, z), inferred

    def _max_norm(self, W: sx.Variable, limit: float) -> sx.Variable:
        axis = (1, 2, 3) if W.ndim == 4 and "filter-norm" not in self.oddities else 0
        if "norm-epsilon" not in self.oddities:
            return optim.max_norm(W, limit, axis)
        norm = T.sqrt(T.sum(T.sqr(W), axis, keepdims=True))
        return (W * T.minimum(norm, limit)) / (1e-7 + norm)

    @property
    def sites(self) -> list[sx.Site]:
        return list(self.precision.sites.values()) if self.precision else []

    def state_sha256(self) -> str:
        """A hash of the parameters, the momenta and the ranges. A zero's sign does not count."""
        digest = hashlib.sha256()
        for variable in (*self.model.params, *self.momenta):
            digest.update((variable.get_value() + 0).astype("<f4").tobytes())
        digest.update(repr(sorted((site.name, site.range) for site in self.sites)).encode())
        return digest.hexdigest()
