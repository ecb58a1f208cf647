"""What only the CUDA target does. test_cuda.py runs these under vgpu."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import symfx as sx
import symfx.tensor as T

from tools.support import only_on_cuda, whole_numbers

only_on_cuda()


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


@pytest.mark.parametrize("number", [None, sx.Fixed(8, 0), sx.number_format("bfloat16")])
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


def test_cublas_sees_through_reshapes_and_slices(target, monkeypatch):
    monkeypatch.setattr("symfx.codegen.cuda.blas.LARGE", 1000)
    x, W, arrays = T.tensor3("x"), T.matrix("W"), (whole_numbers(6, 5, 24), whole_numbers(24, 30))

    def products(x, W):
        rotated = x.transpose(2, 0, 1) + 1  # By itself, this would lie in memory as `x` does.
        return [x @ W[:, 3:], rotated.reshape((24, 30)) @ W.T, x.swapaxes(0, 1) @ W]

    f = sx.function([x, W], products(x, W), device=target)
    for got, want in zip(f(*arrays), products(*arrays), strict=True):
        assert_array_equal(got, want)
    records = [record for record in f.kernels() if record.instruction]
    assert sorted(record.blocks is None for record in records) == [False, True, True]


def test_large_products_of_rows_that_are_chosen_at_run_time(target, monkeypatch):
    monkeypatch.setattr("symfx.codegen.cuda.blas.LARGE", 1000)
    x, values = T.tensor3("x"), np.sign(whole_numbers(3, 20, 20))
    chained, _ = sx.foldl(lambda row, h: row @ h, x, x[0])
    f = sx.function([x], [chained, x[x.sum((1, 2)).argmax()] @ x[1]], device=target)
    first, second, third = values
    expected = third @ second @ first @ first, values[values.sum((1, 2)).argmax()] @ second
    assert_array_equal(f(values), expected)


@pytest.mark.parametrize("shape", [(250, 200, 240), (380, 200, 60), (60, 200, 380)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_large_float32_tiles(shape, transposed, target, monkeypatch):
    from symfx.codegen.cuda.device import get_device

    monkeypatch.setattr(get_device(), "multiprocessors", 1)
    m, k, n = shape
    a, b = whole_numbers(m, k), whole_numbers(k, n)
    x, y = T.matrix("x"), T.matrix("y")
    f = sx.function([x, y], x.T @ y.T if transposed else x @ y, device=target)
    assert_array_equal(f(a.T, b.T) if transposed else f(a, b), a @ b)
    assert re.search(r"tile_float32_(128|64_128)", f.source())


def test_the_largest_tile_is_mostly_tensor_core_work(target, monkeypatch):
    from symfx.codegen import cache
    from symfx.codegen.cuda.device import get_device
    from symfx.codegen.cuda.loader import job_of

    from tools.sass import machine_code

    device = get_device()
    if device.capability < (8, 0):
        pytest.skip("such a card has too little shared memory for that tile")
    monkeypatch.setattr(device, "multiprocessors", 8)
    x, values = T.matrix("x"), whole_numbers(512, 256)
    q = sx.quantize(x, sx.Fixed(8, 0))
    f = sx.function([x], T.dot(q, q.T), device=target)
    assert_array_equal(f(values), values @ values.T)
    assert "tile_float16_128_128_64" in f.source()
    launch = f._latest.latest[-1].variant.executable.commands[-1].work
    if (names := machine_code(cache.load(job_of(launch).key).partition(b"\n")[2])) is None:
        pytest.skip("it needs nvidia-cuda-nvdisasm")
    starts = "HMMA", "LDSM", "LDGSTS", "LDL", "STL"
    counts = [sum(n for name, n in names.items() if name.startswith(start)) for start in starts]
    # From Blackwell on, NVVM leaves each operand's four copies as a loop.
    copies = 8 if device.capability < (10, 0) else 2
    assert counts == [64, 24, copies, 0, 0]  # for each of 8 warps
