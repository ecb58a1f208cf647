"""Today's networks, each written once for all frameworks.

A model takes a framework `m` of frameworks.py, and returns its loss as a function and one batch.
"""

import itertools

import numpy as np


def gpt(m, layers=4, width=256, heads=4, length=128, batch=8, tokens=512):
    """A decoder of blocks with causal attention, trained by Adam."""

    def dense(name, rows, columns):
        return m.param(name, m.rng.normal(0, 0.02, (rows, columns)))

    def scales(name):
        return m.param(f"{name}_gain", np.ones(width)), m.param(f"{name}_shift", np.zeros(width))

    table, places, last, head = (
        dense("tokens", tokens, width),
        dense("places", length, width),
        scales("last"),
        dense("head", width, tokens),
    )
    blocks = [
        (
            scales(f"a{i}"),
            [dense(f"W{n}{i}", width, width) for n in "qkvo"],
            scales(f"b{i}"),
            dense(f"Wup{i}", width, 4 * width),
            dense(f"Wdown{i}", 4 * width, width),
        )
        for i in range(layers)
    ]

    def loss(x, y):
        h = table[x] + places
        for first, (*qkv, out), second, up, down in blocks:
            n = m.norm(h, *first)
            q, k, v = (
                m.permute((n @ w).reshape((batch, length, heads, -1)), (0, 2, 1, 3)) for w in qkv
            )
            h = (
                h
                + m.permute(m.attend(q, k, v, length, width // heads), (0, 2, 1, 3)).reshape(
                    (batch, length, width)
                )
                @ out
            )
            h = h + m.gelu(m.norm(h, *second) @ up) @ down
        return m.loss((m.norm(h, *last) @ head).reshape((-1, tokens)), y)

    data = np.random.default_rng(1).integers(tokens, size=(batch, length + 1))
    return loss, (data[:, :-1].copy(), data[:, 1:].flatten())


def unit(m, name, inputs, outputs, size, stride=1, groups=1):
    """A convolution and its batch normalisation."""
    w = m.param(
        name,
        m.rng.normal(
            0, (inputs // groups * size * size / 2) ** -0.5, (outputs, inputs // groups, size, size)
        ),
    )
    gain, bias = (
        m.param(f"{name}_gain", np.ones(outputs)),
        m.param(f"{name}_shift", np.zeros(outputs)),
    )
    return lambda h: m.batch_norm(m.conv(h, w, stride, size // 2, groups), gain, bias)


def images(batch):
    """A batch like CIFAR-10's, and its labels."""
    rng = np.random.default_rng(1)
    return np.float32(rng.normal(size=(batch, 3, 32, 32))), rng.integers(10, size=batch)


def resnet(m, widths=(16, 32, 64), depth=3, batch=32):
    """ResNet-20."""
    stem, blocks, inputs = unit(m, "stem", 3, widths[0], 3), [], widths[0]
    for i, width in enumerate(np.repeat(widths, depth).tolist()):
        stride = 1 + (width != inputs)
        skip = unit(m, f"skip{i}", inputs, width, 1, 2) if stride > 1 else None
        blocks.append(
            (unit(m, f"a{i}", inputs, width, 3, stride), unit(m, f"b{i}", width, width, 3), skip)
        )
        inputs = width
    head = m.param("head", m.rng.normal(0, 0.1, (inputs, 10)))

    def loss(x, y):
        h = m.relu(stem(x))
        for first, second, skip in blocks:
            h = m.relu(second(m.relu(first(h))) + (skip(h) if skip else h))
        return m.loss(h.mean((2, 3)) @ head, y)

    return loss, images(batch)


def mobile(m, plan=((16, 1), (24, 2), (24, 1), (32, 2), (32, 1), (64, 2)), batch=32):
    """Inverted residual blocks with depthwise convolutions, as in MobileNetV2."""
    stem, blocks, inputs = unit(m, "stem", 3, 16, 3), [], 16
    for i, (width, stride) in enumerate(plan):
        wide = 4 * inputs
        blocks.append(
            (
                unit(m, f"up{i}", inputs, wide, 1),
                unit(m, f"each{i}", wide, wide, 3, stride, wide),
                unit(m, f"down{i}", wide, width, 1),
                stride == 1 and width == inputs,
            )
        )
        inputs = width
    head = m.param("head", m.rng.normal(0, 0.1, (inputs, 10)))

    def loss(x, y):
        h = m.relu(stem(x))
        for up, each, down, adds in blocks:
            z = down(m.relu(each(m.relu(up(h)))))
            h = h + z if adds else z
        return m.loss(h.mean((2, 3)) @ head, y)

    return loss, images(batch)


def mlp(m, sizes=(512, 512, 512, 10), batch=256):
    """Dense layers with rectifiers."""
    *hidden, head = (
        m.param(f"W{i}", m.rng.normal(0, rows**-0.5, (rows, columns)))
        for i, (rows, columns) in enumerate(itertools.pairwise(sizes))
    )

    def loss(h, y):
        for w in hidden:
            h = m.relu(h @ w)
        return m.loss(h @ head, y)

    rng = np.random.default_rng(1)
    return loss, (np.float32(rng.normal(size=(batch, sizes[0]))), rng.integers(10, size=batch))


MODELS = {"gpt": gpt, "resnet": resnet, "mobile": mobile, "mlp": mlp}
