"""PyTorch eager: hand-written backward pass, in-place ops, channels-last."""

import os

import torch
import torch.nn.functional as F
from workloads import DEVICE, HALF, PARAM_BITS, PRODUCTS, PROP_BITS, SLOT, initial_state, scales

aten = torch.ops.aten
ONEDNN = (
    DEVICE == "cpu"
    and torch.backends.mkldnn.is_available()
    and os.environ.get("PEERS_TORCH_MM") != "blas"
)
OPERAND = (
    torch.bfloat16 if PRODUCTS == "bf16" else torch.float32
)  # the casts that autocast would make

if DEVICE == "cuda":
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = PRODUCTS == "tf32"


def to_device(array):
    return torch.from_numpy(array).to(DEVICE)


def matmul(a, b, bias=None):
    """oneDNN by default: on AMD it is over twice as fast as torch.mm's MKL."""
    if ONEDNN:
        return torch.ops.mkldnn._linear_pointwise(a, b.T, bias, "none", [], "")
    return a @ b if bias is None else torch.addmm(bias, a, b)


class Peer:
    matmul = staticmethod(matmul)

    def __init__(self, workload, dfxp):
        self.workload, self.dfxp = workload, dfxp
        self.scales = scales(workload).tolist()
        self.lr, self.momentum = workload.lr, workload.momentum
        self.half = torch.tensor(HALF, device=DEVICE)
        self.counters = torch.zeros(len(workload.layers), len(SLOT), 2, device=DEVICE)
        self.params = [
            {k: self.to_native(v) for k, v in p.items()} for p in initial_state(workload)
        ]

    @staticmethod
    def to_native(array):
        t = to_device(array)
        if t.ndim == 4:  # HWIO -> OIHW, channels-last in memory
            t = t.permute(3, 0, 1, 2).contiguous().permute(0, 3, 1, 2)
        return t

    def prepare(self, x, t, masks):
        return to_device(x), to_device(t), [to_device(m) for m in masks]

    def wait(self):
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    def kernels(self, run):
        """(name, microseconds) of each kernel, copy and fill that `run()` sends to the GPU."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run()
        events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        return [(e.name, e.time_range.elapsed_us()) for e in events]

    def state(self):
        def export(t):
            return (t.permute(2, 3, 1, 0) if t.ndim == 4 else t).cpu().numpy()

        return [
            {k: export(v) for k, v in p.items()} for p in self.params
        ], self.counters.cpu().numpy()

    def round_to_grid(self, x, scale, top):
        x = x * scale
        x.add_(torch.copysign(self.half, x)).trunc_().clamp_(-top, top)
        return x.mul_(1 / scale)

    def overflow_rates(self, x, limit):
        size = x.abs()
        full = torch.ge(size, limit, out=torch.empty_like(size)).mean()
        return full, size.ge_(limit / 2).mean()

    def grid(self, i, name, bits):
        return self.scales[i][SLOT[name]] * 2.0 ** (bits - PROP_BITS), 2.0**bits - 1

    def q(self, x, i, name, bits=PROP_BITS):
        return self.round_to_grid(x, *self.grid(i, name, bits)) if self.dfxp else x

    def count(self, rates, x, i, name, bits=PROP_BITS):
        if self.dfxp:
            scale, top = self.grid(i, name, bits)
            rates[i, SLOT[name]] = self.overflow_rates(x, top / scale)

    def step(self, x, t, masks):
        layers, q, matmul = self.workload.layers, self.q, self.matmul
        rates, saved = {}, []

        def qc(value, i, name):
            value = q(value, i, name)
            self.count(rates, value, i, name)
            return value

        for i, (layer, p) in enumerate(zip(layers, self.params, strict=False)):
            w, b = q(p["w"], i, "w").to(OPERAND), q(p["b"], i, "b")
            x = (x.reshape(masks[i].shape) * masks[i]).to(OPERAND)
            z = argmax = None
            if layer.kind == "conv":
                x = x.permute(0, 3, 1, 2)
                z = qc(F.conv2d(x, w, padding=layer.pad), i, "z")
                u, argmax = F.max_pool2d(z, layer.pool, 2, ceil_mode=True, return_indices=True)
                u = q(u.permute(0, 2, 3, 1) + b, i, "z")
            else:
                u = qc(matmul(x, w, b.to(OPERAND)).float(), i, "z")
            if layer.kind == "softmax":
                y = u.softmax(1)
            else:
                u = u.unflatten(-1, (layer.pieces, layer.units))
                y = u.amax(-2)
            saved.append((x, w, z, argmax, u, y))
            x = qc(y, i, "y")

        dy = (x - t) / t.shape[1]
        for i in reversed(range(len(layers))):
            layer, p = layers[i], self.params[i]
            x, w, z, argmax, u, y = saved[i]
            du = qc(dy.reshape(y.shape), i, "dy")
            if layer.kind != "softmax":  # every tied piece receives the gradient
                du = (self.equal(u, y.unsqueeze(-2)) * du.unsqueeze(-2)).flatten(-2)
            if layer.kind == "conv":
                du = q(du, i, "dz")
                db = du.sum((0, 1, 2))
                dz = aten.max_pool2d_with_indices_backward(
                    du.to(OPERAND).permute(0, 3, 1, 2),
                    z,
                    [layer.pool] * 2,
                    [2, 2],
                    [0, 0],
                    [1, 1],
                    True,
                    argmax,
                )
                dx, dw, _ = aten.convolution_backward(
                    qc(dz, i, "dz"),
                    x,
                    w,
                    None,
                    [1, 1],
                    [layer.pad] * 2,
                    [1, 1],
                    False,
                    [0, 0],
                    1,
                    [i > 0, True, False],
                )
                if i:
                    dy = dx.permute(0, 2, 3, 1) * masks[i]
            else:
                dz = qc(du, i, "dz")
                db, dz = dz.sum(0), dz.to(OPERAND)
                dw = matmul(x.T, dz)
                if i:
                    dy = matmul(dz, w.T).float().mul_(masks[i])

            for name, grad in (("w", dw.float()), ("b", db)):
                value, velocity = p[name], p["v" + name]
                self.count(rates, value, i, name, PARAM_BITS)
                self.count(rates, velocity, i, "v" + name)
                self.update(value, velocity, qc(grad, i, "d" + name), i, name)

        if self.dfxp:
            self.counters += self.gather([r for key in sorted(rates) for r in rates[key]]).view_as(
                self.counters
            )

    def gather(self, rates):
        return torch.stack(rates)

    def equal(self, a, b):
        return torch.eq(a, b, out=torch.empty_like(a))  # float output vectorises

    def update(self, value, velocity, grad, i, name):
        velocity.mul_(self.momentum).sub_(grad.mul_(self.lr))
        velocity.copy_(self.q(velocity, i, "v" + name))
        new = self.q(value.add_(velocity), i, name, PARAM_BITS)
        if name == "w":
            new = self.q(new.mul_(self.shrink(new, i)), i, name, PARAM_BITS)
        value.copy_(new)

    def shrink(self, w, i):
        norm = (w * w).sum(0).sqrt()
        return norm.clamp(max=self.workload.layers[i].max_norm) / (1e-7 + norm)
