"""Runs of fuzz.py, and the proof that it fails when the compiler is at fault."""

import re
import warnings

import pytest

import symfx as sx
import symfx.tensor as T
from symfx import ops
from symfx.passes import pipeline
from symfx.passes.accumulators import AccumulatorError

from fuzz import FEATURES, REJECTIONS, Fuzzer
from tools.random_graphs import PRECISIONS, recipe_of

ERRORS = [TypeError, ValueError, IndexError]


def passed(numbers, **options):
    """Test some graphs, and return the counts of what they had."""
    fuzzer = Fuzzer(**options)
    reports = list(fuzzer.failures(numbers))
    assert not reports, "\n".join(reports)
    return fuzzer.counts


def test_random_graphs_with_emulated_kernels():
    counts = passed(range(60), device="cpu", lazy=True)
    assert min(counts[feature] for feature in FEATURES) >= 12
    assert sum(counts[error.__name__] for error in REJECTIONS) <= 2


def test_a_few_random_graphs_compiled(target):
    counts = passed(range(110, 113), fusion=[True], device=target)
    assert min(counts[feature] for feature in FEATURES) >= 1


@pytest.mark.slow
def test_random_graphs_compiled_in_every_precision():
    numbers = range(200, 200 + 4 * len(PRECISIONS))
    counts = passed(numbers, fusion=[True], device="cpu")
    assert counts["a precision"] == len(PRECISIONS)
    assert counts["an update"] >= 18


@pytest.mark.thorough
def test_many_random_graphs_with_emulated_kernels():
    assert passed(range(1000, 2000), device="cpu", lazy=True)["a precision"] > 200


@pytest.mark.thorough
def test_more_random_graphs_compiled(target):
    assert passed(range(300, 320), device=target)["a precision"] >= 4


def test_a_number_always_gives_the_same_graph():
    def listing():
        graph = recipe_of(7).build()
        data = [*graph.arguments.values(), *graph.state.values()]
        return sx.dprint([value.x for value in graph.values], file="str"), repr(data)

    assert listing() == listing()


def first_report(numbers=range(100)):
    """What the fuzzer says of the first of these graphs that fails. One must."""
    return next(Fuzzer(fusion=[True], device="cpu", lazy=True).failures(numbers))


def crashing(error):
    def crash(*args):
        raise error("planted")

    return crash


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("op", [ops.Dot, ops.Reduce, ops.Elemwise])
def test_a_crash_in_a_gradient_is_reported(op, error, monkeypatch):
    monkeypatch.setattr(op, "pullback", crashing(error))
    assert f"{error.__name__}: planted" in first_report()


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize(
    "name", ["stabilise", "licm", "expand"], ids=["before shapes", "with shapes", "for kernels"]
)
def test_a_crash_in_a_pass_is_reported(name, error, monkeypatch):
    monkeypatch.setattr(pipeline, name, crashing(error))
    assert f"{error.__name__}: planted" in first_report()


def test_a_rejection_is_a_failure_if_numpy_accepts_the_graph(monkeypatch):
    monkeypatch.setattr(pipeline, "lower_to_integers", crashing(AccumulatorError))
    assert "AccumulatorError: planted" in first_report()


def test_a_warning_is_reported(monkeypatch):
    def noisy(graph):
        warnings.warn("planted", RuntimeWarning, stacklevel=1)
        return graph

    monkeypatch.setattr(pipeline, "licm", noisy)
    assert "RuntimeWarning: planted" in first_report()


def test_a_shape_that_is_wrong_on_every_device_is_reported(monkeypatch):
    monkeypatch.setattr(T, "cumsum", lambda x, axis: T.concatenate([x, x], axis))
    assert "came out as" in first_report()


def test_a_wrong_kernel_is_reported_and_shrunk(monkeypatch):
    monkeypatch.setattr(ops.Cumulative, "simplify", lambda self, node: None)
    monkeypatch.setattr(ops.Cumulative, "expand", lambda self, node: node.inputs[0])
    report = first_report()
    assert "Difference" in report and "Cumsum" in report
    assert int(re.search(r"shrunk to (\d+) moves", report)[1]) <= 3
