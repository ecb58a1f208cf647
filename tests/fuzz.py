"""Test a device against NumPy on random graphs: fuzz.py [--graphs N] [--device cuda] ...

A graph fails if a result differs, if a shape is not the one that the generator expects, or if
symfx raises or warns. It is then shrunk and reported. Only a precision may be rejected: that is
counted, and the graph is tested without it. tools/random_graphs.py makes the graphs.

With `--device onnx`, onnxruntime runs each output that symfx does not refuse to export.
"""

import argparse
import sys
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import symfx as sx
from symfx import ops
from symfx.passes.accumulators import AccumulatorError
from symfx.precision.placement import NoMatchError
from symfx.runtime.program import VALUE

from tools.random_graphs import recipe_of

TOLERANCE = 1e-4
"""By how much floats may differ, as a share of the tensor's largest."""

FEATURES = ["an update", "a gradient", "a loop", "a precision", "dynamic extents"]
REJECTIONS = (NoMatchError, AccumulatorError)


class Difference(AssertionError):
    """A result or a shape is not the expected one."""


class Run(NamedTuple):
    """A function, with its outputs and all of its state after each of two calls."""

    function: sx.Function
    results: list[np.ndarray]


@contextmanager
def setting(name, value):
    """Change one of `sx.config`'s settings for a while."""
    before = getattr(sx.config, name)
    setattr(sx.config, name, value)
    try:
        yield
    finally:
        setattr(sx.config, name, before)


@contextmanager
def strict():
    """Verify every kernel's IR, and turn warnings into errors."""
    with warnings.catch_warnings(), setting("verify_kernels", True):
        warnings.simplefilter("error")
        # An exact accumulator is meant to say this of an operand that is not fixed point.
        warnings.filterwarnings("ignore", "the product .* cannot be exact", RuntimeWarning)
        # A graph may train a matrix that it does not use, and none is calibrated.
        expected = "these trained parameters|these sites were never calibrated"
        warnings.filterwarnings("ignore", expected, sx.PrecisionWarning)
        yield


def check_shapes(graph):
    """Compute every value and update with NumPy's device, and check the shape of each."""
    shapes = [(value.x, value.shape) for value in graph.values]
    shapes += [(new, graph.state[x].shape) for x, new in graph.updates.items()]
    outputs = [x for x, _ in shapes]
    f = sx.function(list(graph.arguments), outputs, device="numpy", on_unused_input="ignore")
    for (x, shape), array in zip(shapes, f(*graph.arguments.values()), strict=True):
        if array.shape != shape or not x.type.admits(shape):
            listing = sx.dprint(x, file="str")
            raise Difference(f"{x.type} came out as {array.shape}, not {shape}, in\n{listing}")


def make_extents_dynamic(function):
    """Tell a new function that every extent has changed before, as no keyword can."""
    for planner in function._program.planners:  # noqa: SLF001
        for x in (*planner.arrays, *planner.shared, *planner.extents):
            for axis in (VALUE, *range(x.ndim)):
                planner.seen[x, axis] = None


def run(graph, recipe, fusion=True, **options):
    """Compile the graph with these options of `sx.function`, and call it twice."""
    precision = sx.Precision(**recipe.precision) if recipe.precision else None
    with setting("fusion", fusion), warnings.catch_warnings():
        if precision and "inputs" in recipe.precision:  # It cannot round an input of integers.
            warnings.filterwarnings("ignore", "these products have an operand", sx.PrecisionWarning)
        function = sx.function(
            list(graph.arguments),
            [value.x for value in graph.outputs],
            graph.updates,
            precision=precision,
            on_unused_input="ignore",
            **options,
        )
    if recipe.dynamic:
        make_extents_dynamic(function)
    results = []
    for is_first in (True, False):
        # Only a precision keeps the state exact enough for a second call to go on from it.
        if is_first or precision is None:
            for x, data in graph.state.items():
                x.set_value(data)
        results += function(*graph.arguments.values())
        results += [x.get_value() for x in (*graph.state, *function.graph.updates)]
    return Run(function, results)


def agree(found, expected):
    """Whether two arrays are equal, or as floats nearly so."""
    if (found.dtype, found.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    largest = abs(expected[np.isfinite(expected)]).max(initial=1)
    return np.allclose(found, expected, rtol=0, atol=TOLERANCE * largest, equal_nan=True)


def features_of(function, recipe):
    """Which of the `FEATURES` a function has. A value that no result needs does not count."""
    kinds = {type(node.op) for node in function.input_graph.toposort()}
    present = {
        "an update": function.input_graph.updates,
        "a gradient": ops.Gradient in kinds,
        "a loop": ops.Scan in kinds,
        "a precision": recipe.precision,
        "dynamic extents": recipe.dynamic,
    }
    return [feature for feature in FEATURES if present[feature]]


def check(graph, recipe, ways, counts):
    """Raise unless a recipe's graph gives NumPy's results in each of the `ways` to compile it.

    It adds the graph's features and any rejection to `counts`, and returns each way's function.
    """
    check_shapes(graph)
    try:
        expected = run(graph, recipe, device="numpy")
    except REJECTIONS as rejection:
        counts[type(rejection).__name__] += 1
        recipe = recipe._replace(precision=None)
        expected = run(graph, recipe, device="numpy")
    counts.update(features_of(expected.function, recipe))

    functions = []
    for way in ways:
        found = run(graph, recipe, **way)
        functions.append(found.function)
        pairs = zip(found.results, expected.results, strict=True)
        for position, (result, right) in enumerate(pairs):
            if not agree(result, right):
                listing = sx.dprint(expected.function, file="str")
                raise Difference(
                    f"with {way}, result {position} is {result!r}, not {right!r}, in\n{listing}"
                )
    return functions


def check_export(graph, recipe, counts):
    """Raise unless onnxruntime gives NumPy's results for each output that can be exported."""
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as MissingKernel

    inputs, arguments = list(graph.arguments), list(graph.arguments.values())
    for value in graph.outputs:
        precision = sx.Precision(**recipe.precision) if recipe.precision else None
        options = dict(device="numpy", on_unused_input="ignore")
        with TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore", sx.PrecisionWarning)
            try:
                function = sx.function(inputs, value.x, precision=precision, **options)
                sx.export_onnx(f"{folder}/f.onnx", function, *arguments)
                session = onnxruntime.InferenceSession(f"{folder}/f.onnx")
            except (*REJECTIONS, NotImplementedError, MissingKernel) as refusal:
                counts["no kernel" if isinstance(refusal, MissingKernel) else "refused"] += 1
                continue
            expected = function(*arguments)
        names = [x.name for x in session.get_inputs()]
        (found,) = session.run(None, dict(zip(names, arguments, strict=True)))
        counts["exported"] += 1
        if not agree(found, expected):
            listing = sx.dprint(function, file="str")
            raise Difference(f"onnxruntime gives {found!r}, not {expected!r}, for\n{listing}")


def error_of(recipe, ways, counts):
    """What building and checking a graph raises, or None."""
    try:
        with strict():
            if ways[0]["device"] == "onnx":
                check_export(recipe.build(), recipe, counts)
            else:
                check(recipe.build(), recipe, ways, counts)
    except Exception as error:
        return error
    return None


def shorter_lists(steps):
    """Yield the steps without each run of them, long runs first.

    A run of three keeps the same earlier values as outputs, which a single step may not.
    """
    for length in (6, 3, 2, 1):
        for start in reversed(range(len(steps) - length + 1)):
            yield steps[:start] + steps[start + length :]


def shrink(recipe, ways, error):
    """Leave out steps for as long as an error of the same type remains. Return both as they end."""
    for steps in shorter_lists(recipe.steps):
        smaller = recipe._replace(steps=steps)
        remaining = error_of(smaller, ways, Counter()) if steps else None
        if type(remaining) is type(error):
            return shrink(smaller, ways, remaining)
    return recipe, error


class Fuzzer:
    """Checks graphs with some options of `sx.function`, and counts what they had."""

    def __init__(self, fusion=(True, False), **options):
        self.ways = [options | {"fusion": fused} for fused in fusion]
        self.counts = Counter()

    def failures(self, numbers):
        """Yield a report on each of these graphs that fails."""
        for number in numbers:
            recipe = recipe_of(number)
            self.counts["graphs"] += 1
            if error := error_of(recipe, self.ways, self.counts):
                self.counts["failures"] += 1
                recipe, error = shrink(recipe, self.ways, error)
                frames = 0 if isinstance(error, Difference) else None
                details = "".join(traceback.format_exception(error, limit=frames))
                yield f"graph {number}, shrunk to {len(recipe.steps)} moves:\n{details}"

    def summary(self):
        """How many graphs failed, what they had, and how many precisions were rejected."""
        counts = self.counts
        failed = f"{counts['failures']} of {counts['graphs']} graphs failed"
        if self.ways[0]["device"] == "onnx":
            return (
                f"{failed}\nOutputs: {counts['exported']} compared, {counts['refused']} refused by "
                f"symfx, {counts['no kernel']} without a kernel in onnxruntime"
            )
        features = [f"{counts[feature]} with {feature}" for feature in FEATURES]
        rejections = [f"{counts[error.__name__]} by {error.__name__}" for error in REJECTIONS]
        return (
            f"{failed}\nTested: {', '.join(features)}\nPrecisions rejected: {', '.join(rejections)}"
        )


def main():
    """Test the graphs that the command line asks for, and exit with 1 if any fails."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--graphs", type=int, default=1000, help="how many graphs to test")
    add("--first", type=int, default=0, help="the number of the first graph")
    add("--device", choices=["cpu", "cuda", "onnx"], default="cpu")
    add("--fusion", choices=["on", "off", "both"], default="both")
    add("--lazy", action="store_true", help="emulate the CPU's kernels: much quicker")
    args = parser.parse_args()
    fusion = {"on": [True], "off": [False], "both": [True, False]}[args.fusion]
    fuzzer = Fuzzer(fusion, device=args.device, lazy=args.lazy)
    numbers = tqdm(range(args.first, args.first + args.graphs), disable=None)
    for report in fuzzer.failures(numbers):
        print(report, flush=True)
    print(fuzzer.summary())
    sys.exit(1 if fuzzer.counts["failures"] else 0)


if __name__ == "__main__":
    main()
