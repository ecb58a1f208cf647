"""A training step of a transformer block and of a ResNet block, against torch.compile.

python benchmarks/networks.py [--device cuda] [--network transformer] [--format fp8] [--profile]
"""

import argparse
import functools
import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F

import symfx as sx
import symfx.tensor as T
from symfx import optim


def by_recipe(name):
    """As in Transformer Engine, attention multiplies in bfloat16."""
    return sx.Precision(sx.recipe(name), attention=sx.recipe("bfloat16"))


FORMATS = {
    "float32": lambda: None,
    **{name: functools.partial(by_recipe, name) for name in ("fp8", "mxfp8", "nvfp4", "int8")},
    "dfxp": lambda: sx.Precision(sx.DynamicFixed(10), sx.DynamicFixed(12), sx.DynamicFixed(10)),
}


def draw(rng, deviation, *shape):
    return np.float32(rng.normal(0, deviation, shape))


class Transformer:
    """One block with a vocabulary of 8,192, trained by Adam with clipping by the global norm."""

    LENGTH, WIDTH, HEADS, WORDS = 512, 768, 12, 8192
    RATE = 1e-3

    def __init__(self, shrink):
        rng = np.random.default_rng(0)
        width, words = self.WIDTH, self.WORDS
        shapes = {"tokens": (words, width), "places": (self.LENGTH, width)}
        shapes |= dict.fromkeys(["q", "k", "v", "o"], (width, width))
        shapes |= {"up": (width, 4 * width), "down": (4 * width, width), "head": (width, words)}
        self.weights = {name: draw(rng, 0.02, *shape) for name, shape in shapes.items()}
        self.weights |= {f"gain{i}": np.ones(width, "float32") for i in range(3)}
        self.batch = rng.integers(words, size=(2, 16 // shrink, self.LENGTH))

    def by_head(self, h):
        return h.reshape((-1, self.LENGTH, self.HEADS, self.WIDTH // self.HEADS)).swapaxes(1, 2)

    def in_symfx(self, w, x, y):
        def normalised(h, gain):
            return gain * h / T.sqrt(T.mean(h * h, axis=-1, keepdims=True) + 1e-5)

        h = w["tokens"][x] + w["places"]
        inputs = normalised(h, w["gain0"])
        q, k, v = (self.by_head(inputs @ w[name]) for name in "qkv")
        scores = q @ k.swapaxes(2, 3) * (self.WIDTH // self.HEADS) ** -0.5
        place = T.arange(self.LENGTH)
        attention = T.nnet.softmax(T.switch(place[:, None] >= place, scores, -1e9))
        h += (attention @ v).swapaxes(1, 2).reshape(h.shape) @ w["o"]
        h += T.nnet.relu(normalised(h, w["gain1"]) @ w["up"]) @ w["down"]
        logits = (normalised(h, w["gain2"]) @ w["head"]).reshape((-1, self.WORDS))
        loss = T.nnet.categorical_crossentropy(T.nnet.softmax(logits), y.flatten()).mean()

        params = list(w.values())
        grads = sx.grad(loss, params)
        norm = T.sqrt(sum(T.sum(g * g) for g in grads))
        clipped = [g * T.minimum(1, 1 / (norm + 1e-6)) for g in grads]
        return loss, optim.adam(clipped, params, self.RATE)

    def loss_in_torch(self, w, x, y):
        def normalised(h, gain):
            return F.rms_norm(h, (self.WIDTH,), gain, 1e-5)

        h = F.embedding(x, w["tokens"]) + w["places"]
        inputs = normalised(h, w["gain0"])
        q, k, v = (self.by_head(inputs @ w[name]) for name in "qkv")
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + attended.swapaxes(1, 2).reshape(h.shape) @ w["o"]
        h = h + F.relu(normalised(h, w["gain1"]) @ w["up"]) @ w["down"]
        logits = (normalised(h, w["gain2"]) @ w["head"]).reshape(-1, self.WORDS)
        return F.cross_entropy(logits, y.flatten())

    def update_in_torch(self, params):
        adam = torch.optim.Adam(params, self.RATE, fused=True)

        def update():
            torch.nn.utils.clip_grad_norm_(params, 1.0)
            adam.step()

        return update


class ResNet:
    """One residual block on 128 x 64 x 32 x 32, with batch norm and a head, trained with momentum."""

    CHANNELS = 64
    RATE = 0.1

    def __init__(self, shrink):
        rng = np.random.default_rng(0)
        n, rows = self.CHANNELS, 128 // shrink
        self.weights = {"head": draw(rng, 0.1, n, 10)}
        for i in range(2):
            self.weights[f"filters{i}"] = draw(rng, 0.05, n, n, 3, 3)
            self.weights[f"gain{i}"] = np.ones(n, "float32")
            self.weights[f"shift{i}"] = np.zeros(n, "float32")
        self.batch = draw(rng, 1, rows, n, 32, 32), rng.integers(10, size=rows)

    def in_symfx(self, w, x, y):
        def layer(h, i):
            z = T.nnet.conv2d(h, w[f"filters{i}"], border_mode=1, filter_flip=False)
            gain, shift = w[f"gain{i}"], w[f"shift{i}"]
            return T.nnet.bn.batch_normalization_train(z, gain, shift, "spatial", 1e-5)[0]

        h = T.nnet.relu(x + layer(T.nnet.relu(layer(x, 0)), 1))
        p = T.nnet.softmax(h.mean((2, 3)) @ w["head"])
        loss = T.nnet.categorical_crossentropy(p, y).mean()
        return loss, optim.momentum(loss, list(w.values()), self.RATE)

    def loss_in_torch(self, w, x, y):
        def layer(h, i):
            z = F.conv2d(h, w[f"filters{i}"], padding=1)
            return F.batch_norm(z, None, None, w[f"gain{i}"], w[f"shift{i}"], training=True)

        h = F.relu(x + layer(F.relu(layer(x, 0)), 1))
        return F.cross_entropy(h.mean((2, 3)) @ w["head"], y)

    def update_in_torch(self, params):
        return torch.optim.SGD(params, self.RATE, momentum=0.9, fused=True).step


NETWORKS = {"transformer": Transformer, "resnet": ResNet}


def symfx_function(network, number_format, device):
    """The step returns its loss. As in PyTorch's step, the batch is on the device already."""
    weights = {name: sx.shared(value, name) for name, value in network.weights.items()}
    batch = [T.TensorType(array.dtype, array.shape)() for array in network.batch]
    givens = {x: sx.shared(array) for x, array in zip(batch, network.batch, strict=True)}
    loss, updates = network.in_symfx(weights, *batch)
    return sx.function([], loss, updates, givens, FORMATS[number_format](), device)


def symfx_step(network, number_format, device):
    step = symfx_function(network, number_format, device)
    if number_format == "dfxp":
        with step.precision.calibrating():
            step()
    return step


def torch_step(network, dtype, device):
    """In bfloat16, autocast keeps the parameters in float32. float32 does not use TF32."""
    torch.backends.cudnn.allow_tf32 = False
    weights = {
        name: torch.tensor(value, device=device, requires_grad=True)
        for name, value in network.weights.items()
    }
    batch = [torch.tensor(array, device=device) for array in network.batch]
    update = network.update_in_torch(list(weights.values()))
    loss_of = torch.compile(network.loss_in_torch)

    def step():
        for weight in weights.values():
            weight.grad = None
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            loss = loss_of(weights, *batch)
        loss.backward()
        update()
        return loss.item()

    return step


def median_seconds(steps, turns):
    """Each contestant's median, from turns in one run. A step waits for its loss."""
    times = {name: [] for name in steps}
    for _ in range(turns):
        for name, step in steps.items():
            step()
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own) for name, own in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--network", choices=NETWORKS, nargs="+", default=NETWORKS)
    parser.add_argument("--format", choices=FORMATS, nargs="+", default=FORMATS)
    parser.add_argument("--shrink", type=int, choices=[1, 2, 4, 8, 16], default=1, help="the batch")
    parser.add_argument("--turns", type=int, default=11)
    parser.add_argument("--profile", action="store_true", help="print symfx's profiles too")
    args = parser.parse_args()

    print("| Network | Format | symfx | torch.compile in float32 | Ratio | In bfloat16 | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for name in args.network:
        network = NETWORKS[name](args.shrink)
        own = {format_: symfx_step(network, format_, args.device) for format_ in args.format}
        peers = {
            f"torch {dtype}": torch_step(network, dtype, args.device)
            for dtype in ("float32", "bfloat16")
        }
        steps = own | peers
        losses = {key: [float(step()) for _ in range(3)] for key, step in steps.items()}
        for key in own:  # All train the same network, so a wrong kernel shows here.
            tolerance = 1e-3 if key == "float32" else 0.1
            np.testing.assert_allclose(losses[key], losses["torch float32"], tolerance, err_msg=key)

        times = median_seconds(steps, args.turns)
        for key, step in own.items():
            cells = [
                f"{times[peer] * 1e3:.3g} ms | {times[peer] / times[key]:.2f}" for peer in peers
            ]
            print(
                f"| {name} | {key} | {times[key] * 1e3:.3g} ms | {' | '.join(cells)} |", flush=True
            )
            if args.profile:
                print(step.profile(), flush=True)


if __name__ == "__main__":
    main()
