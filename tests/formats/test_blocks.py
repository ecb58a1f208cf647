"""Block formats, tables, posits and learned scales, each against an outside oracle."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools import recipe_definitions as defined
from tools.support import run

F = np.float32
RNG = np.random.default_rng(0)


def rounded(x, format, device):
    return run(lambda x: sx.quantize(x, format), x, device=device)


def wide(*shape):
    """Rows that span many decades."""
    return F(RNG.normal(size=shape) * 10 ** RNG.uniform(-7, 3, (shape[0], 1)))


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("nvfp4", defined.nvfp4),
        ("nvfp4_2d", lambda x: defined.nvfp4(x, 16)),
        ("fp8_block", defined.deepseek),
        ("fp8_block_2d", lambda x: defined.deepseek(x, 128)),
    ],
)
def test_named_blocks_equal_their_definitions(name, oracle, device):
    x = T.matrix()
    f = sx.function([x], sx.quantize(x, sx.number_format(name)), device=device)
    values = wide(140, 150)
    values[3], values[:, 16:32] = 0, 0
    for case in (values, values * F(1e-36), values * 0, F(RNG.integers(-24, 25, values.shape))):
        assert_array_equal(f(case), oracle(case))


@pytest.mark.parametrize("mode", ["floor", "ceil", "even", "rceil"])
@pytest.mark.parametrize("element", ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_mx_modes_equal_torchao(element, mode, device):
    torch = pytest.importorskip("torch")
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = wide(300, 64)
    x[:40, 0] = np.repeat(F([1, 1.5, 1.75, 1.875, 1.9375]), 8) * 2**14  # on the modes' boundaries
    dtype = getattr(torch, element.replace("e2m1fn", "e2m1fn_x2"))
    theirs = mx.MXTensor.to_mx(torch.from_numpy(x), dtype, 32, mx.ScaleCalculationMode(mode))
    format = sx.MX(sx.float_format(element), scale=mode)
    found = run(lambda x: sx.quantize(x, format), x, device=device, lazy=element != "float8_e5m2")
    assert_array_equal(found, theirs.dequantize(torch.float32).numpy())


def test_rceil_is_exact_one_step_above_a_power_of_two(device):
    """The scale is 2**11 there, under which 1 is half of the least subnormal, and ties to zero."""
    x = F([[448 * 1024, 2], [np.nextafter(F(448 * 1024), np.inf), 2]])
    assert rounded(x, sx.number_format("mxfp8_rceil"), device)[:, 1].tolist() == [2, 0]


def test_nvfp4_takes_eight_random_bits(device):
    """With scales of 1, a magnitude goes up with the chance `floor(256 * fraction) / 256`."""
    x = np.tile(F([6, 4 + 1.9 / 256, 4.5, -4.5]), (20_000, 1))
    x[0] = 2688
    y = rounded(x, sx.number_format("nvfp4", "stochastic"), device)[1:]
    assert (y[:, :2] == [6, 4]).all()
    assert_allclose(y[:, 2:].mean(0), [4.5, -4.5], atol=0.03)


@pytest.mark.parametrize(
    ("name", "bits", "es"),
    [
        ("posit8e0", 8, 0),
        ("posit8e1", 8, 1),
        ("posit8", 8, 2),
        ("posit16", 16, 2),
        ("posit32", 32, 2),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_posits_equal_universal(name, bits, es, dtype, device):
    theirs = getattr(pytest.importorskip("universal_dtypes"), name)
    ties = np.ldexp.outer(np.arange(64, 128) / 64, np.arange(-60, 60)).ravel()
    x = np.r_[ties, -ties, 2 ** RNG.uniform(-127, 127, 5000), 0, 1e-44, np.inf, np.nan].astype(
        dtype
    )
    with np.errstate(over="ignore"):
        expected = np.float64(x).astype(theirs)
    found = run(lambda x: sx.quantize(x, sx.Posit(bits, es)), x, device=device, lazy=bits != 16)
    assert_array_equal(found, expected.astype("float64").astype(dtype))
    codes, _ = sx.Posit(bits, es).encode(expected.astype("float64"))
    assert_array_equal(codes, expected.view(codes.dtype))


@pytest.mark.parametrize("count", [2, 16, pytest.param(256, marks=pytest.mark.slow)])
def test_a_table_gives_its_nearest_value(count, device):
    values = np.sort(F(RNG.normal(size=count)))
    middles = F((np.float64(values[1:]) + values[:-1]) / 2)
    x = np.concatenate([values, np.nextafter(middles, -9), np.nextafter(middles, 9), F([-99, 99])])
    places = abs(np.float64(x)[:, None] - values).argmin(1)
    table = sx.Table(values[::-1])
    assert_array_equal(rounded(x, table, device), values[places])
    assert_array_equal(table.encode(values[places])[0], places)


def test_a_table_at_ties_and_at_random(device):
    x = F([-2, -0.5, 0.5, 2, np.inf, np.nan])
    assert_array_equal(rounded(x, sx.Table([-3, -1, 0, 1, 3]), device), [-1, 0, 0, 1, 3, np.nan])
    draws = rounded(
        np.tile(F([-9, 0, 1.5, 9]), (9999, 1)), sx.Table([0, 1, 3], "stochastic"), device
    )
    assert set(draws[:, 2]) == {1, 3}
    assert_allclose(draws.mean(0), [0, 0, 1.5, 3], atol=0.04)


def test_a_table_can_be_the_element_of_a_block(device):
    """NF4 and 8-bit optimiser states are tables under a float scale for each block."""
    format = sx.Block(sx.Table([-1, -0.25, 0, 0.5, 1]), 2, scale=sx.float_format("float32"))
    assert rounded(F([8, 3, -1, -0.3, 0, 0]), format, device).tolist() == [8, 4, -1, -0.25, 0, 0]


@pytest.mark.parametrize(
    ("format", "low", "high"), [(sx.Fixed(3, 0), -4, 3), (sx.Fixed(2, 0, signed=False), 0, 3)]
)
def test_a_learned_scale_has_the_gradients_of_lsq(format, low, high, device):
    x, g = F(RNG.normal(0, 1.5, (50, 2))), F(RNG.normal(size=(50, 2)))
    s = F([0.5, 0.3])
    x[:2, 0] = low * s[0], high * s[0]

    def build(x, s, g):
        y = sx.quantize(x, format, scale=s)
        return [y, *sx.grad((y * g).sum(), [x, s])]

    y, dx, ds = run(build, x, s, g, device=device)
    v = x / s
    assert_array_equal(y, s * np.rint(v.clip(low, high)))
    assert_array_equal(dx, g * ((low < v) & (v < high)))
    slopes = np.select([v <= low, v >= high], [low, high], np.rint(v) - v)
    assert_allclose(ds, (g * slopes).sum(0), rtol=1e-5)


def test_a_custom_gradient_makes_pact(device):
    pact = sx.custom_gradient(
        lambda x, a: T.round(T.clip(x, 0, a) * 3 / a) * a / 3,
        lambda x, a, g: [g * ((x >= 0) & (x < a)), (g * (x >= a)).sum()],
    )

    def build(x, a):
        return [pact(x, a), *sx.grad((pact(x, a) * F([1, 2, 4, 8])).sum(), [x, a])]

    y, dx, da = run(build, F([-1, 1.4, 3, 7]), F(3), device=device)
    assert (y.tolist(), dx.tolist(), da) == ([0, 1, 3, 3], [0, 2, 0, 0], 12)


E4M3 = sx.float_format("float8_e4m3fn")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sx.MX(E4M3, scale="up"), "scale must be one of 'floor'"),
        (lambda: sx.Block(E4M3, tensor_scale=True), "need a scale that is an sx.Float"),
        (lambda: sx.Table([1, 1]), "different values, not 1"),
        (lambda: sx.Table([0, np.nan]), "finite numbers"),
        (lambda: sx.Posit(32, 3), "beyond float32"),
        (lambda: sx.Hadamard(12), "power of two"),
        (lambda: sx.quantize(1.0, sx.MX(E4M3), scale=2.0), "finds its own scales"),
    ],
)
def test_bad_formats(make, message):
    with pytest.raises(ValueError, match=message):
        make()
