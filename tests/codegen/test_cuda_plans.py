"""The plans of a transformer and of a ResNet block, at their real sizes, for 132 multiprocessors."""

import json

import pytest

from tools.support import TOOLS, under_vgpu

pytest.importorskip("torch", reason="the networks stand beside their peers in benchmarks/")

FORMATS = ["float32", "fp8", "mxfp8", "nvfp4", "int8", "dfxp"]
TENSOR_CORES = {"float16", "bfloat16"}

TOKENS, WIDTH, WORDS = 16 * 512, 768, 8192
MULTIPLY_ADDS = {
    # Each of these has two gradients, apart from the first convolution, whose images need none.
    "transformer": 3 * TOKENS * WIDTH * (12 * WIDTH + WORDS + 2 * 512),
    "resnet": 5 * (128 * 32 * 32) * 64 * (64 * 9),
}


def facts(network, format, *options):
    arguments = TOOLS / "cuda_plans.py", network, format, *options
    return json.loads(under_vgpu(*arguments, VGPU_SMS=132))


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("network", MULTIPLY_ADDS)
def test_large_kernels_fill_the_card_and_narrow_products_use_tensor_cores(network, format):
    kernels = facts(network, format)["kernels"]
    large = [k for k in kernels if k["bytes"] > 16e6 and not k["label"].startswith("cuBLAS")]
    assert len(large) > 10
    assert [kernel for kernel in large if kernel["blocks"] < 132] == []
    wanted = {"float32"} if format == "float32" else TENSOR_CORES
    done = sum(kernel["operations"] for kernel in kernels if kernel["instruction"] in wanted)
    assert done == pytest.approx(MULTIPLY_ADDS[network], rel=0.001)


def tier(network, format):
    is_sample = (network, format) == ("resnet", "mxfp8")
    return pytest.param(
        network, format, marks=pytest.mark.slow if is_sample else pytest.mark.thorough
    )


@pytest.mark.parametrize(
    ("network", "format"), [tier(n, f) for n in MULTIPLY_ADDS for f in FORMATS]
)
def test_the_machine_code_has_tensor_core_instructions_and_no_spills(network, format):
    launches = facts(network, format, "--compile")["launches"]
    if launches[0]["instructions"] is None:
        pytest.skip("it needs nvidia-cuda-nvdisasm")
    assert any(launch["products"] for launch in launches)
    for launch in launches:
        names = {name.partition(".")[0] for name in launch["instructions"]}
        assert not names & {"LDL", "STL"}, launch["labels"]
        assert ("HMMA" in names) == bool(TENSOR_CORES.intersection(launch["products"]))
