import ast

import networkx as nx
import numpy as np
import pytest

import symfx as sx
import symfx.tensor as T

HOSTILE = "W\n'\"\\ import os; é \x00"


def trainer(device, name="W"):
    x, W = T.matrix("x"), sx.shared(np.ones((2, 3), "float32"), name)
    cost = T.log(T.nnet.softmax(T.dot(x, W))).sum()
    updates = [(W, W - sx.grad(cost, W))]
    return sx.function(
        [x], cost, updates, precision=sx.Precision(sx.DynamicFixed(10)), device=device
    )


def test_dprint_shows_each_pass():
    f = trainer("cpu")
    f(np.ones((4, 2)))
    text = {name: sx.dprint(f, after=name, file="str") for name in f.passes}
    assert "= Softmax" in text["input"] and "Quantize" not in text["input"]
    assert "= LogSoftmax" in text["stabilise"] and "= Softmax" not in text["stabilise"]
    assert "Quantize{W.weight," in text["quantize"] and ".grad" not in text["quantize"]
    assert "Quantize{W.weight.grad," in text["grad"] and "Overflow" not in text["grad"]
    assert text["count"] == sx.dprint(f, file="str")
    assert "Overflow{W.storage}" in text["count"] and "RangeUpdate" in text["count"]
    assert "float32(4, 3)" in text["specialise"] and "Softmax" not in text["expand"]
    with pytest.raises(ValueError, match="choose from input"):
        sx.dprint(f, after="fold")


def test_dprint_tells_namesakes_apart_and_prints_deep_graphs():
    a, b = T.vector("a"), T.vector("a")
    assert "sub(a, a%0)" in sx.dprint(a - b, file="str")
    for _ in range(3000):
        a = a + 1
    assert sx.dprint(a, file="str").count("add") == 3000


def test_to_networkx():
    graph = sx.to_networkx(trainer("numpy"))
    assert nx.is_directed_acyclic_graph(graph)
    kinds = [op for _, op in graph.nodes(data="op")]
    assert [kinds.count(op) for op in ("Dot", "Quantize", "Overflow", "RangeUpdate")] == [
        2,
        5,
        4,
        4,
    ]
    x = T.vector("x")
    square = x * x
    assert sx.to_networkx(square).edges[x, square.owner]["positions"] == [0, 1]


def test_names_stay_text_in_source_and_listings(device):
    f, plain = trainer(device, HOSTILE), trainer(device)
    if device != "numpy":
        with pytest.raises(ValueError, match="call the function first"):
            f.source()
    x = np.ones((4, 2))
    assert ast.dump(ast.parse(f.source(x))) == ast.dump(ast.parse(plain.source(x)))
    assert f(x) == plain(x)
    assert sx.dprint(f, file="str").count("\n") == sx.dprint(plain, file="str").count("\n")


def test_a_profile_counts_the_work_and_changes_nothing(target):
    x, W = T.matrix("x"), sx.shared(np.ones((40, 50), "float32"), "W")
    f = sx.function([x], updates=[(W, W + T.dot(x.T, T.dot(x, W)))], device=target)
    profile = f.profile(np.ones((30, 40)))
    assert [kernel.operations for kernel in profile.kernels] == [30 * 40 * 50] * 2
    assert profile.kernels[0].bytes == 4 * (30 * 40 + 40 * 50 + 30 * 50)
    assert set(profile.ceilings) == {"bytes", "float32"} and "30x50 of 40" in str(profile)
    assert (W.get_value() == 1).all()


def test_kernels_lists_what_would_run_and_runs_nothing(target):
    x, W = T.matrix("x"), sx.shared(np.ones((48, 40), "float32"))
    calls = sx.shared(0)
    f = sx.function([x], T.tanh(x @ W), {calls: calls + 1}, device=target)
    with pytest.raises(ValueError, match=r"give kernels\(\) arguments"):
        f.kernels()
    product, count = sorted(f.kernels(np.ones((64, 48))), key=lambda record: -record.operations)
    assert calls.get_value() == 0
    assert product[:4] == ("Dot, tanh", 4 * (64 * 48 + 48 * 40 + 64 * 40), 64 * 48 * 40, "float32")
    assert (count.label, count.bytes, count.instruction) == ("add", 16, None)
    assert count.blocks == (1 if target == "cuda" else None)
    with pytest.raises(ValueError, match="has no kernels"):
        sx.function([x], x, device="numpy").kernels([[1]])


def test_a_shared_variable_on_the_host_goes_out_by_dlpack():
    total = sx.shared(np.zeros(3))
    view = np.from_dlpack(total)
    sx.function([], updates={total: total + 1}, device="cpu")()
    assert view.tolist() == [1, 1, 1]
