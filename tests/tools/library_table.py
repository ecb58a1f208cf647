"""The composed layers, each beside a plain loop, SciPy or PyTorch."""

import itertools

import numpy as np
import pytest
from scipy import linalg, signal, special
from scipy.special import expit

import symfx.tensor as T
from symfx import nn, optim
from symfx.tensor.nnet import abstract_conv, blocksparse, bn

from tools.op_table import Arg, Row


def reals(*shape):
    return Arg(shape, -1, 1)


def below(high, *shape, low=0):
    return Arg(shape, low, high, "int32")


def joined(module, parts):
    return module.concatenate([part.flatten() for part in parts])


def several(build, oracle, *args, **options):
    """For a function with several results."""
    return Row(
        lambda *xs: joined(T, build(*xs)), lambda *xs: joined(np, oracle(*xs)), args, **options
    )


def in_torch(name):
    def call(*args, **options):
        torch = pytest.importorskip("torch")
        given = [torch.tensor(x) if isinstance(x, np.ndarray) else x for x in args]
        return getattr(torch.nn.functional, name)(*given, **options).numpy()

    return call


def lstm(z, V, h, c, mask, order=1):
    h, c, y = np.array(np.broadcast_to(h, c.shape)), c.copy(), np.zeros((len(z), *c.shape))
    for t, b in itertools.product(range(len(z))[::order], range(len(c))):
        if mask[t, b]:
            i, f, o, g = np.split(z[t, b] + h[b] @ V, 4)
            c[b] = expit(f) * c[b] + expit(i) * np.tanh(g)
            y[t, b] = h[b] = expit(o) * np.tanh(c[b])
    return y, h, c


def blstm(z, V, c, mask):
    (y, _, c), (y_b, _, c_b) = lstm(z, V, 0.0, c, mask), lstm(-z, 2 * V, 0.0, 0 * c, mask, -1)
    return np.concatenate([y, y_b], -1), np.concatenate([c, c_b], -1)


def gru(x, W, mask):
    h, y = np.zeros(x.shape[2:]), np.zeros(x.shape[1:])
    for t, b in zip(*mask.nonzero(), strict=True):
        u, r = (expit(x[k, t, b] + h[b] @ W[k]) for k in (1, 2))
        y[t, b] = h[b] = u * np.tanh(x[0, t, b] + (r * h[b]) @ W[0]) + (1 - u) * h[b]
    return y, h


def lstm_2d(x, W, V_h, V_v, bias, sizes):
    result = np.zeros((len(W), len(x), V_h.shape[1], *x.shape[2:]))
    for d, b in np.ndindex(result.shape[:2]):
        down, right, states = -1 if d >= 2 else 1, -1 if d % 2 else 1, {}
        for i, j in itertools.product(range(sizes[b][0])[::down], range(sizes[b][1])[::right]):
            before = ((i, j - right), (i - down, j))
            (h_h, c_h), (h_v, c_v) = (states.get(at, np.zeros((2, V_h.shape[1]))) for at in before)
            *gates, g = np.split(x[b, :, i, j] @ W[d] + h_h @ V_h[d] + h_v @ V_v[d] + bias[d], 5)
            let_in, f, share, o = expit(gates)
            c = f * (share * c_v + (1 - share) * c_h) + let_in * np.tanh(g)
            states[i, j] = o * np.tanh(c), c
            result[d, b, :, i, j] = states[i, j][0]
    return result


def ctc(x, labels, lengths):
    """Over all paths."""
    p, totals = special.softmax(x, -1), np.zeros(len(labels))
    for b, label in enumerate(labels):
        for path in itertools.product(range(x.shape[2]), repeat=lengths[b]):
            if [k for k, _ in itertools.groupby(path) if k] == [k for k in label if k >= 0]:
                totals[b] += p[range(lengths[b]), b, path].prod()
    return -np.log(totals)


def best_path(x, lengths):
    paths = [x[:n, b].argmax(1) for b, n in enumerate(lengths)]
    words = [[k for k, _ in itertools.groupby(path) if k] for path in paths]
    return np.array([word + [-1] * (len(x) - len(word)) for word in words])


def local(x, w):
    """With a border of 1, strides (2, 1), dilation (1, 2) and two groups."""
    x, y = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), np.zeros((len(x), *w.shape[:3]))
    for b, f, i, j in np.ndindex(y.shape):
        window = x[b, f // 2 :, 2 * i :, j::2][:1, :2, :2]
        y[b, f, i, j] = (window * w[f, i, j, :, ::-1, ::-1]).sum()
    return y


def adjoint(linear, shape, g):
    units = np.eye(np.prod(shape)).reshape(-1, *shape)
    return np.reshape([(linear(unit) * g).sum() for unit in units], shape)


def prob_max_pool(z, top_down):
    p, h = np.zeros(top_down.shape), np.zeros(z.shape)
    for b, c, i, j in np.ndindex(p.shape):
        window = np.s_[b, c, 2 * i : 2 * i + 2, 3 * j : 3 * j + 3]
        on = special.softmax([*z[window].ravel(), -top_down[b, c, i, j]])[:-1]
        p[b, c, i, j], h[window] = on.sum(), on.reshape(z[window].shape)
    return p, h


def fractional_pool(x):
    y = np.full((2, 2, 3, 2), 7.0)
    for b, c, i, j in np.ndindex(y.shape):
        (top, bottom), (left, right) = [0, *ROWS[b]][i : i + 2], [0, *COLUMNS[b]][j : j + 2]
        if min(bottom, right) >= 0:
            y[b, c, i, j] = x[b, c, top : bottom + 1, left : right + 1].max()
    return y


def sample_boxes(x):
    y = np.zeros((2, 9 * 2 + 2, *BOXES.shape[1:3]))
    for b, s, t, i, j in np.ndindex(*BOXES.shape[:3], 3, 3):
        x0, y0, x1, y1 = BOXES[b, s, t]
        row = int(np.clip(4 * (y0 + i * (y1 - y0) / 2), 0, 3) + 0.5)
        column = int(np.clip(5 * (x0 + j * (x1 - x0) / 2), 0, 4) + 0.5)
        y[b, (3 * i + j) * 2 :][:2, s, t], y[b, -2:, s, t] = (
            x[b, :, row, column],
            (y1 - y0, x1 - x0),
        )
    return y


def batch_norm(x, gamma, beta, old):
    mean, var = old.copy(), old**2
    torch = pytest.importorskip("torch")
    running = map(torch.from_numpy, (mean, var))
    out = in_torch("batch_norm")(x, *running, gamma, beta, True, 0.25, 1e-4)
    return out, x.mean((0, 2, 3)), (x.var((0, 2, 3)) + 1e-4) ** -0.5, mean, var


def h_softmax(x, W1, b1, W2, b2):
    classes = special.softmax(x @ W1 + b1, 1)
    within = [special.softmax(x @ W + b, 1) for W, b in zip(W2, b2, strict=True)]
    return np.stack([classes[:, o // 4] * within[o // 4][:, o % 4] for o in range(7)], 1)


def block_dot(W, h, rows, bias, columns):
    result = bias[columns]
    for b, i, j in np.ndindex(*rows.shape, columns.shape[1]):
        result[b, j] += h[b, i] @ W[rows[b, i], columns[b, j]]
    return result


def block_outer(W, x, y, rows, columns):
    W = W.copy()
    for b, i, j in np.ndindex(*rows.shape, columns.shape[1]):
        W[rows[b, i], columns[b, j]] += 0.5 * np.outer(x[b, i], y[b, j])
    return W


def stdp(spikes, history, W):
    sums = np.zeros((len(spikes), *W.shape))
    for b, f, c, i, j, y, x in np.ndindex(*sums.shape, *spikes.shape[2:]):
        row, column = y + i - W.shape[2] // 2, x + j - W.shape[3] // 2
        if 0 <= row < history.shape[2] and 0 <= column < history.shape[3]:
            sums[b, f, c, i, j] += spikes[b, f, y, x] * (1 if history[b, c, row, column] else -1)
    return W * (1 - W) * sums


def lwta(x):
    y = np.zeros_like(x)
    for row, start in itertools.product(range(len(x)), (0, 3, 6)):
        at = row, start + x[row, start : start + 3].argmax()
        y[at] = x[at]
    return y


def pairs(z):
    return np.stack([z.real, z.imag], -1)


def complexes(x):
    return x[..., 0] + 1j * x[..., 1]


def convolved(x, w, mode):
    return np.array([[sum(map(signal.convolve2d, a, b, [mode] * len(a))) for b in w] for a in x])


IMAGES, MASK = reals(2, 2, 4, 5), below(3, 4, 3)
SIZES, ROWS, COLUMNS = [[3, 2], [1, 4]], [[1, 3, -1], [1, 2, 3]], [[2, 4], [2, -1]]
LABELS, LENGTHS = [[1, 1], [2, 1], [-1, -1], [2, -1]], [4, 2, 3, 1]
BOXES = np.random.default_rng(0).integers(-1, 10, (2, 3, 1, 4)) / 8
LOCAL = dict(border_mode=1, subsample=(2, 1), filter_dilation=(1, 2), num_groups=2, unshared=True)
LOCAL_FILTERS, LOCAL_MAPS = reals(4, 3, 5, 1, 2, 2), reals(2, 4, 3, 5)
TWO_LEVELS = reals(5, 3), reals(3, 2), reals(2), reals(2, 3, 4), reals(2, 4)
BLOCKS, INPUTS, OUTPUTS = reals(3, 2, 4, 2), below(3, 2, 2), below(2, 2, 3)
HOLES = np.array([np.nan, 1, 1], "float32")

LIBRARY = {
    "lstm_cell": several(
        lambda z, c, mask: nn.lstm_cell(z[0], c, mask[0]),
        lambda z, c, mask: lstm(z, np.zeros((2, 8)), 0.0, c, mask)[::2],
        *(reals(1, 3, 8), reals(3, 2), MASK),
    ),
    "lstm": several(nn.lstm, lstm, reals(4, 3, 8), reals(2, 8), reals(2), reals(3, 2), MASK),
    "blstm": several(
        lambda z, V, c, mask: nn.blstm(z, -z, V, 2 * V, c, None, mask),
        *(blstm, reals(4, 3, 4), reals(1, 4), reals(3, 1), MASK),
    ),
    "gru": several(
        lambda x, W, mask: nn.gru(x[0], x[1], x[2], W[0], W[1], W[2], mask=mask),
        *(gru, reals(3, 4, 3, 2), reals(3, 2, 2), MASK),
    ),
    **{
        f"lstm_2d_{D}": Row(
            lambda *xs, sizes=sizes: nn.lstm_2d(*xs, sizes),
            lambda *xs, sizes=sizes: lstm_2d(*xs, sizes or [(3, 4)] * 2),
            (reals(2, 1, 3, 4), reals(D, 1, 5 * n), *[reals(D, n, 5 * n)] * 2, reals(D, 5 * n)),
        )
        for D, n, sizes in ((1, 2, None), (4, 1, SIZES))
    },
    "ctc": Row(
        lambda x: T.nnet.ctc.ctc(x, LABELS, LENGTHS), lambda x: ctc(x, LABELS, LENGTHS), (reals(4, 4, 3),)
    ),
    "best_path": Row(T.nnet.ctc.best_path, best_path, (reals(9, 4, 3), below(10, 4))),
    "conv3d": Row(
        lambda x, w: T.nnet.conv3d(x, w, None, None, (1, 0, 1), (2, 1, 1), False, (1, 1, 2), 2),
        lambda x, w: in_torch("conv3d")(x, w, None, (2, 1, 1), (1, 0, 1), (1, 1, 2), 2),
        (reals(1, 2, 4, 2, 3), reals(4, 1, 3, 1, 2)),
    ),
    "conv3d_transposed": Row(
        lambda g, w: abstract_conv.conv3d_grad_wrt_inputs(g, w, (1, 1, 5, 4, 2), None, 0, 2, False),
        lambda g, w: in_torch("conv_transpose3d")(g, w, None, 2, 0, (1, 0, 0)),
        (reals(1, 2, 2, 2, 1), reals(2, 1, 2, 2, 2)),
    ),
    "local": Row(lambda x, w: T.nnet.conv2d(x, w, **LOCAL), local, (IMAGES, LOCAL_FILTERS)),
    "local_adjoints": several(
        lambda x, w, g: [
            abstract_conv.conv2d_grad_wrt_inputs(g, w, IMAGES.shape, **LOCAL),
            abstract_conv.conv2d_grad_wrt_weights(x, g, LOCAL_FILTERS.shape, **LOCAL),
        ],
        lambda x, w, g: [
            adjoint(lambda unit: local(unit, w), x.shape, g),
            adjoint(lambda unit: local(x, unit), w.shape, g),
        ],
        *(IMAGES, LOCAL_FILTERS, LOCAL_MAPS),
        gradient=False,
    ),
    "prob_max_pool_2d": several(
        lambda z, t: T.nnet.prob_max_pool_2d(z, (2, 3), t), prob_max_pool, IMAGES, reals(2, 2, 2, 2)
    ),
    "fractional_max_pool_2d": Row(
        lambda x: T.nnet.fractional_max_pool_2d(x, ROWS, COLUMNS, 7), fractional_pool, (IMAGES,)
    ),
    "mask_images": Row(
        lambda x: T.nnet.mask_images(x, SIZES, -3),
        lambda x: np.array([
            np.pad(a[:, :h, :w], [(0, 0), (0, 4 - h), (0, 5 - w)], constant_values=-3)
            for a, (h, w) in zip(x, SIZES, strict=True)
        ]),
        (IMAGES,),
    ),
    "cross_map_norm": several(
        lambda x: [T.nnet.cross_map_norm(x, 4, 0.5, 0.75, 2, blocked) for blocked in (False, True)],
        lambda x: [
            in_torch("local_response_norm")(x, 4, 0.5 * 4, 0.75, 2),
            np.hstack([a * (2 + (a**2).sum(1, keepdims=True) / 2) ** -0.75 for a in np.hsplit(x, [4])]),
        ],
        reals(2, 6, 1, 3),
    ),
    "batch_normalization_train": several(
        lambda x, g, b, old: bn.batch_normalization_train(x, g, b, "spatial", 1e-4, 0.25, old, old**2),
        *(batch_norm, IMAGES, reals(2), reals(2), reals(2)),
    ),
    "batch_normalization_test": Row(
        lambda x, g, b: bn.batch_normalization_test(x, g, b, -b, g**2 + 1, (0, 1), 0.5),
        lambda x, g, b: (x + b) / np.sqrt(g**2 + 1.5) * g + b,
        (reals(2, 3, 4), reals(4), reals(4)),
    ),
    "sample_boxes": Row(lambda x: T.nnet.sample_boxes(x, BOXES, 3), sample_boxes, (IMAGES,)),
    "softmax_cross_entropy": several(
        lambda x, t, y: [nn.softmax_cross_entropy(*pair) for pair in ((x, t), (x, y), (x[0, 0], y[0, 0]))],
        lambda x, t, y: [
            -(target * special.log_softmax(z, -1)).sum(-1)
            for z, target in ((x, t), (x, np.eye(4)[y]), (x[0, 0], np.eye(4)[y[0, 0]]))
        ],
        *(reals(2, 3, 4), reals(2, 3, 4), below(4, 2, 3)),
    ),
    "crossentropy_with_bias": several(
        lambda x, b, y: T.nnet.crossentropy_softmax_argmax_1hot_with_bias(x, b, y),
        lambda x, b, y: [-special.log_softmax(x + b, 1)[range(3), y], special.softmax(x + b, 1), (x + b).argmax(1)],
        *(reals(3, 4), reals(4), below(4, 3)),
    ),
    "class_errors": several(
        lambda p, y: [nn.class_errors(p, y), nn.class_errors(p, y, 0.1)],
        lambda p, y: [p.argmax(1) != y, (p.argmax(1) != y) | (p.max(1) < 0.6)],
        *(reals(20, 2), below(2, 20)),
    ),
    "h_softmax": several(
        lambda y, x, *ws: [T.nnet.h_softmax(x, 5, 7, 2, 4, *ws, target) for target in (None, y)],
        lambda y, *xs: [h_softmax(*xs), h_softmax(*xs)[range(5), y[:, 0]]],
        *(below(7, 5, 1), *TWO_LEVELS),
    ),
    "sparse_block_dot": Row(
        blocksparse.sparse_block_dot, block_dot, (BLOCKS, reals(2, 2, 4), INPUTS, reals(2, 2), OUTPUTS)
    ),
    "sparse_block_outer": Row(
        lambda *xs: blocksparse.sparse_block_outer(*xs, 0.5),
        block_outer,
        (BLOCKS, reals(2, 2, 4), reals(2, 3, 2), INPUTS, OUTPUTS),
    ),
    "solve": several(
        lambda a, b: [T.slinalg.solve(T.triu(a)[::-1] + 2 * T.eye(4)[::-1], z) for z in (b, b[:, 0])],
        lambda a, b: [linalg.solve((np.triu(a) + 2 * np.eye(4))[::-1], z) for z in (b, b[:, 0])],
        *(reals(4, 4), reals(4, 2)),
    ),
    "rfft": several(
        lambda x: [T.fft.rfft(x), T.fft.rfft(x[0], "ortho")],
        lambda x: [pairs(np.fft.rfft2(x)), pairs(np.fft.rfft(x[0], norm="ortho"))],
        reals(2, 3, 5),
    ),
    "irfft": several(
        lambda z: [T.fft.irfft(z), T.fft.irfft(z, "ortho", True), T.fft.irfft(z[0], "no_norm")],
        lambda z: [
            np.fft.irfft2(complexes(z)),
            np.fft.irfft2(complexes(z), (3, 5), norm="ortho"),
            np.fft.irfft(complexes(z[0]), norm="forward"),
        ],
        reals(2, 3, 3, 2),
    ),
    "long_rfft": several(
        lambda x: [T.fft.rfft(x[:, :n], "ortho") for n in (70, 401)],
        lambda x: [pairs(np.fft.rfft(x[:, :n], norm="ortho")) for n in (70, 401)],
        reals(2, 401),
        gradient=False,
    ),
    "batched_complex_dot": Row(
        T.fft.batched_complex_dot,
        lambda a, b: pairs(complexes(a) @ complexes(b)),
        (reals(2, 1, 3, 2), reals(2, 3, 2, 2)),
    ),
    "conv2d_fft": several(
        lambda x, w: [T.fft.conv2d_fft(x, w, mode) for mode in ("valid", "full")],
        lambda x, w: [convolved(x, w, mode) for mode in ("valid", "full")],
        *(reals(1, 2, 4, 5), reals(3, 2, 3, 2)),
    ),
    "stdp": Row(T.nnet.stdp, stdp, (below(2, 2, 2, 3, 4), below(2, 2, 1, 3, 4), reals(2, 1, 3, 2))),
    "lwta": Row(lambda x: T.nnet.lwta(x, 3), lwta, (reals(4, 7),)),
    "missing_values": several(
        lambda a: [T.nnet.nan_to_zero(a + HOLES), nn.masked_difference(a, a[::-1] + HOLES)],
        lambda a: [np.nan_to_num(a + HOLES), np.nan_to_num(a - a[::-1] - HOLES)],
        reals(3),
    ),
    "sparsity": several(
        lambda a: nn.sparsity(T.nnet.relu(a)), lambda a: [a.clip(0).mean(), (a <= 0).mean()], reals(3, 4)
    ),
    "max_norm": Row(
        lambda w: optim.max_norm(w, 1.0), lambda w: w / np.linalg.norm(w, axis=0).clip(1), (reals(3, 6),)
    ),
}  # fmt: skip
