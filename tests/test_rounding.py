import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import INTEGER_ROUNDINGS, fixed_point, run

import symfx as sx


def rounded(values, formats, device):
    return run(lambda x: [sx.quantize(x, fmt) for fmt in formats], values, device=device)


def with_neighbours(values, dtype="float32"):
    values = np.concatenate([values, -values]).astype(dtype)
    return np.concatenate([values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "options",
    [
        dict(bits=5, frac_bits=2),
        dict(bits=4, frac_bits=-1, signed=False),
        dict(bits=25, frac_bits=3, symmetric=True),
        dict(bits=4, frac_bits=1, overflow="wrap"),
    ],
    ids=str,
)
def test_fixed_point_equals_exact_arithmetic(options, dtype, device):
    x = with_neighbours(np.append(np.arange(300) / 8, [2**20 + 0.125, 2**21, 1e30]), dtype)
    results = rounded(x, [sx.Fixed(**options, rounding=r) for r in INTEGER_ROUNDINGS], device)
    for rounding, result in zip(INTEGER_ROUNDINGS, results, strict=True):
        assert_array_equal(result, fixed_point(x, **options, rounding=rounding), rounding)


@pytest.mark.parametrize(
    ("fmt", "oracle"),
    [
        (sx.float_format("float16"), np.float16),
        (sx.float_format("bfloat16"), ml_dtypes.bfloat16),
        (sx.Float(4, 3, specials="fn"), ml_dtypes.float8_e4m3fn),
        (sx.Float(5, 2, specials="fnuz"), ml_dtypes.float8_e5m2fnuz),
        (sx.Float(2, 1, specials="none"), ml_dtypes.float4_e2m1fn),
    ],
    ids=str,
)
def test_floats_at_every_code_and_midpoint(fmt, oracle, device):
    with np.errstate(all="ignore"):
        codes = (
            np.arange(2 ** (fmt.bits - 1), dtype=f"u{np.dtype(oracle).itemsize}")
            .view(oracle)
            .astype(float)
        )
        codes = codes[np.isfinite(codes)]
        codes = np.append(codes, 2 * codes[-1] - codes[-2])
        x = with_neighbours(np.concatenate([codes, (codes[1:] + codes[:-1]) / 2, [np.inf, 3e38]]))
        expected = x.astype(oracle).astype("float32")
    (result,) = rounded(x, [fmt], device)
    assert_array_equal(result, expected)
    assert_array_equal(np.signbit(result[expected == 0]), np.signbit(expected[expected == 0]))


def test_float16_rounds_a_float64_once(device):
    x = np.array([1 + 2.0**-11 + 2.0**-40, 65519.999999, 65520, np.nan])
    assert_array_equal(
        rounded(x, [sx.float_format("float16")], device)[0], [1 + 2.0**-10, 65504, np.inf, np.nan]
    )


def test_directed_floats_overflow_as_in_ieee(device):
    x = np.float32([1e6, -1e6, np.inf, 1.0001, -1.0001])
    formats = [sx.float_format("float16", rounding=r) for r in ("zero", "up", "down")]
    top, above = 65504, 1 + 2.0**-10
    expected = [
        [top, -top, np.inf, 1, -1],
        [np.inf, -top, np.inf, above, -1],
        [top, -np.inf, np.inf, 1, -above],
    ]
    assert_array_equal(rounded(x, formats, device), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sx.Fixed(1, 0), "bits must be between 2"),
        (lambda: sx.Fixed(8, 2.5), "frac_bits must be an integer"),
        (lambda: sx.Fixed(8, 2, rounding="nearest"), "rounding must be one of"),
        (lambda: sx.DynamicFixed(10, interval=0), "interval"),
        (lambda: sx.DynamicFixed(10, max_overflow=-1), "max_overflow"),
        (lambda: sx.float_format("half"), "'float16'"),
        (lambda: sx.quantize(sx.shared(1), sx.Fixed(8, 2)), "only floats"),
        (lambda: sx.Precision("float16"), "must be a format"),
    ],
)
def test_bad_formats_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
