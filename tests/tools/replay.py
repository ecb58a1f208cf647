"""Replay a trace of the paper's program with the public interface and the automatic pass.

python tests/replay.py IN.npz OUT.npz --device cpu|cuda|numpy
"""

import argparse
import json
from contextlib import nullcontext
from itertools import groupby

import numpy as np

import symfx as sx
import symfx.tensor as T

SITES = {
    "z": "W{}.preactivation",
    "y": "W{}.activation",
    "w": "W{}.weight",
    "b": "b{}.bias",
    "dEdy": "W{}.activation.grad",
    "dEdz": "W{}.preactivation.grad",
    "dEdw": "W{}.weight.grad",
    "dEdb": "b{}.bias.grad",
    "update_w": "W{}.momentum",
    "update_b": "b{}.momentum",
}


def load(path):
    with np.load(path) as data:
        trace = dict(data)
    trace["config"] = json.loads(trace["config"].tobytes())
    return trace


def precision_for(config):
    """The trace's widths leave the sign out."""
    kind, start = config["format"], config["initial_range"]
    widths = config["comp_bits"], config["update_bits"]
    if kind == "FLP":
        return None
    if kind == "HFLP":
        return sx.Precision(sx.float_format("float16"))
    if kind == "FXP":
        return sx.Precision(
            *(sx.Fixed(b + 1, b - start, rounding="away", symmetric=True) for b in widths)
        )
    return sx.Precision(
        *(sx.DynamicFixed(b + 1, start, config["max_overflow"], None) for b in widths)
    )


def apply(layer, x, W, b):
    if layer["kind"] == "conv":
        images = x.reshape((x.shape[0], *layer["in_shape"]))
        z = T.nnet.conv2d(images, W, border_mode=layer["pad"], filter_flip=False)
        pooled = T.signal.pool.pool_2d(z, layer["pool"], stride=layer["pool_stride"])
        return T.nnet.maxout(pooled + b[:, None, None], layer["n_pieces"], axis=1).flatten(2)
    z = T.dot(x, W) + b
    if layer["kind"] == "softmax":
        return sx.straight_through(T.nnet.softmax(z), z)
    if layer["kind"] == "maxout":
        return T.nnet.maxout(z, layer["n_pieces"])
    raise ValueError(f"cannot replay a layer of kind {layer['kind']!r}")


class Network:
    def __init__(self, trace, device):
        self.config = trace["config"]
        layers = self.config["layers"]
        x, t, lr, mu = T.matrix("x"), T.matrix("t"), T.scalar("lr"), T.scalar("mu")
        masks = [T.matrix(f"mask{i}") for i in range(len(layers))]
        self.state, self.parameters = {}, []
        y = inferred = x
        for i, layer in enumerate(layers):
            W, b = (sx.shared(trace[f"{p}0_{i}"], name=f"{p}{i}") for p in "Wb")
            self.parameters += [W, b]
            y = apply(layer, y * masks[i], W, b)
            inferred = apply(layer, inferred, W * layer["scale"], b * layer["scale"])

        grads = sx.grad(None, self.parameters, known_grads={y: (y - t) / t.shape[1]})
        updates = []
        for n, (p, g) in enumerate(zip(self.parameters, grads, strict=True)):
            letter, layer = "Wb"[n % 2], layers[n // 2]
            v = sx.shared(np.zeros_like(p.get_value()), name=f"v{p.name}")
            self.state |= {f"{letter}_{n // 2}": p, f"v{letter}_{n // 2}": v}
            step = mu * v - (lr * layer[f"{letter.lower()}_lr_scale"]) * g
            new = p + step
            if letter == "W":
                norm = T.sqrt(T.sum(T.sqr(new), axis=0))
                new = (new * T.minimum(norm, layer["max_norm"])) / (1e-7 + norm)
            updates += [(v, step), (p, new)]

        self.precision = precision_for(self.config)
        options = dict(precision=self.precision, device=device)
        self.train = sx.function([x, t, lr, mu, *masks], updates=updates, **options)
        self.infer = sx.function([x], inferred, **options)

    def arguments(self, trace, n):
        masks = [trace[f"mask_{i}"][n] for i in range(len(self.config["layers"]))]
        return trace["x"][n], trace["t"][n], trace["lr"][n], trace["momentum"][n], *masks

    def table(self, attribute, default):
        layers, groups = range(len(self.config["layers"])), self.config["sites"]
        if self.config["format"] != "DFXP":
            return np.full((len(layers), len(groups)), default)
        sites = self.precision.sites
        return np.array(
            [[getattr(sites[SITES[g].format(i)], attribute) for g in groups] for i in layers]
        )


def replay(trace, device, restart=False):
    """The results of every step. With `restart`, each begins from the recorded state."""
    network, config, rows = Network(trace, device), trace["config"], []
    first = network.infer(trace["x_test"])

    def finds_ranges(n):
        return config["format"] == "DFXP" and trace["restore"][n + 1 :].any()

    for calibrating, steps in groupby(range(len(trace["x"])), finds_ranges):
        with (
            network.precision.calibrating("paper", network.parameters)
            if calibrating
            else nullcontext()
        ):
            for n in steps:
                network.train(*network.arguments(trace, n))
                row = {key: variable.get_value() for key, variable in network.state.items()}
                row |= {key: network.table(key, 0.0) for key in ("over", "over_half")}
                for key, variable in network.state.items() if restart else ():
                    variable.set_value(trace[key][n])
                if trace["range_count"][n]:
                    network.precision.update_ranges(int(trace["range_count"][n]))
                row["ranges"] = network.table("range", config["initial_range"])
                row["infer"] = network.infer(trace["x_test"])
                rows.append(row)
    return {key: np.array([row[key] for row in rows]) for key in rows[0]} | {"infer_init": first}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace")
    parser.add_argument("out")
    parser.add_argument("--device", choices=("cpu", "cuda", "numpy"), default="cpu")
    args = parser.parse_args()
    np.savez(args.out, **replay(load(args.trace), args.device))


if __name__ == "__main__":
    main()
