"""Random graphs, on which a device must agree with NumPy: fuzz.py [--graphs N] [--device cuda] ...

A graph is a list of seeds, one for each move, so it shrinks by leaving some out. Data are small
multiples of a half, and a value counts as `exact` until a move may round it. Only exact values
reach moves that jump, where a last bit would change everything.

Every third graph gets its extents at run time. Every fourth is trained with a precision, and has
only exact moves.
"""

import argparse
import sys
import warnings
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import symfx as sx
import symfx.tensor as T
from symfx.passes.accumulators import AccumulatorError
from symfx.precision.placement import NoMatchError

EXTENTS = [0, 1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5, 7, 17, 40]
DTYPES = ["float32"] * 5 + ["float64"] * 2 + ["int8", "int32", "int64", "uint8", "bool"]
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


class Value(NamedTuple):
    x: sx.Variable
    shape: tuple
    exact: bool = True


class Builder:
    def __init__(self, trains):
        self.pool, self.arguments, self.state, self.updates = [], {}, [], {}
        self.trains, self.weights = trains, []

    def leaf(self, shape=None, dtype=None):
        rng = self.rng
        shape = tuple(rng.choice(EXTENTS, rng.integers(4)).tolist()) if shape is None else shape
        dtype = dtype or rng.choice(DTYPES)
        data = np.asarray(rng.integers(-6, 7, shape) / (2 if "float" in dtype else 1))
        if "float" in dtype and data.size and rng.random() < 0.1:
            data.flat[rng.integers(data.size)] = rng.choice([np.nan, np.inf, -np.inf])
        data, kind = (data % 4 if dtype in ("uint8", "bool") else data).astype(dtype), rng.random()
        if kind < 0.15:
            return Value(T.constant(data), shape)
        if kind < 0.5:
            self.state.append(x := sx.shared(data))
        else:
            self.arguments[x := T.TensorType(dtype, [None] * len(shape))()] = data
        return Value(x, shape)

    def pick(self, wanted=lambda value: True):
        fitting = [value for value in self.pool if wanted(value)]
        if not fitting:
            raise ValueError("no value fits")
        return fitting[-1 - min(len(fitting) - 1, int(self.rng.exponential(2)))]

    def partner(self, shape):
        """A value that broadcasts to the shape."""
        if self.rng.random() < 0.6 and any(value.shape == shape for value in self.pool):
            return self.pick(lambda value: value.shape == shape)
        tail = shape[self.rng.integers(len(shape) + 1) :]
        return self.leaf(tuple(1 if self.rng.random() < 0.2 else n for n in tail))

    def one_of(self, *options):
        return options[self.rng.integers(len(options))]

    def axis(self, a):
        return int(self.rng.integers(len(a.shape)))

    def key(self, a):
        def entry(n):
            low, high = self.rng.integers(-n - 1, n + 2, 2).tolist()
            some = self.rng.integers(-n, n, self.one_of((), (2,), (1,))) if n else slice(None)
            return self.one_of(
                slice(None), slice(low, None), slice(low, high, self.one_of(1, 2, -1)), some
            )

        return tuple(map(entry, a.shape))

    def arithmetic(self, a):
        b = self.partner(a.shape)
        return self.one_of(T.add, T.sub, T.mul)(*self.one_of((a.x, b.x), (b.x, a.x))), b.exact

    def smooth(self, a):
        return self.one_of(T.tanh, T.nnet.sigmoid, T.nnet.softplus, T.nnet.softsign)(a.x), False

    def softmax(self, a):
        return T.nnet.softmax(a.x, self.axis(a)), False

    def jump(self, a):
        a, b = self.pick(lambda value: value.exact), self.partner(a.shape)
        b = b if b.exact else a
        choose = lambda x, y: T.switch(x > y, x, -1)  # noqa: E731
        floor = lambda x, y: T.floor(x) + T.nnet.relu(y)  # noqa: E731
        return self.one_of(T.maximum, T.minimum, T.lt, T.eq, choose, floor)(a.x, b.x), None

    def rounded(self, a):
        a = self.pick(lambda value: value.exact)
        return sx.quantize(a.x, self.one_of(sx.Fixed(4, 1), sx.Fixed(9, 0), sx.Float(3, 1))), None

    def view(self, a):
        order = self.rng.permutation(len(a.shape)).tolist()
        shape = self.rng.permutation(a.shape).tolist()
        views = a.x.transpose(order), a.x.reshape(shape), a.x.flatten(), a.x[None], T.tile(a.x, 2)
        return self.one_of(*views), True

    def reduce(self, a):
        axes = [axis for axis in range(len(a.shape)) if self.rng.random() < 0.6]
        kinds = (T.sum, T.sum, T.max, T.min, T.argmax, T.any) if a.exact else (T.sum,)
        return self.one_of(*kinds)(a.x, axes, keepdims=self.one_of(False, True)), True

    def along(self, a):
        return self.one_of(T.cumsum, *[T.sort] * a.exact)(a.x, self.axis(a)), True

    def product(self, a):
        b = self.one_of(a._replace(x=a.x.T), self.leaf((a.shape[-1], self.one_of(*EXTENTS))))
        coarse = self.one_of(
            lambda x: x, lambda x: sx.quantize(x, sx.Fixed(8, 1)) if a.exact else x
        )
        return T.dot(coarse(a.x), coarse(b.x)), True

    def window(self, a):
        x = T.shape_padleft(a.x, 4 - len(a.shape))
        filters = (
            self.leaf((2, (1, 1, 1, *a.shape)[-3], 2, 3), "int8").x / 2
        )  # padding times NaN is open
        pooled = T.signal.pool.pool_2d(x, (2, 3), stride=2, mode="max" if a.exact else "sum")
        return self.one_of(T.nnet.conv2d(x, filters, None, None, "full", (1, 2)), pooled), True

    def index(self, a):
        return a.x[self.key(a)], True

    def change(self, a):
        key = self.key(a)
        b = self.partner(np.empty(a.shape)[key].shape)
        return self.one_of(T.inc_subtensor, T.set_subtensor)(a.x[key], b.x), b.exact

    def join(self, a):
        b = self.pick(lambda value: value.shape == a.shape)
        return T.concatenate([a.x, b.x], self.axis(a)), b.exact

    def loop(self, a):
        b, backwards = self.partner(a.shape[1:]), self.one_of(False, True)
        bend = abs if self.trains else T.tanh
        step = self.one_of(
            lambda row, h, g: (g, h + row * b.x), lambda row, h, g: (row - h, bend(h) * b.x)
        )
        if self.trains and len(a.shape) > 1 and self.rng.random() < 0.5:
            W = self.weight(a.shape[-1], a.shape[-1])
            step = lambda row, h, g: ((T.dot(h, W) + row).clip(-2, 2).astype(h.dtype), g)  # noqa: E731
        elif self.trains and a.shape[0] > 7:
            raise ValueError("so many steps would round")
        start = T.ones(a.x.shape[1:], (T.tanh(a.x) * b.x).dtype)
        return self.one_of(
            *sx.scan(step, a.x, [start, start], go_backwards=backwards)[0]
        ), self.trains

    def check_finite(self):
        if not all(np.isfinite(value).all() for value in self.values().values()):
            raise ValueError("where NaN goes in a gradient depends on the rewrites")

    def gradient(self, a):
        b = self.pick(lambda value: "float" in value.x.dtype)
        self.check_finite()
        return sx.grad((a.x * self.partner(a.shape).x).sum(), b.x), False

    def weight(self, *shape):
        value = np.float32(self.rng.integers(-3, 4, shape) / 2)
        self.state.append(W := sx.shared(value, f"W{len(self.weights)}"))
        self.weights.append(W)
        return W

    def layer(self, a):
        width = self.one_of(*EXTENTS)
        if len(a.shape) > 2 and self.rng.random() < 0.5:
            x, W = T.shape_padleft(a.x, 4 - len(a.shape)), self.weight(3, a.shape[-3], 2, 3)
            z = T.nnet.conv2d(x, W, None, None, self.one_of("full", "half"))
        else:
            z = T.dot(a.x, self.weight(a.shape[-1], width))
            z = z + self.weight(width) if self.rng.random() < 0.7 else z
        return self.one_of(z, T.nnet.relu(z), z.clip(-1, 1)), True

    def descend(self, a):
        self.check_finite()
        cost, heavy = (a.x * self.partner(a.shape).x).sum(), self.one_of(False, True)
        for W, g in zip(self.weights, sx.grad(cost, self.weights, None, "ignore"), strict=True):
            if heavy:
                self.state.append(v := sx.shared(np.zeros_like(W.get_value())))
                g = self.updates[v] = v / 2 + g
            self.updates[W] = W - g / 4
        return a.x, True

    def update(self, a):
        target = self.one_of(*self.state)
        if target.get_value().shape == a.shape:
            self.updates[target] = (
                self.one_of(a.x, target + a.x).astype(target.dtype)
                if "float" in target.dtype
                else target[...]
            )
        else:
            own = Value(target, target.get_value().shape)
            self.updates[target] = self.change(own)[0]
        return a.x, True

    MOVES = [arithmetic] * 4 + [view, reduce, index, product, jump] * 2
    MOVES += [rounded, along, window, change, join, loop]
    PLAIN = [smooth, softmax, gradient, gradient] + [update] * 4
    TRAINING = [layer] * 12 + [descend] * 5

    def values(self):
        return self.arguments | {x: x.get_value() for x in self.state}

    def move(self, seed):
        self.rng = np.random.default_rng(seed)
        if not self.pool or self.rng.random() < 0.1:
            self.pool.append(self.leaf())
        moves = self.MOVES + (self.TRAINING if self.trains else self.PLAIN)
        try:
            y, exact = self.one_of(*moves)(self, a := self.pick())
            shape = tuple(self.compiled([y.shape], {}, device="numpy")(*self.arguments.values())[0])
        except (TypeError, ValueError, IndexError):  # the move does not suit its operands
            return
        if np.prod(shape) < 20_000 and len(shape) < 5:
            self.pool.append(Value(y, tuple(map(int, shape)), exact is None or (exact and a.exact)))

    def compiled(self, outputs, updates, **options):
        return sx.function(
            list(self.arguments), outputs, updates, on_unused_input="ignore", **options
        )


def results(builder, number, fusion=True, **options):
    """The outputs and all the state, after each of two calls."""
    start, found = builder.values(), []
    if builder.trains:
        options["precision"] = sx.Precision(**PRECISIONS[number // 4 % len(PRECISIONS)])
    sx.config.fusion = fusion
    try:
        f = builder.compiled([value.x for value in builder.pool[::-3]], builder.updates, **options)
        for planner in f._program.planners if number % 3 == 0 else ():
            own = [*planner.arrays, *planner.shared, *planner.extents]
            planner.seen = {(x, axis): None for x in own for axis in range(-1, x.ndim)}
        for _ in range(2):
            found += f(*builder.arguments.values())
            found += [x.get_value() for x in (*builder.state, *f.graph.updates)]
            for x in () if builder.trains else builder.state:  # it may no longer be exact
                x.set_value(start[x])
        return found, f
    finally:
        sx.config.fusion = True
        for x in builder.state:
            x.set_value(start[x])


def agree(found, expected):
    scale = 1e-4 * abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
    alike = (expected.dtype, expected.shape) == (found.dtype, found.shape)
    return alike and np.allclose(found, expected, 0, scale * (found.dtype.kind == "f"), True)


def mismatch(seeds, ways):
    """What differs from NumPy in one of the `ways` to compile a graph, or None."""
    number, way = seeds[0][0], "numpy"
    builder = Builder(trains=number % 4 == 3)
    for seed in seeds:
        builder.move(seed)
    try:
        try:
            expected, f = results(builder, number, device="numpy")
        except (NoMatchError, AccumulatorError):  # the precision does not suit the graph
            builder.trains = False
            expected, f = results(builder, number, device="numpy")
        for way in ways:
            pairs = zip(results(builder, number, **way)[0], expected, strict=True)
            for n, (found, right) in enumerate(pairs):
                if not agree(found, right):
                    listing = sx.dprint(f, file="str")
                    return f"{way}: result {n} is {found!r}, not {right!r}, in\n{listing}"
    except Exception as error:
        return f"{way} raised {error!r}"
    return None


def shrunk(seeds, ways):
    """Until no single move can be left out."""
    for seed in seeds[::-1]:
        if (fewer := [other for other in seeds if other != seed]) and mismatch(fewer, ways):
            return shrunk(fewer, ways)
    return seeds


def seeds_of(number):
    return [(number, k) for k in range(6 + number % 11)]


def failures(numbers, fusion=(True, False), **options):
    ways = [options | {"fusion": fused} for fused in fusion]
    for number in numbers:
        seeds = seeds_of(number)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            if mismatch(seeds, ways):
                yield f"graph {number}: {mismatch(shrunk(seeds, ways), ways)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--graphs", type=int, default=1000)
    add("--first", type=int, default=0)
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--fusion", choices=["on", "off", "both"], default="both")
    add("--lazy", action="store_true", help="emulate the CPU's kernels: much quicker")
    args, count = parser.parse_args(), 0
    fusion = {"on": [True], "off": [False], "both": [True, False]}[args.fusion]
    numbers = tqdm(range(args.first, args.first + args.graphs), disable=None)
    for report in failures(numbers, fusion, device=args.device, lazy=args.lazy):
        count += 1
        print(report, flush=True)
    print(f"{count} of {args.graphs} graphs differ")
    sys.exit(bool(count))


if __name__ == "__main__":
    main()
