"""Random graphs, on which a device must agree with NumPy: fuzz.py [--graphs N] [--device cuda] ...

A graph is a list of seeds, one for each move, so it shrinks by leaving some out. Data are small
multiples of a half, and a value counts as `exact` until a move may round it. Only exact values
reach moves that jump, where a last bit would change everything.
"""

import argparse
import sys
import warnings
from typing import NamedTuple

import numpy as np

import symfx as sx
import symfx.tensor as T

EXTENTS = [0, 1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5, 7, 17, 40]
DTYPES = ["float32"] * 5 + ["float64"] * 2 + ["int8", "int32", "int64", "uint8", "bool"]


class Value(NamedTuple):
    x: sx.Variable
    shape: tuple
    exact: bool = True


class Builder:
    def __init__(self):
        self.pool, self.arguments, self.state, self.updates = [], {}, [], {}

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
        step = self.one_of(
            lambda row, h, g: (g, h + row * b.x), lambda row, h, g: (row - h, T.tanh(h) * b.x)
        )
        start = T.ones(a.x.shape[1:], (T.tanh(a.x) * b.x).dtype)
        return self.one_of(*sx.scan(step, a.x, [start, start], go_backwards=backwards)[0]), False

    def gradient(self, a):
        b = self.pick(lambda value: "float" in value.x.dtype)
        if not all(np.isfinite(value).all() for value in self.values().values()):
            raise ValueError("where NaN goes in a gradient depends on the rewrites")
        return sx.grad((a.x * self.partner(a.shape).x).sum(), b.x), False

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

    MOVES = [arithmetic] * 4 + [view, reduce, index, product, update, update] * 2
    MOVES += [
        smooth,
        softmax,
        jump,
        jump,
        rounded,
        along,
        window,
        change,
        join,
        loop,
        gradient,
        gradient,
    ]

    def values(self):
        return self.arguments | {x: x.get_value() for x in self.state}

    def move(self, seed):
        self.rng = np.random.default_rng(seed)
        if not self.pool or self.rng.random() < 0.1:
            self.pool.append(self.leaf())
        try:
            y, exact = self.one_of(*self.MOVES)(self, a := self.pick())
            shape = tuple(self.compiled([y.shape], {}, device="numpy")(*self.arguments.values())[0])
        except (TypeError, ValueError, IndexError):  # the move does not suit its operands
            return
        if np.prod(shape) < 20_000 and len(shape) < 5:
            self.pool.append(Value(y, tuple(map(int, shape)), exact is None or (exact and a.exact)))

    def compiled(self, outputs, updates, **options):
        return sx.function(
            list(self.arguments), outputs, updates, on_unused_input="ignore", **options
        )


def mismatch(seeds, **options):
    """What differs from NumPy in a call, or None."""
    builder = Builder()
    for seed in seeds:
        builder.move(seed)
    outputs, start, results = [value.x for value in builder.pool[::-3]], builder.values(), []
    for own in ({"device": "numpy"}, options):
        for x in builder.state:
            x.set_value(start[x])
        try:
            found = builder.compiled(outputs, builder.updates, **own)(*builder.arguments.values())
        except Exception as error:
            return f"{own['device']} raised {error!r}"
        results.append([*found, *(x.get_value() for x in builder.state)])
    for number, (expected, found) in enumerate(zip(*results, strict=True)):
        alike = (expected.dtype, expected.shape) == (found.dtype, found.shape)
        scale = 1e-4 * abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
        if not alike or not np.allclose(
            found, expected, 0, scale * (found.dtype.kind == "f"), True
        ):
            return f"result {number} is {found!r}, not {expected!r}, in\n" + sx.dprint(
                builder.compiled(outputs, builder.updates), file="str"
            )
    return None


def shrunk(seeds, **options):
    """Until no single move can be left out."""
    for seed in seeds[::-1]:
        if mismatch(fewer := [other for other in seeds if other != seed], **options):
            return shrunk(fewer, **options)
    return seeds


def failures(numbers, **options):
    for number in numbers:
        seeds = [(number, k) for k in range(6 + number % 12)]
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            if mismatch(seeds, **options):
                yield f"graph {number}: {mismatch(shrunk(seeds, **options), **options)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--lazy", action="store_true", help="emulate the CPU's kernels: much quicker"
    )
    args, count = parser.parse_args(), 0
    for report in failures(
        range(args.first, args.first + args.graphs), device=args.device, lazy=args.lazy
    ):
        count += 1
        print(report, flush=True)
    print(f"{count} of {args.graphs} graphs differ")
    sys.exit(bool(count))


if __name__ == "__main__":
    main()
