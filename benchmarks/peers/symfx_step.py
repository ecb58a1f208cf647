"""symfx: an ordinary model and one keyword. The pass places every quantizer and counter."""

import numpy as np
from workloads import DEVICE, PARAM_BITS, PROP_BITS, QUANTIZE_INPUTS, RANGES, initial_state

import symfx as sx
import symfx.tensor as T

SITES = {
    "z": "w{}.preactivation",
    "y": "w{}.activation",
    "w": "w{}.weight",
    "b": "b{}.bias",
    "dy": "w{}.activation.grad",
    "dz": "w{}.preactivation.grad",
    "dw": "w{}.weight.grad",
    "db": "b{}.bias.grad",
    "vw": "w{}.momentum",
    "vb": "b{}.momentum",
}


def forward(layer, x, w, b):
    if layer.kind == "conv":  # the peers' data is NHWC and HWIO
        images, filters = x.dimshuffle(0, 3, 1, 2), w.dimshuffle(3, 2, 0, 1)
        z = T.nnet.conv2d(images, filters, border_mode=layer.pad, filter_flip=False)
        z = T.signal.pool.pool_2d(z, layer.pool, stride=2, ties="first").dimshuffle(0, 2, 3, 1) + b
    else:
        z = T.dot(x, w) + b
    if layer.kind == "softmax":
        return sx.straight_through(T.nnet.softmax(z), z)
    return T.nnet.maxout(z, layer.pieces)


def regrouped(array, groups):
    """Transpose the last axis, taken as a matrix of so many rows.

    The peers' columns go piece by piece, whereas `maxout` takes a unit's pieces side by side.
    """
    return array.reshape(*array.shape[:-1], groups, -1).swapaxes(-1, -2).reshape(array.shape)


class Peer:
    def __init__(self, workload, dfxp, precision=None):
        layers = self.layers = workload.layers
        self.params = [
            {
                key: sx.shared(regrouped(value, layer.pieces), f"{key}{i}")
                for key, value in state.items()
            }
            for i, (layer, state) in enumerate(zip(layers, initial_state(workload), strict=True))
        ]
        lr, momentum = (sx.shared(np.float32(v)) for v in (workload.lr, workload.momentum))
        x, *masks = (
            T.TensorType("float32", [None, *layer.in_shape])() for layer in (layers[0], *layers)
        )
        t, y = T.matrix("t"), x
        for layer, p, mask in zip(layers, self.params, masks, strict=True):
            y = forward(layer, y.reshape(mask.shape) * mask, p["w"], p["b"])

        wrt = [p[key] for p in self.params for key in "wb"]
        grads = dict(
            zip(wrt, sx.grad(None, wrt, known_grads={y: (y - t) / t.shape[1]}), strict=True)
        )
        updates = {}
        for layer, p in zip(layers, self.params, strict=True):
            for key in "wb":
                updates[p["v" + key]] = momentum * p["v" + key] - lr * grads[p[key]]
                updates[p[key]] = p[key] + updates[p["v" + key]]
            w = updates[p["w"]]
            norm = T.sqrt(T.sum(w * w, axis=-1 if layer.kind == "conv" else 0, keepdims=True))
            updates[p["w"]] = w * (T.minimum(norm, layer.max_norm) / (1e-7 + norm))

        formats = (sx.DynamicFixed(bits + 1, interval=None) for bits in (PROP_BITS, PARAM_BITS))
        inputs = sx.Fixed(10, 8) if QUANTIZE_INPUTS else None  # the pixels are on this grid
        precision = sx.Precision(*formats, inputs) if dfxp else precision
        arguments, givens, self.stacks = [x, t, *masks], {}, []
        if DEVICE == "cuda":  # as the peers do, keep the batches on the device and take turns
            turn = sx.shared(0)
            for v in arguments:
                stack = np.zeros([0] * (v.ndim + 1), "bool" if v in masks else v.dtype)
                self.stacks.append(sx.shared(stack))
                givens[v] = self.stacks[-1][turn].astype(v.dtype)
            arguments, updates[turn] = [], (turn + 1) % self.stacks[0].shape[0]
        self.step = sx.function(arguments, [], updates, givens, precision, DEVICE)
        self.profile = self.step.profile
        self.sites = [
            {key: precision.sites[name.format(i)] for key, name in SITES.items() if dfxp}
            for i in range(len(layers))
        ]
        for sites in self.sites:
            for key, site in sites.items():
                site.range = RANGES[key]

    def prepare(self, x, t, masks):
        for stack, array in zip(self.stacks, (x, t, *masks), strict=False):
            stack.set_value(np.array([*stack.get_value(), array], stack.dtype))
        return () if self.stacks else (x, t, *masks)

    def wait(self):
        self.params[-1]["b"].get_value()

    def state(self):
        params = [
            {key: regrouped(v.get_value(), layer.units) for key, v in p.items()}
            for layer, p in zip(self.layers, self.params, strict=True)
        ]
        counters = np.zeros((len(params), len(SITES), 2))
        for layer, sites in zip(counters, self.sites, strict=True):
            for pair, site in zip(layer, sites.values(), strict=False):
                pair[:] = site.over, site.over_half
        return params, counters
