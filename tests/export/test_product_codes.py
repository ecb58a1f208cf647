"""Exported products: their sums follow from the codes and the compact scales, read by ml_dtypes."""

import json

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import symfx as sx
import symfx.tensor as T

E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn


def exported(recipe, path):
    rng = np.random.default_rng(0)
    x, W = T.matrix(), sx.shared(np.float32(rng.normal(size=(150, 20))), "W")
    grads = sx.grad(T.sin(x @ W).sum(), [x, W])
    f = sx.function([x], grads, precision=sx.Precision(recipe), device="numpy")
    sx.export_codes(path, f, rng.normal(size=(37, 150)))
    file = np.load(path)
    return file, json.loads(file["@manifest"].tobytes())


@pytest.mark.parametrize(
    ("name", "element", "scale", "block"),
    [
        ("mxfp4", E2M1, ml_dtypes.float8_e8m0fnu, 32),
        ("mxfp8_rceil", E4M3, ml_dtypes.float8_e8m0fnu, 32),
        ("nvfp4", E2M1, E4M3, 16),
        ("deepseek_fp8", E4M3, np.float32, 128),
    ],
)
def test_compact_scales_give_the_sums(name, element, scale, block, tmp_path):
    file, manifest = exported(sx.recipe(name), tmp_path / "codes.npz")
    formats = {each["name"]: each["format"] for each in manifest["quantizers"]}

    def rows_along_sum(site):
        format = formats[site]
        codes, scales = (
            np.moveaxis(file[f"{site}/{x}"], format["axis"], 1) for x in ("codes", "block_scales")
        )
        assert scales.shape == (-(-len(codes) // format["rows"]), -(-codes.shape[1] // block))
        spread = np.float64(scales.view(scale)).repeat(format["rows"], 0).repeat(block, 1)
        values = np.float64(codes.view(element)) * spread[: len(codes), : codes.shape[1]]
        return values * file.get(f"{site}/tensor_scale", 1)

    assert {each["name"] for each in manifest["products"]} == {
        "W.forward",
        "W.input_grad",
        "W.weight_grad",
    }
    for product in manifest["products"]:
        expected = rows_along_sum(product["a"]) @ rows_along_sum(product["b"]).T
        assert_allclose(file[f"{product['name']}/sums"], expected, atol=1e-4)


def test_a_products_accumulator_is_described_and_its_sums_are_its_own(tmp_path):
    codes = sx.Fixed(6, 2)
    product = sx.Product(codes, codes, sx.Accumulator(7, "wrap"))
    file, manifest = exported(sx.Recipe(product), tmp_path / "codes.npz")
    forward = manifest["products"][0]
    assert forward["accumulator"] == {"type": "Accumulator", "bits": 7, "overflow": "wrap"}
    a, b = (np.int64(file[f"{forward[x]}/codes"]) for x in "ab")
    assert_array_equal(file["W.forward/sums"] * 16, (a @ b + 64) % 128 - 64)


@pytest.mark.parametrize(
    "recipe",
    [
        sx.recipe("nvfp4"),
        sx.recipe("mxfp8_rceil"),
        sx.recipe("int8", accumulator=sx.Accumulator(9)),
    ],
)
def test_onnx_refuses_what_it_cannot_say(recipe, tmp_path):
    pytest.importorskip("onnx")
    x, W = T.matrix(), sx.shared(np.ones((4, 4), "float32"), "W")
    f = sx.function([x], x @ W, precision=sx.Precision(recipe), device="numpy")
    with pytest.raises(NotImplementedError, match="ONNX"):
        sx.export_onnx(tmp_path / "m.onnx", f, np.ones((2, 4)))
