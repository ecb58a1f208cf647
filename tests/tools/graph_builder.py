"""The leaves and the random draws from which the moves of random_graphs.py build a graph."""

import math
from dataclasses import dataclass

import numpy as np

import symfx as sx
import symfx.tensor as T

# An entry that is repeated is drawn more often.
EXTENTS = [0, 1, 1, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5, 7, 17, 40]
DTYPES = ["float32"] * 5 + ["float64"] * 2 + ["int8", "int32", "int64", "uint8", "bool"]

MOST_ELEMENTS = 20_000
MOST_AXES = 4


@dataclass(frozen=True, eq=False)
class Value:
    """A variable, with what the generator knows about it."""

    x: sx.Variable
    shape: tuple[int, ...]
    exact: bool = True
    operands: tuple["Value", ...] = ()

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def is_float(self):
        return self.x.dtype.startswith("float")

    @property
    def is_bool(self):
        return self.x.dtype == "bool"

    def zeros(self):
        """An array of this shape, on which NumPy can show the shape of a result."""
        return np.zeros(self.shape, "float32")

    def ancestry(self):
        """This value and all that it is computed from."""
        found = [self]
        for value in found:
            found += [operand for operand in value.operands if operand not in found]
        return found


def can_broadcast(a, b):
    """Whether the shapes of two values broadcast together."""
    pairs = zip(reversed(a.shape), reversed(b.shape), strict=False)
    return all(m == n or 1 in (m, n) for m, n in pairs)


def anything(value):
    """The condition that every value meets."""
    return True


class RandomGraph:
    """A graph under construction, with data for its leaves and the draws of the current move."""

    def __init__(self, trains, finite):
        self.trains = trains
        self.finite = finite
        self.values = []
        self.arguments = {}
        """The data of each input."""
        self.state = {}
        """The initial data of each shared variable."""
        self.weights = []
        self.updates = {}
        self.rng = None

    @property
    def outputs(self):
        """Every third value, so that kernels can fuse the others away."""
        return self.values[::-3]

    def grow(self, seed, moves):
        """Make one of the `moves`, if any suits some value.

        The seed alone puts them in order, so a step tends to keep its move when others are left out.
        """
        self.rng = np.random.default_rng(seed)
        order = self.rng.permutation(len(moves))
        if self.chance(0.1) or not self.values:
            self.values.append(self.leaf())
        for make, suits in (moves[position] for position in order):
            if operands := [value for value in self.values if suits(self, value)]:
                value = make(self, self.recent(operands))
                if value and math.prod(value.shape) < MOST_ELEMENTS and value.ndim <= MOST_AXES:
                    self.values.append(value)
                return

    def chance(self, probability):
        return self.rng.random() < probability

    def one_of(self, *options):
        return options[self.rng.integers(len(options))]

    def recent(self, values):
        """One of the values, and more likely a late one, so that graphs grow deep."""
        back = min(len(values) - 1, int(self.rng.exponential(2)))
        return values[-1 - back]

    def axis(self, a):
        return int(self.rng.integers(a.ndim))

    def key(self, a):
        """A subscript with a slice, an integer or an array of integers for each axis."""
        return tuple(self._key_entry(extent) for extent in a.shape)

    def _key_entry(self, extent):
        start, stop = self.rng.integers(-extent - 1, extent + 2, 2).tolist()
        entries = [slice(None), slice(start, None), slice(start, stop, self.one_of(1, 2, -1))]
        if extent:
            entries.append(self.rng.integers(-extent, extent, self.one_of((), (1,), (2,))))
        return self.one_of(*entries)

    def data(self, shape, dtype):
        """An array of small numbers. One float array in ten holds a NaN or an infinity."""
        integers = np.asarray(self.rng.integers(-6, 7, shape))
        if dtype in ("uint8", "bool"):
            return np.asarray(integers % 4, dtype)
        if not dtype.startswith("float"):
            return integers.astype(dtype)
        data = np.asarray(integers / 2, dtype)
        is_spoilt = data.size and self.chance(0.1)
        if is_spoilt and not self.finite:
            data.flat[self.rng.integers(data.size)] = self.one_of(np.nan, np.inf, -np.inf)
        return data

    def leaf(self, shape=None, dtypes=DTYPES):
        """A new constant, shared variable or input."""
        if shape is None:
            shape = tuple(self.rng.choice(EXTENTS, self.rng.integers(4)).tolist())
        data = self.data(shape, self.one_of(*dtypes))
        if self.chance(0.15):
            return Value(T.constant(data), shape)
        if self.chance(0.4):
            return self.shared(data)
        x = T.TensorType(data.dtype, [None] * data.ndim)()
        self.arguments[x] = data
        return Value(x, shape)

    def shared(self, data, name=None):
        x = sx.shared(data, name)
        self.state[x] = data
        return Value(x, data.shape)

    def weight(self, *shape):
        """A new shared variable that `descend` will train."""
        data = np.float32(self.rng.integers(-3, 4, shape) / 2)
        self.weights.append(self.shared(data, f"W{len(self.weights)}"))
        return self.weights[-1]

    def partner(self, shape, suits=anything, dtypes=DTYPES):
        """A value that broadcasts to the shape: an old one that `suits`, or a leaf of `dtypes`."""
        alike = [value for value in self.values if value.shape == shape and suits(value)]
        if alike and self.chance(0.6):
            return self.recent(alike)
        last_axes = shape[self.rng.integers(len(shape) + 1) :]
        return self.leaf(tuple(1 if self.chance(0.2) else n for n in last_axes), dtypes)

    def second_operand(self, a, suits=anything):
        """A value that broadcasts with `a`. Now and then it is `a` that has to stretch."""
        if self.chance(0.2):
            return self.recent([b for b in self.values if can_broadcast(a, b) and suits(b)])
        return self.partner(a.shape, suits)
