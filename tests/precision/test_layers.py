"""Addressing layers, and being told what ran: `layers=`, `attention=`, `products` and the warnings."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx import optim

pytestmark = pytest.mark.filterwarnings("error::symfx.PrecisionWarning")

COARSE, FINE, GRADIENTS = sx.Fixed(6, 2), sx.Fixed(8, 4), sx.Fixed(10, 6)
PLACEMENTS = pytest.mark.parametrize("placement", ["values", "operands"])
KINDS = "forward", "input_grad", "weight_grad"


def function(*args, **options):
    return sx.function(*args, device="numpy", **options)


def shared(value, name):
    return sx.shared(np.float32(value), name)


def block():
    """Its weights by name, and a function that compiles its training step."""
    x = T.matrix("x")
    w = {name: shared(np.eye(2), name) for name in ("stem", "h0.wq", "h0.wk", "head")}
    h = T.tanh(x @ w["stem"])
    with sx.scope("h0"), sx.scope("attn"):
        attended = T.nnet.softmax((h @ w["h0.wq"]) @ (h @ w["h0.wk"]).T) @ h
    updates = optim.sgd(T.sum(T.tanh(attended) @ w["head"]), list(w.values()))
    return w, lambda precision: function([x], [], updates, precision=precision)


def formats(precision, layer):
    products = [precision.products[f"{layer}.{kind}"] for kind in KINDS]
    return [(product.a, product.b) for product in products]


@PLACEMENTS
def test_each_product_says_what_it_multiplies(placement):
    precision = sx.Precision(FINE, weights=COARSE, gradients=GRADIENTS, placement=placement)
    block()[1](precision)
    assert formats(precision, "h0.wq") == [(FINE, COARSE), (GRADIENTS, COARSE), (FINE, GRADIENTS)]
    assert formats(precision, "h0.attn") == [(FINE, FINE), (GRADIENTS, FINE), (FINE, GRADIENTS)]
    assert "h0.attn#2.forward" in precision.products
    assert precision.products["stem.forward"].a is None
    assert "stem.input_grad" not in precision.products

    heads, *rows = precision.report().split("\n\n")[0].splitlines()
    assert heads.split() == ["product", "a", "b", "accumulator"]
    assert [row.split()[0] for row in rows] == list(precision.products)
    assert rows[0].split() == ["stem.forward", "float", "Fixed(6,", "2)", "float"]


@PLACEMENTS
@pytest.mark.parametrize("key", ["head", "he*", "variable"])
@pytest.mark.parametrize("format", [None, COARSE])
def test_a_layer_is_addressed_by_its_weight_and_alone(format, key, placement):
    w, compile_step = block()
    layers = {w["head"] if key == "variable" else key: format}
    precision = sx.Precision(FINE, placement=placement, layers=layers)
    compile_step(precision)
    assert formats(precision, "head") == [(format, format)] * 3
    for other in ("h0.wq", "h0.wk", "h0.attn", "h0.attn#2"):
        assert formats(precision, other) == [(FINE, FINE)] * 3


@PLACEMENTS
def test_the_last_match_wins_and_a_scope_beats_attention(placement):
    layers = {"h0.w*": None, "h0.wk": COARSE, "h0.attn#2": GRADIENTS}
    precision = sx.Precision(FINE, placement=placement, layers=layers, attention=COARSE)
    block()[1](precision)
    expected = {"h0.wq": None, "h0.wk": COARSE, "h0.attn": COARSE, "h0.attn#2": GRADIENTS}
    for layer, format in expected.items():
        assert formats(precision, layer) == [(format, format)] * 3


@PLACEMENTS
def test_layers_that_read_one_value_round_it_apart(placement):
    x, V, A, B = T.matrix("x"), *(shared([[1]], name) for name in "VAB")
    h = 0.3 * (x @ V) ** 2 + 0.01
    precision = sx.Precision(COARSE, placement=placement, layers={"B": None})
    assert_allclose(
        function([x], [h @ A, h @ B], precision=precision)([[1]]), [[[0.25]], [[0.31]]], 1e-6
    )


@PLACEMENTS
def test_a_float_layer_stands_beside_a_narrow_accumulator(placement):
    x, A, B = T.matrix("x"), *(shared(np.ones((300, 1)), name) for name in "AB")
    bfloat16 = sx.float_format("bfloat16")
    precision = sx.Precision(
        sx.Fixed(12, 0), accumulator=bfloat16, placement=placement, layers={"B": None}
    )
    sums = function([x], [x @ A, x @ B], precision=precision)(np.ones((1, 300)))
    assert [y.item() for y in sums] == [256, 300]
    accumulators = [precision.products[f"{name}.forward"].accumulator for name in "AB"]
    assert accumulators == [bfloat16, None]


def test_a_layer_in_a_loop_is_addressed_too():
    x, W, U = T.tensor3("x"), shared([[0.3]], "W"), shared([[0.3]], "U")
    h, _ = sx.scan(lambda x, h: x @ W + h @ U, x, T.ones((1, 1)))
    precision = sx.Precision(None, weights=COARSE, layers={"U": None})
    found = function([x], h, precision=precision)(np.ones((2, 1, 1)))
    assert_allclose(found.flatten(), [0.55, 0.25 + 0.55 * 0.3], 1e-6)


def test_a_key_that_matches_no_layer_is_refused_and_changes_nothing():
    precision = sx.Precision(FINE, layers={"head": None, "haed": None})
    with pytest.raises(ValueError, match=r"layers\['haed'\] matches no layer.*stem, h0.wq"):
        block()[1](precision)
    assert not precision.sites and not precision.products


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": ["head"]}, "layers must be a dict"),
        ({"layers": {3: None}}, "a key of layers must be a glob"),
        ({"layers": {"head": "fp8"}}, r"layers\['head'\] must be a format"),
        ({"attention": "fp8"}, "attention must be a format"),
    ],
)
def test_bad_overrides_are_named(options, message):
    with pytest.raises(TypeError, match=message):
        sx.Precision(FINE, **options)


@pytest.mark.parametrize("options", [{"sites": {"W.weight": FINE}}, {"layers": {"W": FINE}}])
def test_an_override_that_would_miss_a_second_model_is_refused(options):
    x, precision = T.matrix("x"), sx.Precision(COARSE, **options)
    function([x], x @ shared([[0.3]], "W"), precision=precision)
    with pytest.raises(ValueError, match="would skip W_2.*Make a new Precision"):
        function([x], x @ shared([[0.3]], "W"), precision=precision)


def test_an_override_of_a_site_that_the_placement_lacks_is_refused():
    x, W, b = T.matrix("x"), shared([[1]], "W"), shared([0.3], "b")
    precision = sx.Precision(COARSE, placement="operands", sites={"b.bias": FINE})
    with pytest.raises(ValueError, match=r"sites\['b.bias'\] matches no site"):
        function([x], [], optim.sgd(T.sum(x @ W + b), [W, b]), precision=precision)


def test_setting_a_format_is_refused_with_the_remedy():
    x, precision = T.matrix("x"), sx.Precision(COARSE)
    function([x], x @ shared([[0.3]], "W"), precision=precision)
    with pytest.raises(AttributeError, match="sites={'W.weight': format}"):
        precision.sites["W.weight"].format = FINE
    assert precision.sites["W.weight"].format == COARSE


def distances():
    """A layer that multiplies without a product."""
    x, V, centres = T.matrix("x"), shared(np.eye(2), "V"), shared(np.ones((3, 2)), "centres")
    cost = T.sum((x @ V)[:, None, :] * centres)
    return [x], cost, optim.sgd(cost, [V, centres])


def test_a_trained_matrix_that_stays_float_is_named_once_at_the_users_line():
    graph, precision = distances(), sx.Precision(FINE, storage=None)
    with pytest.warns(sx.PrecisionWarning, match="stay float.*: centres\\.") as caught:
        function(*graph, precision=precision)
        function(*graph, precision=precision)
    assert [warning.filename for warning in caught] == [__file__]
    function(*distances(), precision=sx.Precision(FINE, None, sites={"centres.storage": None}))


def test_a_warning_that_is_an_error_changes_nothing():
    precision = sx.Precision(FINE, storage=None)
    for _ in range(2):
        with pytest.raises(sx.PrecisionWarning):
            function(*distances(), precision=precision)
    assert not precision.sites


def test_an_operand_that_no_site_reaches_is_named():
    """A step that takes the gradient through a product of its own, as Muon and Shampoo do."""
    x, W = T.matrix("x"), shared(np.eye(2), "W")
    g = sx.grad(T.sum(x @ W), W)
    step = T.tanh(g) @ T.tanh(g)
    with pytest.warns(sx.PrecisionWarning, match=r"nothing rounds: .*test_layers.py, line \d+"):
        function([x], [], {W: W - step}, precision=sx.Precision(FINE))


def test_an_input_of_integers_is_named_only_if_inputs_should_be_rounded():
    x = T.TensorType("uint8", (None, None))("x")
    y = x @ shared([[1]], "W")
    function([x], y, precision=sx.Precision(FINE))
    with pytest.warns(sx.PrecisionWarning, match="nothing rounds: W.forward"):
        function([x], y, precision=sx.Precision(FINE, inputs=FINE))


def test_a_range_that_nothing_has_fitted_is_named_once():
    x, V, W = T.matrix("x"), shared([[0.3]], "V"), shared([[0.3]], "W")
    precision = sx.Precision(sx.DynamicFixed(8))
    first, both = (function([x], y, precision=precision) for y in (x @ V, [x @ V, x @ W]))
    with precision.calibrating():
        first([[1]])
    first([[1]])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        both([[1]])
        both([[1]])
    (warning,) = caught
    assert "never calibrated" in str(warning.message)
    assert "ranges: W.weight, W.preactivation." in str(warning.message)


def test_a_range_that_is_set_by_hand_needs_no_calibration():
    x, precision = T.matrix("x"), sx.Precision(None, weights=sx.DynamicFixed(4))
    f = function([x], x @ shared([[0.3]], "W"), precision=precision)
    precision.sites["W.weight"].range = 0
    assert_array_equal(f([[1]]), [[0.25]])
