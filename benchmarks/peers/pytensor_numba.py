"""PyTensor, Numba backend: shared variables and updates. Dense layers only."""

import numpy as np
import pytensor
import pytensor.tensor as pt
from workloads import DEVICE, HALF, PARAM_BITS, PROP_BITS, SLOT, initial_state, scales

f32 = np.float32
pytensor.config.floatX = "float32"
pytensor.config.numba__fastmath = False  # reassociation would change the rounding


def shared(value):
    value = np.asarray(value)
    return pytensor.shared(value, shape=value.shape)


class Peer:
    def __init__(self, workload, dfxp):
        if any(layer.kind == "conv" for layer in workload.layers):
            raise NotImplementedError("the PyTensor peer has no convolution layers")
        if DEVICE != "cpu":
            raise NotImplementedError("PyTensor's Numba backend runs on the CPU only")
        self.workload, self.dfxp, self.compiled = workload, dfxp, None
        self.params = [{k: shared(v) for k, v in p.items()} for p in initial_state(workload)]
        self.counters = shared(np.zeros((len(workload.layers), len(SLOT), 2), f32))

    def prepare(self, x, t, masks):
        return x, t, *masks

    def step(self, *batch):
        if self.compiled is None:
            self.compiled = self.build([pt.tensor(dtype="float32", shape=a.shape) for a in batch])
        self.compiled(*batch)

    def wait(self):
        pass

    def state(self):
        params = [{k: v.get_value() for k, v in p.items()} for p in self.params]
        return params, self.counters.get_value()

    def build(self, inputs):
        x, t, *masks = inputs
        layers, rates, saved, updates = self.workload.layers, {}, [], {}
        scale = shared(scales(self.workload))
        lr, momentum = shared(f32(self.workload.lr)), shared(f32(self.workload.momentum))

        def grid(i, name, bits):
            return scale[i, SLOT[name]] * f32(2 ** (bits - PROP_BITS)), f32(2**bits - 1)

        def q(v, i, name, bits=PROP_BITS):
            if not self.dfxp:
                return v
            s, top = grid(i, name, bits)
            v = v * s
            v = pt.trunc(v + pt.switch(v < 0, f32(-HALF), f32(HALF)))
            return pt.clip(v, -top, top) / s

        def count(v, i, name, bits=PROP_BITS):
            if self.dfxp:
                s, top = grid(i, name, bits)
                rates[i, SLOT[name]] = [
                    (abs(v) >= limit).sum(dtype="int32", acc_dtype="int32").astype("float32")
                    / v.size.astype("float32")
                    for limit in (top / s, top / s / 2)
                ]
            return v

        def qc(v, i, name):
            return count(q(v, i, name), i, name)

        for i, (layer, p) in enumerate(zip(layers, self.params, strict=False)):
            w, x = q(p["w"], i, "w"), x * masks[i]
            u = qc(pt.dot(x, w) + q(p["b"], i, "b"), i, "z")
            if layer.kind == "softmax":
                y = pt.special.softmax(u, axis=1)
            else:
                u = u.reshape((self.workload.batch, layer.pieces, layer.units))
                y = u.max(1)
            saved.append((x, w, u, y))
            x = qc(y, i, "y")

        dy = (x - t) / f32(t.type.shape[1])
        for i in reversed(range(len(layers))):
            layer, p = layers[i], self.params[i]
            x, w, u, y = saved[i]
            du = qc(dy, i, "dy")
            if layer.kind != "softmax":  # every tied piece receives the gradient
                du = pt.switch(pt.eq(u, y[:, None]), du[:, None], f32(0))
                du = du.reshape((self.workload.batch, layer.pieces * layer.units))
            dz = qc(du, i, "dz")
            dy = pt.dot(dz, w.T) * masks[i]

            for name, grad in (("w", pt.dot(x.T, dz)), ("b", dz.sum(0, acc_dtype="float32"))):
                value = count(p[name], i, name, PARAM_BITS)
                velocity = count(p["v" + name], i, "v" + name)
                velocity = q(momentum * velocity - lr * qc(grad, i, "d" + name), i, "v" + name)
                value = q(value + velocity, i, name, PARAM_BITS)
                if name == "w":
                    norm = pt.sqrt((value * value).sum(0, acc_dtype="float32"))
                    shrink = pt.minimum(norm, f32(layer.max_norm)) / (f32(1e-7) + norm)
                    value = q(value * shrink, i, name, PARAM_BITS)
                updates[p[name]], updates[p["v" + name]] = value, velocity

        if self.dfxp:
            flat = pt.stack([r for key in sorted(rates) for r in rates[key]])
            updates[self.counters] = self.counters + flat.reshape(self.counters.type.shape)
        return pytensor.function(inputs, [], updates=updates, mode="NUMBA", trust_input=True)
