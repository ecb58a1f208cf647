"""Floats of 16 bits or fewer against ml_dtypes and gfloat, at every code, midpoint and neighbour."""

import gfloat
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import GFLOAT_MODES, run

NAMES = ["float16", *(name for name in dir(ml_dtypes) if "float" in name)]


def probes(values, dtype="float32"):
    """The magnitudes, one more beyond them, the midpoints, all their neighbours, and both signs."""
    sizes = np.unique(abs(values[np.isfinite(values)]))
    sizes = np.append(sizes, [2 * sizes[-1] - sizes[-2], 2 * sizes[-1]])
    with np.errstate(over="ignore"):
        x = np.concatenate([sizes, (sizes[1:] + sizes[:-1]) / 2, [0, 3e38, np.inf]]).astype(dtype)
        x = np.concatenate([x, np.nextafter(x, np.inf), np.nextafter(x, 0)])
    return np.concatenate([x, -x, np.array([np.nan], dtype)])


def assert_same(result, expected, message=""):
    assert_array_equal(result, expected, message)
    assert_array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


def values_of(name):
    kind, bits = getattr(ml_dtypes, name, np.float16), sx.float_format(name).bits
    codes = np.arange(2**bits, dtype=f"u{np.dtype(kind).itemsize}")
    with np.errstate(invalid="ignore"):
        return kind, codes, codes.view(kind).astype(float)


@pytest.mark.parametrize("name", NAMES)
def test_named_floats_equal_ml_dtypes(name, device):
    kind, _, values = values_of(name)
    x = probes(values)
    with np.errstate(all="ignore"):
        expected = x.astype(kind).astype("float32")
    expected[np.isnan(x)] = np.nan  # even where the format has no code for it
    assert_same(run(lambda x: sx.quantize(x, sx.float_format(name)), x, device=device), expected)


@pytest.mark.parametrize("name", NAMES)
def test_codes_are_the_bit_patterns(name):
    _, codes, values = values_of(name)
    finite = np.isfinite(values)
    assert_array_equal(sx.float_format(name).encode(values[finite])[0], codes[finite])


def check_against_gfloat(fmt, device, dtype="float32", saturations=(False, True)):
    nans = {"ieee": 2**fmt.frac_bits - 1, "fn": 1, "fnu": 1}.get(fmt.specials, 0)
    domain = gfloat.Domain.Extended if fmt.specials == "ieee" else gfloat.Domain.Finite
    info = gfloat.FormatInfo(
        "", fmt.bits, fmt.frac_bits + 1, bias=fmt.bias, is_signed=fmt.specials != "fnu",
        domain=domain, has_nz=fmt.specials not in ("fnuz", "fnu"), num_high_nans=nans,
        has_subnormals=fmt.bits != fmt.exp_bits, is_twos_complement=False,
    )  # fmt: skip
    with np.errstate(all="ignore"):
        x = probes(gfloat.decode_ndarray(info, np.arange(2**fmt.bits)), dtype)
    if fmt.specials == "fnu":  # gfloat leaves what lies below the least value undefined
        x = x[x >= info.smallest]
    cases = [(r, sat or fmt.specials == "none") for r in GFLOAT_MODES for sat in saturations]
    formats = [sx.Float(**vars(fmt) | dict(rounding=r, saturate=sat)) for r, sat in cases]
    results = run(lambda x: [sx.quantize(x, f) for f in formats], x, device=device)
    for (rounding, sat), result, f in zip(cases, results, formats, strict=True):
        with np.errstate(all="ignore"):
            expected = gfloat.round_ndarray(info, x.astype(float), GFLOAT_MODES[rounding], sat)
            assert_same(result, expected.astype(dtype), repr(f))


@pytest.mark.parametrize("name", NAMES)
def test_named_floats_equal_gfloat_in_every_rounding(name, device):
    check_against_gfloat(sx.float_format(name), device, saturations=[name.endswith("fn")])


@pytest.mark.parametrize(
    ("fmt", "dtype"),
    [
        (sx.Float(4, 0, specials="fnuz"), "float32"),
        (sx.Float(9, 4), "float32"),
        (sx.Float(3, 2, bias=-9), "float32"),
        (sx.Float(4, 3, specials="fn"), "float64"),
    ],
    ids=str,
)
def test_odd_floats_equal_gfloat(fmt, dtype, device):
    check_against_gfloat(fmt, device, dtype)


@pytest.mark.parametrize("specials", ["ieee", "fn", "fnuz", "none"])
def test_every_shape_of_float_equals_gfloat(specials):
    """Compiling them all would take too long, and NumPy evaluates the same formulas."""
    for exp_bits in range(1 + (specials in ("ieee", "fn")), 11):
        for frac_bits in range(16 - exp_bits):
            check_against_gfloat(
                sx.Float(exp_bits, frac_bits, None, specials), "numpy", "float32", [False]
            )


def test_without_subnormals_small_values_go_to_zero_or_the_least_normal(device):
    x = np.float32([0.1, 0.125, 0.13, -0.24, 0.3])
    formats = [sx.Float(3, 2, rounding=r, subnormals=False) for r in ("even", "up")]
    results = run(lambda x: [sx.quantize(x, f) for f in formats], x, device=device)
    assert_array_equal(results, [[0, 0, 0.25, -0.25, 0.3125], [0.25, 0.25, 0.25, 0, 0.3125]])


def test_float16_tensors(device):
    every = np.arange(2**16, dtype="uint16").view("float16")
    wide = np.array([1 + 2.0**-11 + 2.0**-40, 65519, 65520, -(2.0**-25), 3 * 2.0**-25])
    w, x, d = sx.shared(np.float16([3, 0.1])), T.vector(dtype="float16"), T.dvector()
    slope = sx.grad(sx.foldl(lambda a, h: h * a, w, T.ones((), "float16"))[0], w)
    outputs = [x[::-1], x * x + x / 3, x.astype("float32"), d.astype("float16"), w.sum()]
    with np.errstate(all="ignore"):
        expected = [every[::-1], every * every + every / 3, np.float32(every), np.float16(wide)]
    results = sx.function([x, d], outputs, {w: w - slope}, device=device)(every, wide)
    for found, value in zip(results, [*expected, np.float16([3, 0.1]).sum()], strict=True):
        assert_array_equal(found, value, strict=True)
    assert_array_equal(w.get_value(), np.float16([3, 0.1]) - np.float16([0.1, 3]), strict=True)


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_a_float16_constant_is_returned_and_stored(shape, device):
    value = np.full(shape, 2.5, "float16")
    w, constant = sx.shared(np.zeros(shape, "float16")), T.constant(value)
    assert_array_equal(
        sx.function([], constant, {w: constant}, device=device)(), value, strict=True
    )
    assert_array_equal(w.get_value(), value, strict=True)
