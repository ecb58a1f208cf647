"""JAX: one jitted step with donated parameters and counters."""

import glob
import tempfile

import jax
import jax.numpy as jnp
from jax import lax
from workloads import DEVICE, PARAM_BITS, PRODUCTS, PROP_BITS, SLOT, initial_state, scales

CPU_OPTIONS = {  # the fastest of the settings tried on an AVX-512 machine
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_enable_fast_min_max": True,
    "xla_cpu_experimental_ynn_fusion_type": "",
}
GPU_OPTIONS = {  # CUDA graphs that include the convolutions and overlap independent kernels
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONVOLUTION",
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    "xla_gpu_enable_fast_min_max": True,
}
GPU = DEVICE == "cuda"
OPERAND = jnp.bfloat16 if PRODUCTS == "bf16" else jnp.float32

if GPU:
    jax.config.update(
        "jax_default_matmul_precision", "highest" if PRODUCTS == "float32" else "default"
    )


def cpu_barrier(value):
    return value if GPU else lax.optimization_barrier(value)


def convolve(x, w, pad):
    """(output, backward). On the CPU, explicit padding avoids a slow path on small images."""

    def conv(x, w, pad):
        return lax.conv_general_dilated(
            x, w, (1, 1), [(pad, pad)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    if GPU:
        return jax.vjp(lambda x, w: conv(x, w, pad), x, w)
    padded = lax.optimization_barrier(jnp.pad(x, [(0, 0), (pad, pad), (pad, pad), (0, 0)]))
    z, grad_w = jax.vjp(lambda w: conv(padded, w, 0), w)
    grad_x = jax.linear_transpose(lambda x: conv(x, w, pad), x)
    return z, lambda dz: (*grad_x(dz), *grad_w(dz))


def max_pool(z, size):
    """(output, backward), from shifted slices: XLA's select-and-scatter is slow."""
    n, side, _, channels = z.shape
    out, span = (side - size + 1) // 2 + 1, (size + 1) // 2  # span and blocks count 2x2 blocks
    blocks = out + span - 1
    edge = (0, 2 * blocks - side)
    z = jnp.pad(z, [(0, 0), edge, edge, (0, 0)], constant_values=-jnp.inf)
    z = cpu_barrier(z.reshape(n, blocks, 2, blocks, 2, channels))
    best, winner = -jnp.inf, 0
    for k in range(size * size):
        (r, dr), (c, dc) = divmod(k // size, 2), divmod(k % size, 2)
        candidate = z[:, r : r + out, dr, c : c + out, dc]
        position = 2 * span * (k // size) + k % size
        best, winner = jnp.maximum(best, candidate), jnp.where(candidate > best, position, winner)
    if GPU:
        best, winner = lax.optimization_barrier((best, winner.astype(jnp.int8)))

    def backward(du):
        border = [(0, 0), (span - 1,) * 2, (span - 1,) * 2, (0, 0)]
        du = lax.optimization_barrier(du) if GPU else du
        du, won = cpu_barrier((jnp.pad(du, border), jnp.pad(winner, border)))
        within = jnp.array([[0, 1], [2 * span, 2 * span + 1]]).reshape(2, 1, 2, 1)
        dz = 0
        for r in range(span):
            for c in range(span):
                top, left = span - 1 - r, span - 1 - c
                at = jnp.s_[:, top : top + blocks, None, left : left + blocks, None]
                dz += jnp.where(won[at] == within + 2 * (2 * span * r + c), du[at], 0)
        dz = cpu_barrier(dz).reshape(n, 2 * blocks, 2 * blocks, channels)
        return dz[:, :side, :side]

    return best, backward


def overflow_rates(v, limit):
    """One two-output reduction; XLA runs it much faster than two means."""
    hits = [(jnp.abs(v) >= bound).astype(jnp.int32) for bound in (limit, limit / 2)]
    counts = lax.reduce(
        hits, [jnp.int32(0)] * 2, lambda a, b: [a[0] + b[0], a[1] + b[1]], range(v.ndim)
    )
    return [c.astype(jnp.float32) / v.size for c in counts]


def train_step(layers, dfxp, params, counters, scale, lr, momentum, x, t, masks):
    rates, saved, updated = {}, [], [{} for _ in layers]

    def grid(i, name, bits):
        return scale[i, SLOT[name]] * 2.0 ** (bits - PROP_BITS), 2.0**bits - 1

    def q(v, i, name, bits=PROP_BITS):
        if not dfxp:
            return v
        s, top = grid(i, name, bits)
        v = lax.round(v * s, lax.RoundingMethod.AWAY_FROM_ZERO)
        return jnp.clip(v, -top, top) * (1 / s)

    def count(v, i, name, bits=PROP_BITS):
        if dfxp:
            s, top = grid(i, name, bits)
            rates[i, SLOT[name]] = overflow_rates(v, top / s)
        return v

    def qc(v, i, name):
        return count(q(v, i, name), i, name)

    for i, (layer, p) in enumerate(zip(layers, params, strict=False)):
        w, b = q(p["w"], i, "w").astype(OPERAND), q(p["b"], i, "b")
        x = (x.reshape(masks[i].shape) * masks[i]).astype(OPERAND)
        conv_vjp = pool_vjp = None
        if layer.kind == "conv":
            z, conv_vjp = convolve(x, w, layer.pad)
            u, pool_vjp = max_pool(qc(z, i, "z"), layer.pool)
            u = q(u + b, i, "z")
        else:
            u = qc(x @ w + b, i, "z")
        if layer.kind == "softmax":
            y = jax.nn.softmax(u)
        else:
            u = u.reshape(*u.shape[:-1], layer.pieces, layer.units)
            y = u.max(-2)
        saved.append((x, w, conv_vjp, pool_vjp, u, y))
        x = qc(y, i, "y")

    dy = (x - t) / t.shape[1]
    for i in reversed(range(len(layers))):
        layer, p = layers[i], params[i]
        x, w, conv_vjp, pool_vjp, u, y = saved[i]
        du = qc(dy.reshape(y.shape), i, "dy")
        if layer.kind != "softmax":  # every tied piece receives the gradient
            du = jnp.where(u == y[..., None, :], du[..., None, :], 0).reshape(*y.shape[:-1], -1)
        if layer.kind == "conv":
            du = q(du, i, "dz")
            db = du.sum((0, 1, 2))
            dx, dw = conv_vjp(qc(pool_vjp(du), i, "dz").astype(OPERAND))
        else:
            dz = qc(du, i, "dz")
            db, dz = dz.sum(0), dz.astype(OPERAND)
            dx, dw = dz @ w.T, x.T @ dz
        dy = dx * masks[i]

        for name, grad in (("w", dw.astype(jnp.float32)), ("b", db)):
            value = count(p[name], i, name, PARAM_BITS)
            velocity = count(p["v" + name], i, "v" + name)
            velocity = q(momentum * velocity - lr * qc(grad, i, "d" + name), i, "v" + name)
            value = q(value + velocity, i, name, PARAM_BITS)
            if name == "w":
                axis = -1 if layer.kind == "conv" else 0
                norm = jnp.sqrt((value * value).sum(axis, keepdims=True))
                shrink = jnp.minimum(norm, layer.max_norm) / (1e-7 + norm)
                value = q(value * shrink, i, name, PARAM_BITS)
            updated[i].update({name: value, "v" + name: velocity})

    if dfxp:
        counters += jnp.array([rates[key] for key in sorted(rates)]).reshape(counters.shape)
    return updated, counters


class Peer:
    function = staticmethod(train_step)

    def __init__(self, workload, dfxp):
        self.static = workload.layers, dfxp
        self.params = jax.tree.map(jnp.array, initial_state(workload))
        self.counters = jnp.zeros((len(workload.layers), len(SLOT), 2))
        self.hyper = [jnp.float32(v) for v in (scales(workload), workload.lr, workload.momentum)]
        self.compiled = jax.jit(
            self.function,
            static_argnums=(0, 1),
            donate_argnums=(2, 3),
            compiler_options=GPU_OPTIONS if GPU else CPU_OPTIONS,
        )

    def prepare(self, *batch):
        return jax.tree.map(jnp.array, batch)

    def step(self, *batch):
        self.params, self.counters = self.compiled(
            *self.static, self.params, self.counters, *self.hyper, *batch
        )

    def wait(self):
        jax.block_until_ready(self.params)

    def kernels(self, run):
        """(name, microseconds) of each kernel, copy and fill that `run()` sends to the GPU."""
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                run()
            trace = jax.profiler.ProfileData.from_file(
                glob.glob(f"{folder}/**/*.xplane.pb", recursive=True)[0]
            )
        streams = [
            line
            for plane in trace.planes
            if "GPU" in plane.name
            for line in plane.lines
            if "Stream" in line.name
        ]
        return [(event.name, event.duration_ns / 1e3) for line in streams for event in line.events]

    def state(self):
        return jax.device_get((self.params, self.counters))
