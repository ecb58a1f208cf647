"""Replays of the paper's original program. traces/README.md gives the tolerances."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tools import replay
from tools.support import ROOT, output_of

TRACES = ROOT / "tests" / "traces"


def named(pattern):
    paths = sorted(TRACES.glob(pattern))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def tensors(results):
    return [key for key in results if key[0] in "Wbv" or key == "infer"]


@named("*dfxp*.npz")
def test_dynamic_fixed_point_is_equal_bit_for_bit(path, device):
    trace = replay.load(path)
    results = replay.replay(trace, device)
    wide = trace["comp_bits"] == 31
    for key in tensors(results):
        assert_array_equal(results[key][~wide], trace[key][~wide], key)
        assert_allclose(results[key][wide], trace[key][wide], rtol=0, atol=1e-5, err_msg=key)
    assert_array_equal(results["ranges"], trace["ranges"])
    assert_array_equal(results["infer_init"], trace["infer_init"])
    for key in ("over", "over_half"):
        assert_allclose(results[key], trace[key], rtol=0, atol=1e-6)


@named("*_flp.npz")
@pytest.mark.slow
def test_float32_runs_free(path, device):
    trace = replay.load(path)
    results = replay.replay(trace, device)
    for key in tensors(results):
        assert_allclose(results[key], trace[key], rtol=0, atol=1e-4, err_msg=key)


@named("*_[fh][xf][pl]*.npz")
@pytest.mark.slow
def test_wide_formats_differ_by_a_step_at_most(path, device):
    trace = replay.load(path)
    config, results = trace["config"], replay.replay(trace, device, restart=True)
    got, recorded = (
        np.concatenate([r[key].ravel() for key in tensors(results)]) for r in (results, trace)
    )
    if config["format"] == "HFLP":
        step = np.spacing(abs(recorded).astype("float16"))
    else:
        step = 2.0 ** (config["initial_range"] - config["comp_bits"])
    assert (abs(got - recorded) <= step).all()
    assert np.mean(got != recorded) < 0.002


@named("mlp_dfxp_5_9_11.npz")
def test_trace_shows_the_recorded_intermediates(path, device):
    trace = replay.load(path)
    network = replay.Network(trace, device)
    values = network.train.trace(*network.arguments(trace, 0))
    assert set(values) == set(network.precision.sites)
    order = [
        "W0.preactivation",
        "W2.activation",
        "W2.activation.grad",
        "W0.weight.grad",
        "W0.storage",
    ]
    assert [name for name in values if name in order] == order
    for group in ("z", "y", "dEdy", "dEdz", "dEdw", "dEdb"):
        for i in range(3):
            assert_array_equal(values[replay.SITES[group].format(i)], trace[f"q_{group}_{i}"][0])
    assert_array_equal(values["W1.storage"], trace["W_1"][0])
    assert_array_equal(network.state["W_1"].get_value(), trace["W0_1"])
    assert network.precision.sites["W1.storage"].steps == 0


def test_a_dense_layer_has_the_papers_thirteen_quantizers():
    network = replay.Network(replay.load(TRACES / "mlp_dfxp_5_9_11.npz"), "numpy")
    kinds = [type(node.op).__name__ for node in network.train.graph.toposort()]
    assert (kinds.count("Quantize"), kinds.count("Overflow")) == (3 * 13, 3 * 10)


def test_the_script_reads_only_the_inputs(tmp_path):
    with np.load(TRACES / "mlp_dfxp_5_9_11.npz") as data:
        trace = dict(data)
    recorded = ("W_", "b_", "vW_", "vb_", "q_", "over", "ranges", "infer", "errors")
    np.savez(tmp_path / "in.npz", **{k: v for k, v in trace.items() if not k.startswith(recorded)})
    output_of(replay.__file__, tmp_path / "in.npz", tmp_path / "out.npz", "--device", "numpy")
    with np.load(tmp_path / "out.npz") as results:
        for key in ("W_0", "vb_2", "ranges", "infer"):
            assert_array_equal(results[key], trace[key])
