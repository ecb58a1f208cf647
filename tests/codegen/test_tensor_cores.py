"""Narrow floats on tensor cores: every operand is held exactly, or the product runs in float32."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import only_on_cuda, run, whole_numbers

only_on_cuda()

TENSOR_CORES = ({"bfloat16"}, {"float16"})


def product_of(name):
    format = sx.number_format(name)
    a, b = T.matrix("a"), T.matrix("b")
    return sx.function([a, b], sx.quantize(a, format) @ sx.quantize(b, format), device="cuda")


def rounded(name, x):
    return np.float64(run(lambda v: sx.quantize(v, sx.number_format(name)), x, device="numpy"))


def instructions(f):
    return {record.instruction for record in f.kernels()} - {None}


@pytest.mark.parametrize(
    "name", ["fp8", "fp8_e5m2", "int8", "bfloat16", "float16", "mxfp8", "mxfp4", "mxint8", "nvfp4"]
)
def test_a_product_equals_float64_within_the_rounding_of_its_sums(name, target):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape, "float32") * 3 for shape in [(70, 104), (104, 53)])
    f = product_of(name)
    left, right = rounded(name, a), rounded(name, b)
    assert (abs(f(a, b) - left @ right) <= 2**-20 * (abs(left) @ abs(right))).all()
    assert instructions(f) in TENSOR_CORES


@pytest.mark.parametrize(
    "dtype", [ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn]
)
def test_every_finite_value_passes_through_unchanged(dtype, target):
    dtype = np.dtype(dtype)
    values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        values = np.nan_to_num(values.astype("float32"), posinf=0, neginf=0).reshape(-1, 16)
    assert_array_equal(product_of(dtype.name)(values, np.eye(16, 32))[:, :16], values)


@pytest.mark.parametrize("name", ["bfloat16", "fp8", "int8", "mxfp8"])
@pytest.mark.parametrize("size", [(16, 32), (3, 5)], ids=["a tile", "a thin product"])
def test_nan_and_infinity_reach_the_same_results(name, size, target):
    a, b = whole_numbers(20, size[1]), whole_numbers(size[1], size[0])
    a[0, 0], a[1, 1], a[2, 2] = np.inf, -np.inf, np.nan
    a.view("uint32")[3, 3] = 0x7F800001  # Its upper half alone would be an infinity.
    with np.errstate(invalid="ignore"):
        expected = (rounded(name, a)[:, :, None] * rounded(name, b)).sum(1)
        assert_allclose(product_of(name)(a, b), expected, 1e-6, 1e-4)


@pytest.mark.parametrize("exponent", [-140, -128, -60, 100])
def test_blocks_of_very_different_sizes_lose_nothing(exponent, target):
    a, b = whole_numbers(32, 32) * 1.125, np.eye(32, dtype="float32")
    f = product_of("mxfp8")
    assert_array_equal(f(a, b), rounded("mxfp8", a))
    assert instructions(f) in TENSOR_CORES
    a[5] = np.ldexp(a[5], exponent)
    assert_array_equal(f(a, b), rounded("mxfp8", a))


def test_a_long_product_of_floats_is_split(target):
    a = whole_numbers(16, 4096) / 8
    f = product_of("bfloat16")
    assert_array_equal(f(a, a.T), a @ a.T)
    assert max(record.blocks for record in f.kernels() if record.instruction) > 1


def test_a_matrix_is_rounded_once_for_all_its_products(target):
    x, values = T.matrix("x"), whole_numbers(48, 32)
    weights = [sx.shared(whole_numbers(32, n), f"W{n}") for n in (40, 56)]
    grads = sx.grad(sum(((x @ W) ** 2).sum() for W in weights), weights)
    own, oracle = (
        sx.function([x], grads, precision=sx.Precision(sx.recipe("fp8")), device=device)
        for device in (target, "numpy")
    )
    for got, want in zip(own(values), oracle(values), strict=True):
        assert_allclose(got, want, atol=1e-5 * abs(want).max())
    encoders = [node for node in own.passes["split_k"].toposort() if str(node.op) == "Encode"]
    assert len([node for node in encoders if node.outputs[0].dtype == "uint16"]) == 5
