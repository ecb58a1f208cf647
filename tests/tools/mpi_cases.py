"""What test_parallel.py runs on every rank: mpi_cases.py DEVICE CASE...

The oracle of a divided function is the same function on one rank.
"""

import pickle
import sys
from collections import Counter

import numpy as np
import pytest
from mpi4py import MPI
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx import nn, ops, optim
from symfx.graph import toposort

import fuzz
from tools.faults import plant_chosen_fault
from tools.random_graphs import recipe_of

WORLD, DEVICE = MPI.COMM_WORLD, sys.argv[1]
OPTIONS = dict(device=DEVICE, lazy=True)
BATCH = 7  # which no usual number of ranks divides


def classifier(layers, shape):
    model = nn.Sequential(shape, [*layers, nn.Softmax(3, dropout=0.5)], seed=0)
    x, y, rng = T.TensorType("float32", [None, *shape])("x"), T.ivector(), np.random.default_rng(0)
    model.weights[-1].set_value(rng.normal(0, 0.3, model.weights[-1].get_value().shape))
    loss = T.nnet.categorical_crossentropy(model(x, training=True), y).mean()
    return (
        {x: rng.normal(size=(BATCH, *shape)), y: rng.integers(3, size=BATCH)},
        0,
        loss,
        model.params,
    )


def dense():
    return classifier([nn.Maxout(40, 2)], (60,))


def convolutional():
    layers = [nn.ConvMaxout(2, 2, 3, pad=1, pool=3, pool_stride=2), nn.ConvMaxout(2, 2, 2)]
    return classifier(layers, (2, 6, 6))


def weights(*shapes):
    rng = np.random.default_rng(1)
    return [sx.shared(np.float32(rng.normal(0, 0.3, s)), f"W{i}") for i, s in enumerate(shapes)]


def recurrent():
    words, (E, U, V, b) = T.imatrix(), (params := weights((9, 4), (4, 5), (5, 5), (5,)))
    step = lambda row, h: T.tanh(row + T.dot(h, V) + b)  # noqa: E731
    states = sx.scan(step, T.dot(E[words], U), T.zeros([words.shape[1], 5]))[0]
    return {words: np.random.default_rng(0).integers(9, size=(3, BATCH))}, 1, states.var(), params


def normalised():
    x, (W, gamma, beta, V) = T.matrix(), (params := weights((4, 5), (5,), (5,), (5, 2)))
    h = T.nnet.bn.batch_normalization_train(T.dot(x, W), gamma, beta)[0]
    data = np.random.default_rng(0).normal(size=(BATCH, 4))
    return {x: data}, 0, T.sqr(T.dot(T.nnet.relu(h), V) - 1).mean(), params


def trained(model, options, comm):
    """The function, and its losses and state after a few steps, one with a shorter batch."""
    data, axis, loss, params = model()
    f = sx.function(
        list(data),
        loss,
        optim.momentum(loss, params, 0.125, 0.5),
        precision=options and sx.Precision(**options),
        parallel=dict.fromkeys(data, axis),
        comm=comm,
        **OPTIONS,
    )
    losses = [f(*(a.take(range(n), axis) for a in data.values())) for n in (5, 1, BATCH, BATCH)]
    return f, [*losses, *(x.get_value() for x in f.graph.updates)]


def exchanges(f):
    nodes = toposort(f.passes["partition"].roots)
    return [(n.op.kind, n.outputs[0]) for n in nodes if isinstance(n.op, ops.Exchange)]


def compared(model, options, check):
    (f, found), (_, expected) = (trained(model, options, c) for c in (WORLD, MPI.COMM_SELF))
    for pair in zip(found, expected, strict=True):
        check(*pair)
    assert len(set(WORLD.allgather(pickle.dumps(found)))) == 1
    return f


def exact(bits, **options):
    number = sx.DynamicFixed(bits, initial_range=3, interval=1, **options)
    return dict(compute=number, inputs=number, accumulator=sx.Accumulator(None))


def close(found, expected):
    assert_allclose(found, expected, 1e-4, 1e-5)


def exact_sums():
    for bits, dtype in ((10, "int32"), (20, "float64"), (32, "float64")):
        f = compared(dense, exact(bits), assert_array_equal)
        assert {y.dtype for _, y in exchanges(f) if y.type.shape == (60, 80)} == {dtype}
        assert [y.type.shape for kind, y in exchanges(f) if kind == "gather"] == [(BATCH, 1, 1)]


def exact_models():
    compared(dense, exact(8, rounding="stochastic"), assert_array_equal)
    compared(convolutional, exact(10), assert_array_equal)
    compared(recurrent, exact(10), assert_array_equal)
    compared(normalised, exact(30), assert_array_equal)
    compared(dense, exact(6) | dict(accumulator=sx.Accumulator(9)), assert_array_equal)


def floats():
    for model in (dense, convolutional, normalised):
        assert "gather" not in dict(exchanges(compared(model, None, close)))
    gathered = [y for kind, y in exchanges(compared(recurrent, None, close)) if kind == "gather"]
    assert sorted(y.type.shape for y in gathered) == [(BATCH, 3, 1), (BATCH, 3, 4)]  # the lookup's
    for name in ("fp8", "mxfp4"):
        compared(dense, dict(compute=sx.number_format(name)), close)


def recipes():
    """Blocks, rotations and narrow sums along the batch are those of the whole batch."""
    narrow = sx.recipe("int8", accumulator=sx.Accumulator(15))
    on_cores = sx.recipe("deepseek_fp8", accumulator=sx.Chunked(sx.TensorCore("H100"), 128))
    for recipe in (sx.recipe("nvfp4"), narrow, on_cores):
        compared(dense, dict(compute=recipe), close)


def givens_and_copies():
    data, x, i = sx.shared(np.arange(40.0).reshape(20, 2)), T.dmatrix(), T.iscalar()
    outputs, givens = [x.sum(0), x.argmax(1), x.astype("float16")], {x: data[i * 8 : i * 8 + 8]}
    f = sx.function([i], outputs, givens=givens, parallel=[x], **OPTIONS)
    for own in (f, pickle.loads(pickle.dumps(f))):
        total, best, same = own(2)
        assert (total.tolist(), best.tolist()) == ([140, 144], [1] * 4) and len(exchanges(own)) > 1
        assert_array_equal(same, data.get_value()[16:])
    if WORLD.rank == 0:
        f.check(0)  # which needs no other rank


def failures():
    W, rows = sx.shared(np.ones((4, 2)), "W"), T.ivector("rows")
    f = sx.function([rows], [], {W: W + W[rows].sum()}, parallel=[rows], **OPTIONS)
    good = np.zeros(WORLD.size, "int32")
    with pytest.raises(sx.RankError, match="differ in rows: each must be called with the whole"):
        f(good + WORLD.rank)
    W.set_value(np.full((4, 2), WORLD.rank))
    with pytest.raises(sx.RankError, match="differ in W: give every rank the same seeds"):
        f(good)
    W.set_value(np.ones((4, 2)))
    with pytest.raises(sx.RankError if WORLD.rank else IndexError, match="out of bounds"):
        f([9, *good[1:]])
    f(good)
    assert (W.get_value() == 1 + 2 * WORLD.size).all()

    x = T.matrix()
    codes = sx.quantize(x, sx.Fixed(8, 0))
    square, data = sx.function([x], T.dot(codes.T, codes), parallel=[x], **OPTIONS), np.ones((9, 3))
    assert (square(data) == 9).all()
    data[8, 0] = np.nan
    assert np.isnan(square(data)[0]).all()


def divisible_graph(recipe):
    """A recipe's graph, with finite data if it rounds to a format.

    Ranks add codes as integers, so by design one NaN spoils the whole of such a product.
    """
    graph = recipe.build()
    nodes = toposort([value.x for value in graph.values])
    if recipe.precision or any(isinstance(node.op, ops.Quantize) for node in nodes):
        return recipe.build(finite=True)
    return graph


def random_graphs(first=0, count=60):
    """Check the fuzzer's graphs with the first axis of every argument divided."""
    counts = Counter()
    for number in range(first, first + count):
        recipe = recipe_of(number)
        try:
            with fuzz.strict():
                graph = divisible_graph(recipe)
                way = OPTIONS | {"parallel": [x for x in graph.arguments if x.ndim]}
                (f,) = fuzz.check(graph, recipe, [way], counts)
        except Exception as error:
            error.add_note(f"in graph {number}")
            raise
        if "partition" in f.passes and exchanges(f):
            counts["an exchange"] += 1
    assert counts["an exchange"] > count / 5
    assert counts["a precision"] > count / 5


def many_random_graphs():
    random_graphs(60, 440)


if __name__ == "__main__":
    plant_chosen_fault()
    for case in sys.argv[2:]:
        globals()[case]()
    if WORLD.rank == 0:
        print("passed")
