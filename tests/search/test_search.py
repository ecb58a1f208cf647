import numpy as np
import pytest

import symfx as sx
import symfx.tensor as T
from symfx.search.costs import workload_of

from tools.models import NEEDS, Model


def test_the_search_finds_each_need_and_resumes(tmp_path):
    whole = sx.search_widths(model := Model(), 0.01, trials=99)
    precision = whole.precision(whole.best.widths)
    assert Model()(precision) == whole.baseline == 0.1
    assert {name: precision.sites[name].bits for name in NEEDS} == NEEDS
    assert whole.best in whole.frontier and "best" in whole.table()
    assert all(t.error > 0.1 or t is whole.best for t in whole.frontier)

    options = dict(trials=99, path=tmp_path / "s.json")
    with pytest.raises(KeyboardInterrupt):
        sx.search_widths(Model(interrupt=8), 0.01, **options)
    resumed = sx.search_widths(rest := Model(), 0.01, **options)
    assert resumed.trials == whole.trials and rest.calls == model.calls - 7
    with pytest.raises(sx.CheckpointError, match="is a search of DynamicFixed"):
        sx.search_widths(Model(), 0.01, lambda bits: sx.Fixed(bits, 4), **options)
    options["path"].write_text("[1")
    with pytest.raises(sx.CheckpointError, match="damaged"):
        sx.search_widths(Model(), 0.01, **options)


def test_nothing_is_best_if_the_widest_fails(tmp_path):
    found = sx.search_widths(Model(), 0.01, widest=6)
    assert found.best is None and len(found.trials) == 1
    found.plot(tmp_path / "p.png")
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_costs_count_forward_and_backward_products():
    x, W = T.tensor4(), sx.shared(np.ones((5, 3, 2, 2), "float32"), "W")
    dx, dW = sx.grad(T.sum(T.nnet.conv2d(x, W) ** 2), [x, W])
    precision = sx.Precision(sx.Fixed(4, 0), sx.Fixed(9, 0), gradients=sx.Fixed(6, 0))
    sx.function([x], dx, [(W, W - dW)], precision=precision, device="numpy")(np.ones((7, 3, 4, 4)))
    workload, bits = workload_of(precision), {n: site.bits for n, site in precision.sites.items()}
    assert workload.bit_operations(bits) == 7 * 9 * 60 * (32 * 4 + 6 * 4 + 32 * 6)
    assert workload.bits_stored(bits) == 60 * 9
