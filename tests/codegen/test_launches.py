"""What only the CUDA target does. test_cuda.py runs these under vgpu."""

import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import symfx as sx
import symfx.tensor as T

if os.environ.get("SYMFX_TEST_DEVICE") != "cuda":
    pytest.skip("they run in test_cuda.py", allow_module_level=True)


def whole_numbers(*shape):
    return np.random.default_rng(sum(shape)).integers(-8, 9, shape).astype("float32")


@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmax_is_one_launch_along_either_axis(axis, target):
    x, values = T.matrix("x"), whole_numbers(70, 44)
    f = sx.function([x], T.nnet.softmax(x, axis), device=target)
    assert_allclose(f(values), special.softmax(values, axis), rtol=1e-5)
    assert f.source().count("def kernel") == 1


def test_a_reader_of_other_rows_waits_for_the_next_launch(target):
    x, values = T.matrix("x"), whole_numbers(300, 300)
    f = sx.function([x], x - x.sum(1)[::-1, None], device=target)
    assert_array_equal(f(values), values - values.sum(1)[::-1, None])
    assert f.source().count("def kernel") == 2


def test_large_arguments_of_queued_calls_do_not_mix(target):
    x, scale, total = T.vector("x"), T.scalar("scale"), sx.shared(np.zeros(8000, "float32"))
    f = sx.function([x, scale], updates=[(total, total * 2 + x * scale)], device=target)
    values, expected = whole_numbers(8000), 0
    for step in range(6):
        f(values, step)
        expected = expected * 2 + values * step
        values += 1
    assert_array_equal(total.get_value(), expected)


@pytest.mark.parametrize("number", [None, sx.Fixed(8, 0)])
def test_cublas_takes_large_products(number, target, monkeypatch):
    monkeypatch.setattr("symfx.codegen.cuda.blas.LARGE", 1000)
    x, W = T.matrix("x"), sx.shared(whole_numbers(30, 21))
    a, b = (sx.quantize(v, number) if number else v for v in (x, W))
    f = sx.function([x], [T.dot(a, b.T) + 1, T.dot(a.T, a)], device=target)
    for _ in range(2):
        values, w = whole_numbers(19, 21), W.get_value()
        for got, want in zip(f(values), [values @ w.T + 1, values.T @ values], strict=True):
            assert_array_equal(got, want)
        sx.function([], updates=[(W, -W)], device="numpy")()  # moves it
    assert f.source().count("# cuBLAS") == 2


def test_the_largest_tile_is_mostly_tensor_core_work(target):
    from symfx.codegen import cache
    from symfx.codegen.cuda.loader import job_of

    from tools.cuda_step import machine_code

    x, values = T.matrix("x"), whole_numbers(512, 256)
    q = sx.quantize(x, sx.Fixed(8, 0))
    f = sx.function([x], T.dot(q, q.T), device=target)
    assert_array_equal(f(values), values @ values.T)
    assert "tile_uint16_128_128_64" in f.source()
    launch = f._latest.latest[-1].variant.executable.launches[-1]
    if (names := machine_code(cache.load(job_of(launch).key).partition(b"\n")[2])) is None:
        pytest.skip("it needs nvidia-cuda-nvdisasm")
    starts = "HMMA", "LDSM", "LDGSTS", "LDL", "STL"
    counts = [sum(n for name, n in names.items() if name.startswith(start)) for start in starts]
    assert counts == [64, 24, 8, 0, 0]  # for each of 8 warps
