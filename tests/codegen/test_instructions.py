"""The matrix instructions and their tiles. Each has a portable form, so every CPU tests them all."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T
from symfx import codegen, ops
from symfx.codegen import instructions
from symfx.codegen.cpu import lazy

from tools.support import output_of, python, symbolic

BFLOAT16 = sx.float_format("bfloat16")


@pytest.fixture(autouse=True)
def every_instruction(monkeypatch):
    monkeypatch.setattr(codegen, "matmul_instructions", lambda _: list(instructions.CPU_FEATURES))


def rounded_product(format, a, b, transposed=(False, False), **options):
    """The product of two rounded matrices, and the instructions in its kernels."""
    arrays = [x.T.copy() if flip else x for x, flip in zip((a, b), transposed, strict=True)]
    inputs = list(map(symbolic, arrays))
    left, right = (x.T if flip else x for x, flip in zip(inputs, transposed, strict=True))
    y = sx.quantize(left, format) @ sx.quantize(right, format)
    f = sx.function(inputs, y, device="cpu", **options)
    return f(*arrays), instructions_of(f)


def instructions_of(f):
    return set(re.findall(r"multiply_(\w+?)_(?:singly_)?into", f.source()))


def whole_numbers(low, high, *shape):
    return np.float32(np.random.default_rng(shape).integers(low, high + 1, shape))


@pytest.mark.parametrize("transposed", [(False, False), (True, True)])
@pytest.mark.parametrize(
    ("format", "name", "top"),
    [(sx.Fixed(8, 0), "int8", 127), (sx.Fixed(9, 0), "int16", 255), (BFLOAT16, "bfloat16", 127)],
)
def test_extreme_codes_in_shapes_that_divide_no_tile(format, name, top, transposed):
    for m, k, n in [(53, 251, 70), (2, 2, 2), (7, 255, 3)]:
        a, b = whole_numbers(-top - 1, top, m, k), whole_numbers(-top - 1, top, k, n)
        a[0], a[1], b[:, 0], b[:, 1] = -top - 1, top, -top - 1, top
        found, used = rounded_product(format, a, b, transposed)
        assert used == {name}
        assert_array_equal(found, np.int64(a) @ np.int64(b))


@pytest.mark.parametrize(("bits", "terms"), [(8, 2**17 - 1), (8, 2**17 + 5), (13, 127), (13, 129)])
def test_sums_at_the_bound_of_an_int32_and_beyond_it(bits, terms):
    least = -(2 ** (bits - 1))
    a = np.float32([[least] * terms, [-least - 1] * terms])
    found, used = rounded_product(sx.Fixed(bits, 0), a, a.T.copy())
    assert used == {"int8" if bits == 8 else "int16"}
    assert_array_equal(found, np.float32(np.int64(a) @ np.int64(a.T)))


def test_a_negated_least_code_does_not_fit_int8():
    a = T.matrix()
    rounded = sx.quantize(a, sx.Fixed(8, 0))
    f = sx.function([a], -rounded @ rounded, device="cpu")
    assert_array_equal(f(np.full((2, 2), -128)), np.full((2, 2), -2 * 128 * 128))


def test_bfloat16_pairs_take_their_later_term_first():
    """Intel's manual gives that order, with each sum rounded to nearest."""
    rng = np.random.default_rng(0)
    a, b = (
        np.float32(rng.normal(size=shape) * 2.0 ** rng.integers(-9, 9, shape))
        for shape in [(5, 64), (64, 9)]
    )
    a, b = (x.astype(ml_dtypes.bfloat16).astype("float32") for x in (a, b))
    total = np.zeros((5, 9), "float32")
    for k in np.arange(64) ^ 1:
        total += np.outer(a[:, k], b[k])
    assert_array_equal(rounded_product(BFLOAT16, a, b)[0], total)


def test_a_lazy_function_adds_bfloat16_as_its_kernel_will(monkeypatch):
    a = np.float32(np.random.default_rng(0).normal(size=(6, 601)))
    results = []
    for patience in (1e9, -1):
        monkeypatch.setattr(lazy, "PATIENCE", patience)
        results.append(rounded_product(BFLOAT16, a, a.T.copy(), lazy=True)[0])
    assert_array_equal(*results)


NAMES = {"int8": "int8", **dict.fromkeys("fp8 bfloat16 mxfp8 mxfp4 nvfp4".split(), "bfloat16")}


def layer(format, arrays, device, product=T.dot):
    """A layer's result and its two gradients, with every operand in a format."""
    x, w, g = arrays
    inputs, weight = [symbolic(x), symbolic(g)], sx.shared(w, "W")
    y = product(inputs[0], weight)
    results = [y, *sx.grad(None, [inputs[0], weight], known_grads={y: inputs[1]})]
    rounding = sx.Product(format, format)
    precision = sx.Precision(sx.Recipe(rounding, rounding, rounding))
    f = sx.function(inputs, results, precision=precision, device=device)
    return f(x, g), f


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [np.float32(rng.normal(size=shape)) for shape in shapes]


def assert_as_on_numpy(format, arrays, product=T.dot):
    found, f = layer(format, arrays, "cpu", product)
    for got, want in zip(found, layer(format, arrays, "numpy", product)[0], strict=True):
        largest = np.abs(want[np.isfinite(want)]).max(initial=0)
        assert_allclose(got, want, rtol=0, atol=largest * 2e-6)
    return f


@pytest.mark.parametrize("name", NAMES)
def test_a_scale_changes_a_product_only_by_rounding(name):
    f = assert_as_on_numpy(sx.number_format(name), normal((40, 70), (70, 33), (40, 33)))
    assert instructions_of(f) == {NAMES[name]}


@pytest.mark.parametrize(("groups", "names"), [(1, {"int8"}), (2, {"float32"})])
def test_the_scales_of_rows_in_a_convolution(groups, names):
    x, w, g = normal((4, 4, 5, 5), (4, 4 // groups, 3, 3), (4, 4, 3, 3))
    sizes = np.float32([1, 10, 100, 1000])
    arrays = [a * sizes[:, None, None, None] * sizes[: a.shape[1], None, None] for a in (x, w, g)]

    def convolve(x, w):
        return T.nnet.conv2d(x, w, border_mode=1, subsample=(2, 2), num_groups=groups)

    by_rows = sx.Scaled(sx.Fixed(8, 0, symmetric=True), per="row")
    assert instructions_of(assert_as_on_numpy(by_rows, arrays, convolve)) == names


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_still_shows(name, bad):
    arrays = normal((40, 70), (70, 33), (40, 33))
    arrays[0][3, 4] = bad
    assert_as_on_numpy(sx.number_format(name), arrays)
    if np.isnan(bad):
        assert np.isnan(layer(sx.number_format(name), arrays, "cpu")[0][0][3]).all()


@pytest.mark.parametrize("exponent", [-70, -110, -126, -130])
def test_tiny_scales_of_blocks_are_not_flushed(exponent):
    """The elements span E4M3's whole range, so the least lie 2**17 below the peak."""
    a = np.zeros((3, 32), "float32")
    a[:, 0], a[:, 1] = 2.0**exponent, [2.0 ** (exponent - 17 if exponent > -120 else -136)] * 3
    b = np.zeros((4, 32), "float32")
    b[:, 1] = 2.0**100
    x, y = T.matrix(), T.matrix()
    rounded = [sx.quantize(each, sx.number_format("mxfp8")) for each in (x, y)]
    f = sx.function([x, y], rounded[0] @ rounded[1].T, device="cpu")
    assert_array_equal(f(a, b), np.float64(a) @ np.float64(b.T))
    assert instructions_of(f) == {"bfloat16"} and "carefully" in f.source()


def test_scales_that_cancel_do_not_overflow():
    a = np.full((2, 64), 1e37, "float32")
    found, used = rounded_product(sx.number_format("int8"), a, np.full((64, 2), 1e-30, "float32"))
    assert used == {"int8"}
    assert_allclose(found, np.full((2, 2), 64e7), rtol=1e-6)


@pytest.mark.parametrize("element", [sx.Float(6, 3, bias=3), sx.Fixed(8, -52)], ids=str)
def test_a_scale_stays_in_the_sum_if_the_bare_elements_would_overflow(element):
    a = np.ones((2, 4096), "float32")
    found, _ = rounded_product(sx.Scaled(element), a, a.T.copy())
    assert_allclose(found, np.full((2, 2), 4096), rtol=1e-4)


def test_exact_mode_keeps_the_scales_in_the_sum():
    x, w = T.matrix(), sx.shared(np.ones((8, 8), "float32"), "W")
    int8 = sx.number_format("int8")
    exact = sx.Precision(int8, None, int8, placement="operands", accumulator=sx.Accumulator(None))
    f = sx.function([x], x @ w, precision=exact, device="cpu")
    with pytest.warns(RuntimeWarning, match="cannot be exact"):
        f(np.ones((8, 8)))
    lowered = f.passes["lower_to_integers"].toposort()
    assert "move_scales_out" not in f.passes
    assert not any(isinstance(node.op, ops.NarrowDot) for node in lowered)


ANOTHER_PROCESSOR = """
import sys, pytest
from symfx.codegen.cpu import host
host.has = lambda feature: feature in sys.argv[1:]
sys.exit(pytest.main(["-q", "-k", "extreme or bound or divide or long_red", "tests/codegen"]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("feature", ["avx512bw", "neon"])
def test_the_loops_of_other_processors_are_correct_here(feature, tmp_path):
    result = python("-c", ANOTHER_PROCESSOR, feature, SYMFX_CACHE_DIR=tmp_path)
    assert result.returncode == 0, result.stdout[-3000:]


X86 = "x86_64-unknown-linux-gnu"
WIDE = "+avx,+avx512bw,+avx512vnni,+avx512bf16"
ON_X86 = {"float32": "vfmadd231ps", "int8": "vpdpbusd", "int16": "vpdpwssd"}


@pytest.mark.parametrize(
    ("processor", "sums", "expected"),
    [
        ((X86, "znver5", WIDE), 24, ON_X86 | {"bfloat16": "vdpbf16ps"}),
        ((X86, "alderlake", "+avx,+avxvnni"), 12, ON_X86),
        ((X86, "znver3", "+avx"), 12, {"float32": "vfmadd231ps", "int16": "vpmaddwd"}),
        (("arm64-apple-darwin", "apple-m1"), 24, {"float32": "fmla", "int16": "smlal"}),
    ],
    ids=["zen5", "alder lake", "zen3", "apple, which lists no features"],
)
def test_a_tile_is_one_instruction_for_each_sum_and_spills_none(processor, sums, expected):
    loops = json.loads(output_of("-m", "tools.assembly", *processor))
    assert loops.keys() == expected.keys()
    for name, lines in loops.items():
        assert sum(line.startswith(expected[name]) for line in lines) == sums
        assert not [line for line in lines if re.search(r"mm\d.*%rsp|%rsp.*mm\d|\[sp", line)]
