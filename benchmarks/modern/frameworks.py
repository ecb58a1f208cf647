"""The layers of models.py and a training step, in symfx, PyTorch and JAX.

Each framework is imported only in the process that runs it, so that its memory is its own.
"""

import numpy as np

ADAM_RATE = 1e-3
SGD_RATE, MOMENTUM = 0.01, 0.9


class InSymfx:
    """`variant` names a recipe, an accumulator, or a format for the operands of every product."""

    def __init__(self, variant):
        import symfx

        self.sx, self.T, self.variant = symfx, symfx.tensor, variant
        self.rng, self.params = np.random.default_rng(0), []
        self.relu = self.T.nnet.relu

    def param(self, name, value):
        self.params.append(self.sx.shared(np.float32(value), name))
        return self.params[-1]

    def norm(self, h, gain, bias):
        c = h - h.mean(-1, keepdims=True)
        return c / self.T.sqrt((c * c).mean(-1, keepdims=True) + 1e-5) * gain + bias

    def gelu(self, h):
        return 0.5 * h * (1 + self.T.tanh(0.7978845608 * (h + 0.044715 * h * h * h)))

    def attend(self, q, k, v, length, width):
        scores = q @ k.swapaxes(2, 3) * width**-0.5
        is_earlier = self.T.constant(np.tri(length, dtype=bool))
        return self.T.nnet.softmax(self.T.switch(is_earlier, scores, np.float32(-1e9))) @ v

    def permute(self, h, order):
        return h.transpose(*order)

    def conv(self, h, w, stride, pad, groups):
        options = dict(subsample=(stride, stride), num_groups=groups, filter_flip=False)
        return self.T.nnet.conv2d(h, w, border_mode=(pad, pad), **options)

    def batch_norm(self, h, gain, bias):
        return self.T.nnet.bn.batch_normalization_train(h, gain, bias, "spatial", 1e-5)[0]

    def loss(self, scores, y):
        return self.T.nnet.categorical_crossentropy(self.T.nnet.softmax(scores), y).mean()

    def precision(self):
        sx = self.sx

        def operands(format, **options):
            return sx.Precision(format, None, format, placement="operands", **options)

        match self.variant:
            case "float32":
                return None
            case "nvfp4":
                return sx.Precision(sx.recipe("nvfp4"))
            case "sum16":
                return operands(sx.Fixed(8, 5), accumulator=sx.Accumulator(16))
            case "sum_float16":
                fp8 = sx.float_format("float8_e4m3fn", saturate=True)
                return operands(fp8, accumulator=sx.float_format("float16"))
            case "sum_h100":
                return sx.Precision(sx.recipe("fp8", accumulator=sx.TensorCore("H100")))
        return operands(sx.number_format(self.variant))

    def step(self, model, uses_adam):
        loss, data = model(self)
        inputs = [self.T.TensorType(str(a.dtype), a.shape)() for a in data]
        cost = loss(*inputs)
        if uses_adam:
            updates = self.sx.optim.adam(cost, self.params, ADAM_RATE)
        else:
            updates = self.sx.optim.momentum(cost, self.params, SGD_RATE, MOMENTUM)
        train = self.sx.function(inputs, cost, updates, precision=self.precision(), device="cpu")
        self.profile = lambda: str(train.profile(*data))
        return lambda: float(train(*data))


class InTorch:
    """`variant` may hold "compile", and "bf16" for bfloat16 under autocast."""

    def __init__(self, variant):
        import torch

        self.torch, self.F, self.variant = torch, torch.nn.functional, variant
        self.rng, self.params = np.random.default_rng(0), []
        self.relu, self.loss = self.F.relu, self.F.cross_entropy

    def param(self, name, value):
        self.params.append(self.torch.tensor(np.float32(value), requires_grad=True))
        return self.params[-1]

    def norm(self, h, gain, bias):
        return self.F.layer_norm(h, h.shape[-1:], gain, bias)

    def gelu(self, h):
        return self.F.gelu(h, approximate="tanh")

    def attend(self, q, k, v, length, width):
        return self.F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def permute(self, h, order):
        return h.permute(*order)

    def conv(self, h, w, stride, pad, groups):
        return self.F.conv2d(h, w, None, stride, pad, 1, groups)

    def batch_norm(self, h, gain, bias):
        return self.F.batch_norm(h, None, None, gain, bias, True)

    def step(self, model, uses_adam):
        torch = self.torch
        loss, data = model(self)
        data = [torch.from_numpy(a) for a in data]
        if uses_adam:
            rule = torch.optim.Adam(self.params, ADAM_RATE, fused=True)
        else:
            rule = torch.optim.SGD(self.params, SGD_RATE, MOMENTUM, fused=True)
        loss = torch.compile(loss) if "compile" in self.variant else loss

        def step():
            rule.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in self.variant):
                cost = loss(*data)
            cost.backward()
            rule.step()
            return float(cost.detach())

        return step


class InJax:
    """The whole step is one jitted function in float32, which builds the model on its arguments."""

    def __init__(self, variant):
        import jax

        self.jax, self.relu = jax, jax.nn.relu
        self.rng, self.params, self.given = np.random.default_rng(0), {}, None

    def param(self, name, value):
        return (self.given or {}).get(name, self.params.setdefault(name, np.float32(value)))

    def normalised(self, h, axes):
        c = h - h.mean(axes, keepdims=True)
        return c * self.jax.lax.rsqrt((c * c).mean(axes, keepdims=True) + 1e-5)

    def norm(self, h, gain, bias):
        return self.normalised(h, -1) * gain + bias

    def gelu(self, h):
        return self.jax.nn.gelu(h, approximate=True)

    def attend(self, q, k, v, length, width):
        scores = q @ k.swapaxes(2, 3) * width**-0.5
        return (
            self.jax.nn.softmax(self.jax.numpy.where(np.tri(length, dtype=bool), scores, -1e9)) @ v
        )

    def permute(self, h, order):
        return h.transpose(*order)

    def conv(self, h, w, stride, pad, groups):
        convolve = self.jax.lax.conv_general_dilated
        return convolve(h, w, (stride, stride), [(pad, pad)] * 2, feature_group_count=groups)

    def batch_norm(self, h, gain, bias):
        return self.normalised(h, (0, 2, 3)) * gain[:, None, None] + bias[:, None, None]

    def loss(self, scores, y):
        return -self.jax.nn.log_softmax(scores)[np.arange(len(y)), y].mean()

    def step(self, model, uses_adam):
        jax = self.jax
        _, data = model(self)

        def cost_of(params, *data):
            self.given = params
            return model(self)[0](*data)

        def updated(param, grad, mean, square, count):
            if not uses_adam:
                mean = MOMENTUM * mean + grad
                return param - SGD_RATE * mean, mean, square
            mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad * grad
            spread = jax.numpy.sqrt(square / (1 - 0.999**count)) + 1e-8
            return param - ADAM_RATE / (1 - 0.9**count) * mean / spread, mean, square

        def train(state, count, *data):
            params = {name: own[0] for name, own in state.items()}
            cost, grads = jax.value_and_grad(cost_of)(params, *data)
            new = {
                name: updated(p, grads[name], *rest, count) for name, (p, *rest) in state.items()
            }
            return cost, new, count + 1

        train = jax.jit(train, donate_argnums=0)
        zeros = np.zeros_like
        state = {
            name: (p, zeros(p), zeros(p if uses_adam else 0.0)) for name, p in self.params.items()
        }
        carried = [jax.device_put(state), np.float32(1)]

        def step():
            cost, *carried[:] = jax.block_until_ready(train(*carried, *data))
            return float(cost)

        return step


PEERS = {
    **dict.fromkeys(["torch", "torch_compile", "torch_bf16", "torch_compile_bf16"], InTorch),
    "jax": InJax,
}
"""Any other contestant is a variant of symfx."""
