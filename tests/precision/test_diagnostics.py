import math

import numpy as np
import pytest

import symfx as sx
import symfx.tensor as T

from tools.support import small_model


def test_a_sample_by_hand(device):
    x, precision = T.vector("x"), sx.Precision(sx.Fixed(4, 1))  # from -4 to 3.5
    f = sx.function([x], sx.mark(x, "v"), precision=precision, device=device)
    sample = f.diagnose([0, 0.125, -4, 5.5, 1.25, 1.5, np.nan, -1])["v"]
    assert sample[1:6] == (3.5, 5.5, 1 / 8, 1 / 8, 1 / 8)
    signal, noise = 0.125**2 + 16 + 5.5**2 + 1.25**2 + 1.5**2 + 1, 0.125**2 + 4 + 0.25**2
    assert sample.snr == pytest.approx(10 * math.log10(signal / noise))
    assert sample.exponents == {-3: 1, 0: 3, 2: 2}


def test_a_block_overflows_above_its_own_limit():
    x, precision = T.vector("x"), sx.Precision(sx.MX(sx.float_format("float4_e2m1fn"), block=2))
    f = sx.function([x], sx.mark(x, "v"), precision=precision, device="numpy")
    sample = f.diagnose([7, 0.1, 20, 24])["v"]
    assert (sample.overflow, sample.underflow) == (0.25, 0.25)


def test_watching_changes_nothing():
    fmt = sx.DynamicFixed(8, interval=2, rounding="stochastic")
    plain, _, data = small_model(sx.Precision(fmt), "numpy")
    watched, predict, _ = small_model(precision := sx.Precision(fmt, diagnostics=3), "numpy")
    assert [plain(*data) for _ in range(7)] == [watched(*data) for _ in range(7)]
    predict(data[0])
    with pytest.raises(IndexError):
        watched(data[0], data[1] + 9)
    samples = precision.sites["W1.weight"].samples
    assert [s.step for s in samples] == [0, 3, 6] and samples[0].limit == 8 * samples[2].limit
    assert samples[0].snr < samples[2].snr and "SNR" in precision.report()
    assert not plain.precision.sites["W1.weight"].samples and not plain.compilation._observers


@pytest.mark.parametrize(
    ("rate", "size", "site"), [(0, 1e5, "W.preactivation"), (1e6, 1, "W.storage")]
)
def test_the_first_nonfinite_step_and_tensor(rate, size, site, device):
    x, lr, W = T.matrix(), T.scalar(), sx.shared(np.ones((2, 2), "float32"), "W")
    precision = sx.Precision(sx.float_format("float16"))
    updates = [(W, W - lr * sx.grad(T.sum(T.dot(x, W) ** 2), W))]
    train = sx.function([x, lr], updates=updates, precision=precision, device=device)
    for step in range(5):
        assert step > 2 or precision.first_nonfinite is None
        train(np.ones((1, 2)) * (size if step == 2 else 1), rate if step == 2 else 0)
    assert precision.first_nonfinite == (2, site)
    assert f"at step 2, in {site}" in precision.report()
