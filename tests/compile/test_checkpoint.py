import json
import os
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symfx as sx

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
