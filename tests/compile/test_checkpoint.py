import json
import os
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx import optim

from tools.models import X, Y, network, trained, values
from tools.support import SAMPLES


def test_training_resumes_on_another_device(tmp_path, device):
    sx.save(tmp_path / "a.npz", trained(4, device)[0], extra={"best": np.float32(0.5)})
    train, _, params = network("numpy")
    assert sx.load(tmp_path / "a.npz", train) == {"best": 0.5}
    train(X, Y)
    sx.save(tmp_path / "a.npz", train)
    train, _, params = network(device)
    sx.load(tmp_path / "a.npz", train)
    for _ in range(4):
        train(X, Y)
    assert values(params) == values(trained(9)[2]) != values(trained(5)[2])


def test_an_inference_function_loads_what_it_needs(tmp_path):
    train, predict, _ = trained(7)
    sx.save(tmp_path / "a.npz", train)
    fresh = network()[1]
    sx.load(tmp_path / "a.npz", fresh)
    assert_array_equal(fresh(X), predict(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"units": 5}, r"W1 is float32\(4, 6\) in the file, but float32\(4, 10\) here"),
        ({"bits": 9}, "has bits 8 in the file, but 9 here"),
    ],
)
def test_another_model_is_refused_and_unchanged(change, message):
    train, _, params = network(**change)
    before = values(params)
    with pytest.raises(sx.CheckpointError, match=message):
        sx.load(SAMPLES / "checkpoint-v1.npz", train)
    assert values(params) == before


def test_damage_is_refused_or_harmless(tmp_path):
    whole, path, rng = (
        (SAMPLES / "checkpoint-v1.npz").read_bytes(),
        tmp_path / "a.npz",
        np.random.default_rng(0),
    )
    train, _, params = network()
    sx.load(SAMPLES / "checkpoint-v1.npz", train)
    before, refused = values(params), 0
    for at in rng.integers(len(whole), size=25):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
            path.write_bytes(content)
            try:
                sx.load(path, train)
            except sx.CheckpointError as error:
                refused += "a.npz" in str(error)
            assert values(params) == before
    assert refused > 30


def test_a_later_version_and_a_plain_npz_are_named(tmp_path):
    manifest = np.frombuffer(json.dumps({"version": 99}).encode(), "uint8")
    np.savez(tmp_path / "later.npz", **{"@manifest": manifest})
    np.savez(tmp_path / "plain.npz", W1=np.array([object()]))
    for name, message in (("later", "version 99"), ("plain", "not a symfx checkpoint")):
        with pytest.raises(sx.CheckpointError, match=message):
            sx.load(tmp_path / f"{name}.npz", network()[0])


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path, w = tmp_path / "a.npz", sx.shared(np.ones(2), "../w")
    sx.save(path, w)
    assert not any("/" in name for name in zipfile.ZipFile(path).namelist())
    before = path.read_bytes()
    w.set_value([2, 3])

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left.*a.npz"):
        sx.save(path, w)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def namesakes(order, device="numpy"):
    """Two parameters named W, of 0.01 and of 20. The results come in the given order."""
    x = T.matrix("x")
    params = [sx.shared(np.full((2, 2), k, "float32"), "W") for k in (0.01, 20)]
    results = [T.dot(x, W) for W in params]
    options = dict(precision=sx.Precision(sx.DynamicFixed(10)), device=device)
    predict = sx.function([x], [results[i] for i in order], **options)
    cost = sum(y.sum() for y in results)
    return lambda: sx.function([x], cost, optim.sgd(cost, params, 0.0), **options), predict


@pytest.mark.parametrize("trains", [False, True])
def test_ranges_return_to_their_own_parameters(tmp_path, device, trains):
    train = namesakes([0, 1], device)[0]()
    with train.precision.calibrating():
        train(np.eye(2))
    sx.save(tmp_path / "a.npz", train)

    make_train, predict = namesakes([1, 0], device)
    sx.load(tmp_path / "a.npz", make_train() if trains else predict)
    assert_allclose([y[0, 0] for y in predict(np.eye(2))], [20, 0.01], 0.01)


def test_a_program_that_only_predicts_learns_from_the_file_what_was_trained(tmp_path):
    def model():
        x = T.matrix("x")
        W, table = sx.shared(np.float32([[1]]), "W"), sx.shared(np.float32([0.3]), "table")
        return x, W, x @ W + table, sx.Precision(None, weights=sx.Fixed(4, 2))

    x, W, y, precision = model()
    train = sx.function([x], [], optim.sgd(y.sum(), [W]), precision=precision, device="numpy")
    sx.save(tmp_path / "a.npz", train)
    x, W, y, precision = model()
    predict = sx.function([x], y, precision=precision, device="numpy")
    sx.load(tmp_path / "a.npz", predict)
    assert predict([[0]]) == np.float32(0.3)


def one_layer(start, precision):
    x, W = T.matrix("x"), sx.shared(np.float32(start), "W")
    y = T.dot(x, W)
    updates = optim.momentum(y.sum(), [W])
    return W, sx.function([x], y, updates, precision=precision, device="numpy")


def test_a_float_run_starts_a_quantized_one(tmp_path):
    sx.save(tmp_path / "a.npz", one_layer([[0.3], [-0.7]], None)[1], extra=7)
    W, train = one_layer([[0], [0]], sx.Precision(sx.Fixed(8, 3), None))
    with pytest.raises(sx.CheckpointError, match="pass strict=False"):
        sx.load(tmp_path / "a.npz", train)
    assert not W.get_value().any()
    with pytest.warns(sx.CheckpointWarning, match="Left fresh: site W.weight, site W.preact"):
        assert sx.load(tmp_path / "a.npz", train, strict=False) == 7
    assert_array_equal(train(np.eye(2)), [[0.25], [-0.75]])


def test_a_quantized_run_starts_a_float_one(tmp_path):
    sx.save(tmp_path / "a.npz", one_layer([[0.3], [-0.7]], sx.Precision(sx.Fixed(8, 3)))[1])
    _, train = one_layer([[0], [0]], None)
    with pytest.warns(sx.CheckpointWarning, match="in part. Unused: site W.weight"):
        sx.load(tmp_path / "a.npz", train, strict=False)
    assert_array_equal(train(np.eye(2)), np.float32([[0.3], [-0.7]]))


def test_a_site_of_another_format_is_left_fresh(tmp_path):
    sx.save(tmp_path / "a.npz", one_layer([[0.3]], sx.Precision(sx.Fixed(8, 6)))[1])
    _, train = one_layer([[0]], sx.Precision(sx.Fixed(4, 2)))
    with pytest.warns(sx.CheckpointWarning, match="Left fresh: site W.weight"):
        sx.load(tmp_path / "a.npz", train, strict=False)
    assert train([[1]]) == 0.25


def test_another_shape_is_refused_even_if_not_strict(tmp_path):
    sx.save(tmp_path / "a.npz", one_layer([[0.3]], None)[1])
    with pytest.raises(sx.CheckpointError, match=r"W is float32\(1, 1\) in the file"):
        sx.load(tmp_path / "a.npz", one_layer([[0], [0]], None)[1], strict=False)


def test_float_checkpoint_starts_quantized_training(tmp_path, device):
    """A checkpoint of a float model refused, for want of the quantizers' state."""

    def model(start, precision):
        x, W = T.matrix("x"), sx.shared(np.float32(start), name="W")
        y = T.dot(x, W)
        return W, sx.function(
            [x], y, optim.momentum(y.sum(), [W]), precision=precision, device=device
        )

    sx.save(tmp_path / "float.npz", model([[0.3], [-0.7]], None)[1])
    W, train = model([[0], [0]], sx.Precision(sx.Fixed(8, 3), None))
    sx.load(tmp_path / "float.npz", [W])
    assert_array_equal(train(np.eye(2)), [[0.25], [-0.75]])


def test_float16_state_of_version_1_loads_into_float32():
    """The sample holds one step of momentum, and of a delayed scale, on float16 tensors."""
    w, g = sx.shared(np.float16([1, 1]), "w"), T.vector("g", dtype="float16")
    rounded = sx.quantize(g, sx.Scaled(sx.Fixed(3, 0, symmetric=True), history=1))
    step = sx.function([g], rounded, optim.momentum([g], [w], 0.25, 0.5), device="numpy")
    sx.load(SAMPLES / "checkpoint-v1-float16.npz", step)
    assert step([1.25, 0]).tolist() == [1, 0]
    assert w.get_value().tolist() == [-0.4375, 1.375]
