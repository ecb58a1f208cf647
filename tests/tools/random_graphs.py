"""The generator of the fuzzer's graphs.

A graph grows by *moves*, each of which applies an op to a recent value. A move is made only on a
value that meets its precondition, so symfx has no reason to refuse one, and nothing here catches
an exception. Each move also says which shape its result must have, without asking symfx.

Data are small multiples of a half, and a value is *exact* until a move may round it. Only exact
values reach a discontinuous op, where a last bit would change everything.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import symfx as sx
import symfx.tensor as T

from tools.graph_builder import DTYPES, EXTENTS, RandomGraph, Value

MOVING = sx.DynamicFixed(8, initial_range=3, interval=1)
PRECISIONS = [
    dict(compute=sx.Fixed(8, 3), inputs="compute"),
    dict(compute=sx.Fixed(6, 1, overflow="wrap", rounding="down"), storage=None),
    dict(compute=MOVING, storage=sx.DynamicFixed(12, initial_range=3, interval=1)),
    dict(compute=MOVING, inputs="compute", accumulator=sx.Accumulator(None)),
    dict(compute=sx.Fixed(6, 1), inputs="compute", accumulator=sx.Accumulator(9, "wrap")),
    dict(compute=sx.Fixed(7, 2, rounding="stochastic"), placement="operands"),
    dict(compute=sx.Float(3, 2, saturate=True), accumulator=sx.Float(5, 4, saturate=True)),
    dict(compute=sx.Float(3, 2, rounding="stochastic", saturate=True)),
    dict(compute=sx.MX(sx.float_format("float4_e2m1fn"), block=4)),
]

MOST_EXACT_STEPS = 7
"""A loop that multiplies its state in every step would round after more steps than this."""

WINDOW = (2, 3)


def result(x, shape, *operands, rounds=False):
    """The value that an op gives. It is exact if its operands are, unless the op `rounds`."""
    exact = not rounds and all(operand.exact for operand in operands)
    return Value(x, tuple(shape), exact, operands)


def as_images(a):
    """The value with axes of one in front, up to (batch, channels, height, width)."""
    missing = 4 - a.ndim
    return result(T.shape_padleft(a.x, missing), (1,) * missing + a.shape, a)


def count_windows(extent, size, stride):
    """How many windows a pooling takes to cover an axis. The last may be cut short."""
    starts = range(0, extent, stride)
    return len([start for start in starts if start == 0 or start - stride + size < extent])


class Move(NamedTuple):
    """A way to extend a graph from one of its values, and the precondition on that value."""

    make: Callable[[RandomGraph, Value], Value | None]
    suits: Callable[[RandomGraph, Value], bool]


def move(suits=lambda graph, a: True):
    """A decorator that gives a function its precondition."""
    return lambda make: Move(make, suits)


@move()
def arithmetic(graph, a):
    """A sum, difference or product. Booleans have no difference."""
    b = graph.second_operand(a)
    options = [T.add, T.mul] if a.is_bool and b.is_bool else [T.add, T.sub, T.mul]
    left, right = graph.one_of((a, b), (b, a))
    y = graph.one_of(*options)(left.x, right.x)
    return result(y, np.broadcast_shapes(a.shape, b.shape), a, b)


@move()
def smooth(graph, a):
    """A nonlinearity that rounds."""
    options = [T.tanh, T.nnet.sigmoid, T.nnet.softplus]
    if not a.is_bool:
        options.append(T.nnet.softsign)
    return result(graph.one_of(*options)(a.x), a.shape, a, rounds=True)


@move(lambda graph, a: a.is_float and a.ndim > 0)
def softmax(graph, a):
    """A softmax along any axis."""
    shape = np.atleast_2d(a.zeros()).shape  # As in Theano, a vector gives a matrix of one row.
    return result(T.nnet.softmax(a.x, graph.axis(a)), shape, a, rounds=True)


@move(lambda graph, a: a.exact)
def discontinuous(graph, a):
    """A comparison, or an op whose value or gradient follows from one."""
    b = graph.second_operand(a, lambda value: value.exact)
    options = [T.maximum, T.minimum, T.lt, T.eq, lambda x, y: T.switch(x > y, x, -1)]
    if not b.is_bool:
        options.append(lambda x, y: T.floor(x) + T.nnet.relu(y))
    return result(graph.one_of(*options)(a.x, b.x), np.broadcast_shapes(a.shape, b.shape), a, b)


@move(lambda graph, a: a.exact and a.is_float)
def quantize(graph, a):
    """A quantizer placed by hand."""
    number = graph.one_of(sx.Fixed(4, 1), sx.Fixed(9, 0), sx.Float(3, 1))
    return result(sx.quantize(a.x, number), a.shape, a)


@move()
def view(graph, a):
    """The same elements in another arrangement."""
    order = graph.rng.permutation(a.ndim).tolist()
    shape = [a.shape[axis] for axis in order]
    function = graph.one_of(
        lambda library, x: x.transpose(order),
        lambda library, x: x.reshape(shape),
        lambda library, x: x.flatten(),
        lambda library, x: x[None],
        lambda library, x: library.tile(x, 2),
    )
    return result(function(T, a.x), function(np, a.zeros()).shape, a)


@move()
def reduce(graph, a):
    """A reduction over any set of axes. An empty axis has no extreme."""
    axes = tuple(axis for axis in range(a.ndim) if graph.chance(0.6))
    keepdims = graph.chance(0.5)
    options = [T.sum, T.sum]
    if a.exact:
        options.append(T.any)
    if a.exact and all(a.shape[axis] for axis in axes):
        options += [T.max, T.min, T.argmax]
    y = graph.one_of(*options)(a.x, axes, keepdims=keepdims)
    return result(y, a.zeros().sum(axes, keepdims=keepdims).shape, a)


@move(lambda graph, a: a.ndim > 0)
def along_an_axis(graph, a):
    """A running sum, or a sort."""
    function = graph.one_of(T.cumsum, T.sort) if a.exact else T.cumsum
    return result(function(a.x, graph.axis(a)), a.shape, a)


@move(lambda graph, a: a.ndim > 0)
def product(graph, a):
    """A product with a new matrix or with its own transpose, perhaps in fixed point."""
    fits_itself = a.ndim < 3 or (a.ndim == 3 and a.shape[1] == a.shape[2] and max(a.shape) < 17)
    if fits_itself and graph.chance(0.5):
        b = result(a.x.T, a.shape[::-1], a)
    else:
        b = graph.leaf((a.shape[-1], graph.one_of(*EXTENTS)))
    operands = [a.x, b.x]
    if a.exact and a.is_float and b.is_float and graph.chance(0.5):
        operands = [sx.quantize(x, sx.Fixed(8, 1)) for x in operands]
    return result(T.dot(*operands), np.dot(a.zeros(), b.zeros()).shape, a, b)


def convolved(graph, images, filters, border, strides=(1, 1)):
    """A convolution of two values, with the shape that its windows give."""
    shape = [images.shape[0], filters.shape[0]]
    for extent, size, stride in zip(images.shape[2:], WINDOW, strides, strict=True):
        padding = size - 1 if border == "full" else size // 2
        shape.append(len(range(0, extent + 2 * padding - size + 1, stride)))
    y = T.nnet.conv2d(images.x, filters.x, border_mode=border, subsample=strides)
    return result(y, shape, images, filters)


@move()
def convolve(graph, a):
    """A strided convolution with new filters."""
    images = as_images(a)
    filters = graph.leaf((2, images.shape[1], *WINDOW), ["float32"])
    return convolved(graph, images, filters, "full", strides=(1, 2))


@move()
def pool(graph, a):
    """A pooling whose windows overlap along one axis, and may overhang."""
    images = as_images(a)
    mode = graph.one_of("max", "max", "sum") if a.exact else "sum"
    y = T.signal.pool.pool_2d(images.x, WINDOW, stride=2, mode=mode)
    pairs = zip(images.shape[2:], WINDOW, strict=True)
    counts = [count_windows(extent, size, stride=2) for extent, size in pairs]
    return result(y, [*images.shape[:2], *counts], a)


@move()
def index(graph, a):
    """A part of a value."""
    key = graph.key(a)
    return result(a.x[key], a.zeros()[key].shape, a)


@move()
def change_a_part(graph, a):
    """A value with a part set or added to. Floats cannot go into integers."""
    key = graph.key(a)
    shape = a.zeros()[key].shape
    if a.is_float:
        b = graph.partner(shape)
    else:
        integers = [dtype for dtype in DTYPES if not dtype.startswith("float")]
        b = graph.partner(shape, lambda value: not value.is_float, integers)
    y = graph.one_of(T.inc_subtensor, T.set_subtensor)(a.x[key], b.x)
    return result(y, a.shape, a, b)


@move(lambda graph, a: a.ndim > 0)
def join(graph, a):
    """A concatenation with a value of the same shape."""
    b = graph.recent([value for value in graph.values if value.shape == a.shape])
    axis = graph.axis(a)
    shape = np.concatenate([a.zeros(), b.zeros()], axis).shape
    return result(T.concatenate([a.x, b.x], axis), shape, a, b)


def scanned(graph, step, a, b):
    """One of the two states of a loop over the rows of `a`. Its `step` also reads `b`."""
    dtype = graph.one_of("float32", "float32", "float64")
    if "float64" in (a.x.dtype, b.x.dtype):
        dtype = "float64"
    start = T.ones(a.x.shape[1:], dtype)
    states, _ = sx.scan(step, a.x, [start, start], go_backwards=graph.chance(0.5))
    return result(graph.one_of(*states), a.shape, a, b, rounds=not graph.trains)


@move(lambda graph, a: a.ndim > 0 and (a.shape[0] <= MOST_EXACT_STEPS or not graph.trains))
def loop(graph, a):
    """A loop over the rows of a value, with two states that feed each other."""
    b = graph.partner(a.shape[1:])
    nonlinearity = abs if graph.trains else T.tanh
    step = graph.one_of(
        lambda row, h, g: (g, h + row * b.x),
        lambda row, h, g: (row - h, nonlinearity(h) * b.x),
    )
    return scanned(graph, step, a, b)


@move(lambda graph, a: a.ndim > 1)
def recurrent_layer(graph, a):
    """A loop whose state is multiplied by a weight in each step."""
    W = graph.weight(a.shape[-1], a.shape[-1])
    return scanned(graph, lambda row, h, g: ((T.dot(h, W.x) + row).clip(-2, 2), g), a, W)


def activated(graph, z):
    """A layer's result, perhaps through a nonlinearity that keeps it exact."""
    return result(graph.one_of(z.x, T.nnet.relu(z.x), z.x.clip(-1, 1)), z.shape, z)


@move(lambda graph, a: a.ndim > 0)
def dense_layer(graph, a):
    """A product with a new weight, usually with a bias."""
    width = graph.one_of(*EXTENTS)
    W = graph.weight(a.shape[-1], width)
    z = result(T.dot(a.x, W.x), np.dot(a.zeros(), W.zeros()).shape, a, W)
    if graph.chance(0.7):
        bias = graph.weight(width)
        z = result(z.x + bias.x, z.shape, z, bias)
    return activated(graph, z)


@move(lambda graph, a: a.ndim > 2)
def convolutional_layer(graph, a):
    """A convolution with a new weight."""
    images = as_images(a)
    # Half of the padding leaves no room for a filter in an image without columns.
    border = graph.one_of("full", "half") if a.shape[-1] else "full"
    return activated(graph, convolved(graph, images, graph.weight(3, a.shape[-3], *WINDOW), border))


def cost_of(graph, a):
    """A scalar to differentiate, in which the elements of `a` count unequally."""
    b = graph.partner(a.shape)
    return result((a.x * b.x).sum(), (), a, b)


@move(lambda graph, a: a.is_float)
def gradient(graph, a):
    """A gradient, nearly always with respect to a value that the cost is computed from."""
    cost = cost_of(graph, a)
    candidates = a.ancestry() if graph.chance(0.9) else graph.values
    wrt = graph.one_of(*[value for value in candidates if value.is_float])
    y = sx.grad(cost.x, wrt.x, disconnected_inputs="ignore")
    return result(y, wrt.shape, cost, rounds=True)


def can_descend(graph, a):
    """Whether `a` is a float that is computed from a weight, and may be differentiated."""
    reads_a_weight = any(value in graph.weights for value in a.ancestry())
    return a.is_float and reads_a_weight


@move(can_descend)
def descend(graph, a):
    """Update every weight by gradient descent, perhaps with momentum."""
    weights = [W.x for W in graph.weights]
    gradients = sx.grad(cost_of(graph, a).x, weights, disconnected_inputs="ignore")
    has_momentum = graph.chance(0.5)
    for W, direction in zip(weights, gradients, strict=True):
        if has_momentum:
            velocity = graph.shared(np.zeros_like(graph.state[W])).x
            direction = graph.updates[velocity] = velocity / 2 + direction
        graph.updates[W] = W - direction / 4


@move(lambda graph, a: bool(graph.state))
def update(graph, a):
    """Update a shared variable: from `a` if it fits, or else in a part."""
    targets = [Value(x, data.shape) for x, data in graph.state.items()]
    alike = [target for target in targets if target.shape == a.shape]
    target = graph.one_of(*alike) if alike and graph.chance(0.5) else graph.one_of(*targets)
    if target.shape != a.shape:
        new = change_a_part.make(graph, target).x
    elif target.is_float:
        new = graph.one_of(a.x, target.x + a.x).astype(target.x.dtype)
    else:
        new = target.x[...]
    graph.updates[target.x] = new


# A move that is repeated is drawn more often.
COMMON_MOVES = [arithmetic] * 4 + [view, reduce, index, product, discontinuous] * 2
COMMON_MOVES += [quantize, along_an_axis, convolve, pool, change_a_part, join, loop, loop]
PLAIN_MOVES = COMMON_MOVES + [smooth, softmax] + [gradient, update] * 4
LAYERS = [dense_layer] * 6 + [convolutional_layer] * 4 + [recurrent_layer]
TRAINING_MOVES = COMMON_MOVES + LAYERS + [descend] * 2
"""These keep values exact, since a precision may round any of them."""


class Recipe(NamedTuple):
    """All that decides a random graph. It shrinks by leaving steps out."""

    steps: list[tuple[tuple[int, int], list[Move]]]
    """The seed of each move, and the moves that it is drawn from."""

    precision: dict | None
    """The arguments of `sx.Precision`, if the graph trains."""

    dynamic: bool
    """Whether the kernels get their extents at run time."""

    def build(self, finite=False):
        """Make the moves, and return the graph. If `finite`, no leaf holds NaN or infinity."""
        graph = RandomGraph(trains=self.precision is not None, finite=finite)
        for seed, moves in self.steps:
            graph.grow(seed, moves)
        return graph


def recipe_of(number):
    """The recipe with this number. Every fourth trains, with each precision in turn."""
    count = 6 + number % 11
    if number % 4 == 3:
        precision = PRECISIONS[number // 4 % len(PRECISIONS)]
        choices = [TRAINING_MOVES] * count + [LAYERS, [descend]]
    else:
        precision = None
        choices = [PLAIN_MOVES] * count
    steps = [((number, step), moves) for step, moves in enumerate(choices, 1)]
    dynamic = np.random.default_rng(number).random() < 1 / 3
    return Recipe(steps, precision, dynamic)
