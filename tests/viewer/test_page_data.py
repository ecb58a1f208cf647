"""What the page says of layers, shapes, time and health, against models whose answers are known."""

import numpy as np
import pytest

import symfx as sx
import symfx.tensor as T
from symfx import nn, optim
from symfx.passes.log import PURPOSES

from tools.pages import data_of


def matrix(name, *shape):
    return sx.shared(np.float32(np.random.default_rng(0).normal(0, 0.3, shape)), name)


def places(nodes, label):
    return sorted((x["layer"], x["part"]) for x in nodes if x["label"].startswith(label))


@pytest.mark.parametrize("precision", [None, "fixed", "nvfp4"])
def test_each_node_is_in_its_layer_and_its_part_after_every_pass(precision, target):
    x, A, B = T.matrix("x"), matrix("A", 16, 32), matrix("B", 32, 48)
    loss = T.sum(T.sin(T.tanh(x @ A) @ B))
    gradients = sx.grad(loss, [A, B])
    norm = T.sqrt(sum(T.sum(g * g) for g in gradients))
    updates = [(p, p - T.arctan(g / norm)) for p, g in zip([A, B], gradients, strict=True)]
    formats = {"fixed": sx.Fixed(8, 4), "nvfp4": sx.recipe("nvfp4")}
    precision = precision and sx.Precision(formats[precision])
    f = sx.function([x], loss, updates, precision=precision, device=target)
    f(np.ones((64, 16)))
    data = data_of(f)
    assert [(x["name"], x["shape"], x["reads"]) for x in data["layers"][:2]] == [
        ("A", "(64, 32)", []),
        ("B", "(64, 48)", ["A"]),
    ]
    assert data["parameters"] == 16 * 32 + 32 * 48
    for name, nodes in data["nodes"].items():
        assert places(nodes, "tanh") == [("A", "forward")], name
        assert places(nodes, "cos") in ([("B", "backward")], []), name
        assert places(nodes, "arctan") == [("A", "update"), ("B", "update")], name
        assert places(nodes, "sqrt") == [("(no layer)", "update")], name
        assert not [x for x in nodes if "?" in x["type"]], name
    assert places(data["nodes"]["instrument"], "cos")
    products = [(k["layer"], k["part"]) for k in data["kernels"] if k["instruction"]]
    assert set(products) == {(name, part) for name in "AB" for part in ("forward", "backward")}
    of_layers = sum(sum(layer["seconds"]) for layer in data["layers"])
    assert of_layers == pytest.approx(sum(kernel["seconds"] for kernel in data["kernels"]))
    assert list(data["nodes"]) == [name for name in PURPOSES if name in data["nodes"]]


def test_products_that_leave_a_loop_keep_their_layers():
    x, (W, U, V) = T.tensor3("x"), [matrix(*x) for x in [("W", 3, 5), ("U", 5, 5), ("V", 5, 7)]]

    def step(row, h):
        h = T.tanh(row @ W + h @ U)
        return h, h @ V

    (_, y), _ = sx.scan(step, sequences=x, outputs_info=[T.zeros((2, 5)), None])
    f = sx.function([x], updates=optim.sgd(T.sum(y**2), [W, U, V], 0.1), device="cpu")
    f(np.ones((11, 2, 3)))
    data = data_of(f)
    assert [layer["name"] for layer in data["layers"][:2]] == ["U + W", "V"]
    nodes = data["nodes"]["instrument"]
    in_loops = {(x["part"], x["loop"]) for x in nodes if x["label"] == "Dot"}
    assert {part for part, _ in in_loops} == {"forward", "backward"}
    assert len({loop for _, loop in in_loops}) == 2
    hoisted = {x["type"]: x for x in data["nodes"]["specialise"] if x["label"] == "Dot"}
    assert places([hoisted["float32(22, 7)"]], "") == [("V", "forward")]
    assert places([hoisted["float32(5, 7)"]], "") == [("V", "backward")]
    assert places([hoisted["float32(3, 5)"]], "") == [("U + W", "backward")]


def test_shapes_follow_givens_and_an_index_but_no_computed_value():
    x, index, rows = T.matrix("x"), T.lscalar("index"), matrix("rows", 20, 3)
    outputs = [T.exp(x), T.cos(x[x > 0])]
    f = sx.function([index], outputs, givens={x: rows[index * 4 : index * 4 + 4]}, device="numpy")
    f(2)
    types = {x["label"]: x["type"] for x in data_of(f)["nodes"]["input"]}
    assert (types["exp"], types["cos"]) == ("float32(4, 3)", "float32(?,)")


def test_a_given_may_replace_a_computed_value():
    x, y = T.vector("x"), T.vector("y")
    middle = T.sin(x)
    f = sx.function([y], T.exp(middle), givens={middle: y * 2}, device="numpy")
    f([1, 2])
    assert {x["label"]: x["type"] for x in data_of(f)["nodes"]["input"]}["exp"] == "float32(2,)"


def test_a_learning_rule_without_gradients_is_the_update_of_its_layer():
    x, W = T.matrix("x"), matrix("W", 3, 2)
    f = sx.function([x], updates={W: W + T.tanh(x @ W).mean(0)}, device="numpy")
    assert places(data_of(f)["nodes"]["instrument"], "tanh") == [("W", "update")]


def test_a_tied_table_and_a_weight_that_is_used_twice():
    x, table, layer = T.ivector("x"), matrix("table", 9, 4), nn.Linear("again", 4, 4)
    f = sx.function([x], layer(T.tanh(layer(table[x]))) @ table.T, device="numpy")
    names = [layer["name"] for layer in data_of(f)["layers"]]
    assert names == ["table lookup", "again", "table"]


@pytest.mark.parametrize(
    ("values", "format", "expected"),
    [
        ([0.5, 0.26], sx.Fixed(8, 4), "fine"),
        ([8.1] + [1] * 9, sx.Fixed(8, 4), "overflow"),
        ([900] + [1] * 99, sx.Fixed(8, 4), "overflow"),
        ([8.1] + [1] * 99, sx.Fixed(8, 4), "fine"),
        ([0.03] * 99 + [1], sx.Fixed(8, 4), "underflow"),
        ([1e-4] * 99 + [1], sx.Fixed(8, 4), "fine"),
        ([0.1, -0.2], sx.Binary(), "coarse"),
        ([np.nan, 1], sx.float_format("float16"), "not finite"),
    ],
)
def test_health(values, format, expected):
    x, W = T.matrix("x"), matrix("W", 1, 1)
    precision = sx.Precision(sx.float_format("float16"), inputs=format, diagnostics=1)
    updates = [(W, W - sx.grad(T.sum(x @ W) * 0, W))]
    f = sx.function([x], updates=updates, precision=precision, device="numpy")
    f(np.float32(values)[:, None])
    health = {site["name"]: site["health"]["now"] for site in data_of(f)["sites"]}
    assert health["W.input"] == expected and health["W.preactivation.grad"] == "no gradient"


def test_a_loop_of_one_step_is_not_counted_on_the_host_again():
    x = T.vector("x")
    y = sx.scan(lambda y: (T.exp(y), sx.until(y.sum() > -1)), outputs_info=x, n_steps=9)[0]
    f = sx.function([x], y, device="cpu")
    profile = f.profile([0])
    (inner,) = [kernel.seconds for kernel in profile.kernels if "exp" in kernel.label]
    assert profile.host_seconds <= sum(f._program.host_seconds.values()) - inner + 1e-12
