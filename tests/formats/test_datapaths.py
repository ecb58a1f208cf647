"""Chunked accumulators, multipliers and tensor cores, against exact loops and measured cards."""

import os
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T

from tools import recipe_definitions as defined
from tools.support import run

F = np.float32
RNG = np.random.default_rng(0)
CODES = sx.Fixed(4, 1)
E4M3 = sx.float_format("float8_e4m3fn")
TABLE = np.random.default_rng(1).integers(-60, 60, (16, 16))


def add_up(terms, accumulator, unit, start=0):
    """The sum of some fractions in an accumulator, and whether it has overflowed."""
    overflowed = False
    if isinstance(accumulator, sx.Chunked):
        n = accumulator.terms
        runs = [add_up(terms[i : i + n], accumulator.inner, unit) for i in range(0, len(terms), n)]
        total, overflowed = add_up([own for own, _ in runs], accumulator.outer, unit, start)
        return total, overflowed or any(flag for _, flag in runs)
    total, register = Fraction(start), accumulator or sx.Float(8, 23)
    for term in terms:
        exact = total = total + term
        if isinstance(register, sx.Float):
            step = Fraction(2) ** (1 - register.bias - register.frac_bits)
            while abs(total) >= step * 2 ** (register.frac_bits + 1):
                step *= 2
            exact = round(total / step) * step
            total = max(-Fraction(register.largest), min(Fraction(register.largest), exact))
        elif register.bits:
            half = 2 ** (register.bits - 1) * unit
            wrapped = (total + half) % (2 * half) - half
            total = wrapped if register.overflow == "wrap" else max(-half, min(half - unit, total))
        overflowed |= total != exact
    return total, overflowed


def looped(a, b, accumulator, multiply=int.__mul__, unit=Fraction(1, 4), start=0):
    """The product of two matrices of codes, and the share of its sums that overflow."""
    sums = [
        add_up(
            [multiply(x, y) * unit for x, y in zip(row, column, strict=True)],
            accumulator,
            unit,
            start,
        )
        for row in a.tolist()
        for column in b.T.tolist()
    ]
    values, flags = zip(*sums, strict=True)
    return F(values).reshape(len(a), -1), np.mean(flags)


def three_products(compute, x, w, g, device, lazy=False, apply=T.dot, **options):
    X, G = (T.TensorType("float32", [None] * x.ndim)() for _ in range(2))
    y = apply(X, W := sx.shared(F(w), "W"))
    precision = sx.Precision(compute, **options)
    outputs = [y, *sx.grad(None, [X, W], known_grads={y: G})]
    f = sx.function([X, G], outputs, precision=precision, device=device, lazy=lazy)
    kinds = ("forward", "input_grad", "weight_grad")
    return f(x, g), [precision.products[f"W.{kind}"] for kind in kinds]


def codes(top, *shapes):
    return [RNG.integers(-top, top, shape) for shape in shapes]


def table_lookup(a, b):
    return int(TABLE[a & 15, b & 15])


def drop_low_bits(a, b):
    return (a >> 1 << 1) * b


DATAPATHS = {
    "saturating": (sx.Accumulator(8), None),
    "wrapping": (sx.Accumulator(7, "wrap"), None),
    "exact": (sx.Accumulator(None), None),
    "small float": (sx.Float(3, 3, bias=2, saturate=True), None),
    "chunks into float32": (sx.Chunked(sx.Accumulator(7), 4), None),
    "chunks of integers": (sx.Chunked(sx.Accumulator(8, "wrap"), 5, sx.Accumulator(8)), None),
    "chunks of floats": (sx.Chunked(sx.Float(5, 2), 8, sx.Float(5, 4)), None),
    "chunks of chunks": (sx.Chunked(sx.Chunked(sx.Accumulator(7), 2, sx.Float(5, 3)), 6), None),
    "table": (sx.Accumulator(9), TABLE),
    "table into floats": (sx.Chunked(sx.Float(5, 3), 4), TABLE),
    "function": (None, drop_low_bits),
}


@pytest.mark.parametrize("lazy", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", DATAPATHS)
def test_three_products_equal_scalar_loops(name, lazy, device):
    accumulator, multiplier = DATAPATHS[name]
    product = sx.Product(CODES, CODES, accumulator, multiplier=multiplier)
    x, w, g = codes(8, (9, 37), (37, 6), (9, 6))
    found, records = three_products(sx.Recipe(*[product] * 3), x / 2, w / 2, g / 2, device, lazy)
    multiply = table_lookup if multiplier is TABLE else multiplier or int.__mul__
    for y, record, pair in zip(found, records, [(x, w), (g, w.T), (x.T, g)], strict=True):
        expected, share = looped(*pair, accumulator, multiply)
        assert_array_equal(y, expected)
        assert record.overflows == pytest.approx(share)


def test_a_multiplier_takes_the_input_first_wherever_the_weight_stands(device):
    product = sx.Product(CODES, CODES, sx.Accumulator(12), multiplier=TABLE)
    x, w, g = codes(8, (7, 3), (5, 7), (5, 3))
    recipe = sx.Recipe(*[product] * 3)
    found, _ = three_products(recipe, x / 2, w / 2, g / 2, device, True, lambda x, W: W @ x)
    for y, pair in zip(found, [(x.T, w.T), (g.T, w), (x, g.T)], strict=True):
        assert_array_equal(y, looped(*pair, product.accumulator, table_lookup)[0].T)


def test_a_multiplier_of_wide_codes_is_traced(device):
    a, b = codes(2**15, (3, 40), (40, 5))
    product = sx.Product(*[sx.Fixed(16, 1)] * 2, sx.Accumulator(32), multiplier=drop_low_bits)
    expected, share = looped(a, b, product.accumulator, drop_low_bits)
    assert_array_equal(run(product, F(a / 2), F(b / 2), device=device), expected)
    assert share


@pytest.mark.parametrize("name", ["wrapping", "small float", "chunks of integers"])
def test_a_product_by_hand_starts_from_its_initial_sums(name, device):
    accumulator, _ = DATAPATHS[name]
    a, b = codes(8, (2, 3, 9), (2, 9, 4))

    def build(a, b, start):
        y = sx.Product(CODES, CODES, accumulator)(a + 0.01, b, start)
        return [y, *sx.grad(y.sum(), [a, start])]

    y, slope, of_start = run(build, F(a / 2), F(b / 2), F(3), device=device)
    assert_array_equal(
        y, [looped(*pair, accumulator, start=3)[0] for pair in zip(a, b, strict=True)]
    )
    assert_array_equal(slope, np.broadcast_to(b.sum(2)[:, None] / 2, a.shape))
    assert of_start == y.size


@pytest.mark.parametrize("as_recipe", [True, False])
@pytest.mark.parametrize("bits", [16, 24])
def test_int8_sums_its_elements_and_is_scaled_afterwards(bits, as_recipe, device):
    x, w, g = (F(RNG.normal(size=shape)) for shape in [(6, 70), (70, 5), (6, 5)])
    accumulator = sx.Accumulator(bits - 1)
    if as_recipe:
        how = dict(compute=sx.recipe("int8", accumulator=accumulator))
    else:
        how = dict(compute=sx.number_format("int8"), inputs="compute", accumulator=accumulator)
    found, records = three_products(x=x, w=w, g=g, device=device, lazy=True, **how)
    for y, record, pair in zip(found, records, [(x, w), (g, w.T), (x.T, g)], strict=True):
        scales = [abs(own).max() / F(127) for own in pair]
        elements = [
            np.rint(own / scale).astype(int) for own, scale in zip(pair, scales, strict=True)
        ]
        sums, share = looped(*elements, accumulator, unit=1)
        assert_array_equal(y, sums * scales[0] * scales[1])
        assert record.overflows == pytest.approx(share)
    assert (records[0].overflows > 0) == (bits == 16)


@pytest.mark.parametrize(
    "format",
    [
        sx.Scaled(sx.Fixed(8, 0), per="row"),
        sx.MX(sx.Fixed(8, 6), 2),
        sx.Block(sx.Fixed(4, 0), 2, scale=E4M3, tensor_scale=True, rows=2),
    ],
    ids=["rows", "mx", "tiles"],
)
def test_a_wide_register_changes_no_convolution(format, device):
    """Whichever way its sums are split by scales, they add the same terms as a plain product."""
    x, w, g = (F(RNG.normal(size=shape)) for shape in [(3, 6, 5, 4), (4, 3, 3, 2), (3, 4, 3, 3)])

    def convolve(x, W):
        return T.nnet.conv2d(x, W, border_mode=1, subsample=(2, 2), num_groups=2)

    def results(accumulator, device):
        recipe = sx.Recipe(*[sx.Product(format, format, accumulator)] * 3)
        return three_products(recipe, x, w, g, device, True, convolve)[0]

    for found, expected in zip(
        results(sx.Accumulator(40), device), results(None, "numpy"), strict=True
    ):
        assert_allclose(found, expected, atol=1e-5)


def test_overflows_are_counted_in_loops_and_in_inference_and_reported(device):
    xs, W = T.tensor3(), sx.shared(F([[3, 1], [3, 1]]), "W")
    precision = sx.Precision(sx.Fixed(4, 0), inputs="compute", accumulator=sx.Accumulator(5))
    ys, _ = sx.scan(lambda x: x @ W, xs)
    sx.function([xs], ys, precision=precision, device=device)([[[3, 3]], [[1, 1]]])
    assert precision.products["W.forward"].overflows == 0.25
    assert precision.report().splitlines()[1].endswith("25.00%")


def test_an_idle_branch_counts_no_sums(device):
    x, c, W = T.matrix(), T.iscalar(), sx.shared(F([[7], [7]]), "W")
    precision = sx.Precision(sx.Recipe(sx.Product(CODES, CODES, sx.Accumulator(7))))
    f = sx.function(
        [x, c], sx.ifelse(c, (x @ W).sum(), x.sum()), precision=precision, device=device
    )
    f([[0, 1]], 1), f([[3, 3]], 0), f([[3, 3]], 0), f([[3, 3]], 1)
    assert precision.products["W.forward"].overflows == 0.5


def test_a_float_layer_stands_beside_an_integer_accumulator(device, recwarn):
    x, W, head = T.matrix(), sx.shared(F([[3], [3]]), "W"), sx.shared(F([[0.3, 1]]), "head")
    precision = sx.Precision(
        sx.Fixed(6, 0), inputs="compute", accumulator=sx.Accumulator(5), layers={"head": None}
    )
    y = sx.function([x], x @ W @ head, precision=precision, device=device)([[3, 3], [1, 0]])
    assert_array_equal(y, F([[15], [3]]) * F([0.3, 1]))
    assert not recwarn.list


def test_elements_are_summed_in_a_loop_that_the_host_steps(device):
    xs, W = T.tensor3(), sx.shared(F([[127], [127]]), "W")
    ys, _ = sx.scan(lambda x: sx.ifelse(x.sum() > 0, x @ W, x[:, :1]), xs)
    precision = sx.Precision(sx.recipe("int8", accumulator=sx.Accumulator(15)))
    f = sx.function([xs], ys, precision=precision, device=device, lazy=True)
    assert f([[[127, 127]], [[127, 1]]]).ravel().tolist() == [2**14 - 1, 127 * 128]


MEASURED = os.environ.get("SYMFX_TENSOR_CORE_RESULTS")


@pytest.mark.skipif(not MEASURED, reason="SYMFX_TENSOR_CORE_RESULTS names no file of measurements")
def test_tensor_cores_give_what_the_cards_gave(device):
    """The file has the operands `a` and `b`, the start `c` and the result `d` under CARD/FORMAT/."""
    measured = np.load(MEASURED)
    checked = 0
    for key in (key.removesuffix("d") for key in measured if key.endswith("/d")):
        card, name, _ = key.split("/")
        format = sx.Float(8, 10, rounding="zero") if name == "tf32" else sx.float_format(name)
        a, b, c, d = (measured[key + part] for part in "abcd")
        product = sx.Product(format, format, sx.TensorCore(card))
        found = run(product, a[:, None], b[..., None], c.reshape(-1, 1, 1), device=device)
        assert_array_equal(found.ravel().view("uint32"), d.ravel().view("uint32"), key)
        checked += d.size
    assert checked == 85_000


def fp8(*shapes):
    return [
        defined.nearest(F(RNG.normal(0, 30, s) * 4 ** RNG.normal(size=s)), defined.E4M3)
        for s in shapes
    ]


def emulated(a, b, card, promotes):
    torch, mmaemu = map(pytest.importorskip, ("torch", "mmaemu"))
    rows, columns = (torch.from_numpy(x.copy()).to(torch.float8_e4m3fn) for x in (a, b.T))
    profile = {"H100": "hopper-ws0", "Ada": "ada-ws0"}[card]
    return mmaemu.accumulate(rows, columns, use_fast_accum=not promotes, profile=profile).numpy()


@pytest.mark.parametrize(
    ("card", "promotes"),
    [
        ("H100", True),
        *(pytest.param(*own, marks=pytest.mark.slow) for own in [("H100", False), ("Ada", False)]),
    ],
)
def test_long_products_equal_mmaemu(card, promotes, device):
    a, b = fp8((16, 512), (512, 16))
    core = sx.TensorCore(card)
    product = sx.Product(E4M3, E4M3, sx.Chunked(core, 128) if promotes else core)
    expected = emulated(a, b, card, promotes)
    assert_array_equal(run(product, a, b, device=device), expected)
    assert (expected != a @ b).mean() > 0.5


def test_deepseek_scales_each_promoted_run(device):
    a, b = (F(RNG.normal(size=shape)) for shape in [(16, 304), (304, 16)])
    forward = sx.recipe("deepseek_fp8", accumulator=sx.Chunked(sx.TensorCore("H100"), 128)).forward
    (qa, sa), (qb, sb) = defined.deepseek_parts(a), defined.deepseek_parts(b.T, 128)
    total = F(0)
    for k in range(0, 304, 128):
        run_sum = emulated(qa[:, k : k + 128], qb[:, k : k + 128].T, "H100", False)
        total = total + run_sum * sa[:, k, None] * sb[:, k]
    assert_array_equal(run(forward, a, b, device=device, lazy=True), total)


def test_a_tensor_core_truncates_and_passes_what_is_not_finite(device):
    """Beside 1, a V100 keeps multiples of 2**-23, so four terms of 2**-24 are all lost."""
    half = sx.float_format("float16")
    a = F([[2**-12] * 4, [np.inf, 1, 1, 1], [np.inf, -np.inf, 0, 0], [np.nan, 0, 0, 0]])
    product = sx.Product(half, half, sx.TensorCore("V100"))
    found = run(product, a, np.full((4, 1), 2**-12, F), F(1), device=device)
    assert_array_equal(found.ravel(), [1, np.inf, np.nan, np.nan])


NVFP4, INT8 = map(sx.number_format, ("nvfp4", "int8"))


@pytest.mark.parametrize(
    ("product", "cause"),
    [
        (sx.Product(E4M3, E4M3, sx.TensorCore("A100")), "A100 cannot multiply float8_e4m3fn by"),
        (sx.Product(None, E4M3, sx.TensorCore("H100")), "H100 cannot multiply float by"),
        (sx.Product(INT8, CODES, multiplier=TABLE), "a table of 16 by 16, but .* needs 256 by 16"),
        (sx.Product(E4M3, CODES, multiplier=TABLE), "takes integer codes"),
        (sx.Product(CODES, CODES, multiplier=lambda a, b: a / 3), "must give a whole number"),
        (sx.Product(NVFP4, NVFP4, sx.Accumulator(24)), "float4_e2m1fn is not fixed point"),
        (sx.Product(None, CODES, sx.Accumulator(24)), "left operand is not fixed point"),
        (sx.Product(NVFP4, NVFP4, sx.Chunked(None, 32)), "a new scale every 16 terms"),
        (
            sx.Product(sx.MX(E4M3, 24), None, rotation=sx.Hadamard(16)),
            "rotation Hadamard.16. would mix",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_combination_names_the_layer_and_the_cause(product, cause):
    x = np.full((2, 2), 0.5)
    with pytest.raises(ValueError, match=f"^W.forward: .*{cause}"):
        three_products(sx.Recipe(product), x, x, x, "numpy")
