import numpy as np
import pytest
from numpy.testing import assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools.support import INTEGER_ROUNDINGS, fixed_point, run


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


@pytest.mark.parametrize("overflow", ["saturate", "wrap"])
def test_fixed_point_equals_apytypes(overflow, device):
    apytypes = pytest.importorskip("apytypes")
    modes = dict(even="TIES_EVEN", away="TIES_AWAY", zero="TO_ZERO", up="TO_POS", down="TO_NEG")
    x = with_neighbours(np.arange(1, 1500) / 16)
    exact = apytypes.APyFixedArray.from_float(x.astype(float), int_bits=10, frac_bits=40)
    results = rounded(x, [sx.Fixed(8, 3, rounding=r, overflow=overflow) for r in modes], device)
    beyond = getattr(apytypes.OverflowMode, {"saturate": "SAT", "wrap": "WRAP"}[overflow])
    for mode, result in zip(modes.values(), results, strict=True):
        quantization = getattr(apytypes.QuantizationMode, mode)
        expected = exact.cast(int_bits=5, frac_bits=3, quantization=quantization, overflow=beyond)
        assert_array_equal(result, expected.to_numpy(), mode)


def test_binary_and_ternary(device):
    x = np.float32([-np.inf, -0.5, -0.26, -0.25, 0, 0.3, 0.5, np.nan])
    formats = [sx.Binary(1), sx.Binary(1, "up"), sx.Binary(1, "down"), sx.Ternary(1)]
    signs = [
        [-1, -1, -1, -1, 1, 1, 1, np.nan],
        [-1, -1, 1, 1, 1, 1, 1, np.nan],
        [-1, -1, -1, -1, -1, -1, 1, np.nan],
        [-1, -1, -1, 0, 0, 1, 1, np.nan],
    ]
    assert_array_equal(rounded(x, formats, device), np.array(signs) / 2)


class Quarters(sx.Format):
    bits, largest = 4, 1.75

    def round(self, x):
        return T.clip(T.floor(x * 4) / 4, -1.75, 1.75)


class Centred(sx.Format):
    def round(self, x):
        return x - x.max()


def test_a_users_format_also_serves_as_an_element(device):
    plain, scaled = rounded(np.float32([0.3, -7, 1.1]), [Quarters(), sx.Scaled(Quarters())], device)
    assert_array_equal(plain, [0.25, -1.75, 1])
    assert_array_equal(scaled, [0, -7, 1])


@pytest.mark.parametrize(
    ("fmt", "value", "low", "high"),
    [
        (sx.float_format("float8_e5m2", rounding="stochastic"), -1.3, -1.5, -1.25),
        (sx.float_format("float4_e2m1fn", rounding="stochastic"), 0.01, 0, 0.5),
        (sx.float_format("bfloat16", rounding="stochastic"), 257.5, 256, 258),
        (sx.number_format("mxfp4", "stochastic"), 5.5 / 64, 4 / 64, 6 / 64),
        (sx.Binary(rounding="stochastic"), 0.4, -1, 1),
    ],
    ids=str,
)
def test_stochastic_rounding_has_the_right_mean(fmt, value, low, high, device):
    (result,) = rounded(np.full(2**16, value, "float32"), [fmt], device)
    assert set(result) == {low, high}
    assert abs(result.mean(dtype=float) - value) < 6 * np.sqrt(
        (value - low) * (high - value) / 2**16
    )


def test_stochastic_rounding_depends_on_the_seed_alone(target):
    def draws(device, seed=None):
        x, fmt = T.matrix(), sx.Fixed(8, 0, rounding="stochastic")
        f = sx.function([x], [sx.quantize(x.T, fmt, seed) for _ in range(2)], device=device)
        return np.array([f(np.full((9, 40), 0.5)) for _ in range(2)]).reshape(4, -1)

    first = draws(target)
    assert_array_equal(first, draws("numpy"))
    assert len(np.unique([*first, *draws("numpy", seed=1)], axis=0)) == 8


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
        (lambda: sx.Float(1, 3), "no normal number"),
        (lambda: sx.MX(sx.DynamicFixed(8)), "without a range or scale"),
        (lambda: sx.MX(sx.Fixed(8, 6), block=0), "block"),
        (lambda: sx.quantize(T.vector(), sx.MX(sx.Fixed(8, 6), axis=1)), "axis 1 is out of range"),
        (lambda: sx.Scaled(sx.Fixed(8, 0), per="column"), "per must be"),
        (lambda: sx.Precision(None, accumulator=sx.Fixed(8, 0)), "accumulator must be"),
        (lambda: rounded(np.ones(2), [Centred()], "numpy"), "must be elementwise"),
    ],
)
def test_bad_formats_are_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
