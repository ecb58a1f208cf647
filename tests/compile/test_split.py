"""A training function in two halves, without PyTorch."""

import numpy as np
from numpy.testing import assert_allclose

import symfx as sx
import symfx.tensor as T
from symfx.compile.split import SplitFunction


def test_each_backward_call_has_the_state_and_the_values_of_its_forward_one(device):
    """On CUDA, the residuals stay on the GPU."""
    rng = np.random.default_rng(0)
    w = np.float32(rng.normal(size=(5, 6)))
    x, W, gain = T.matrix("x"), sx.shared(w, "W"), sx.shared(np.float32(1), "gain")
    outputs = [T.tanh(x @ W) * gain, (x @ W).sum()]
    split = SplitFunction([x], outputs, [x, W], {gain: gain + 1}, None, device, device == "cuda")

    batches = [np.float32(rng.normal(size=(n, 5))) for n in (3, 4, 7)]
    calls = [split.forward([batch.copy()]) for batch in batches]
    for factor, (batch, (found, residuals, tape)) in enumerate(zip(batches, calls, strict=True), 1):
        tape.arguments[0][:] = np.nan
        y = np.tanh(batch @ w)
        assert_allclose(np.asarray(found[0]), factor * y, atol=1e-5)
        for seed in (None, np.array(2, "float32")):
            gradients = split.backward(tape, residuals, [y, seed])
            g = factor * y * (1 - y * y) + (seed or 0)
            assert_allclose(np.asarray(gradients[W]), batch.T @ g, atol=1e-4)
            assert_allclose(np.asarray(gradients[x]), g @ w.T, atol=1e-4)
    assert gain.get_value() == 4
