"""The CUDA target without a GPU: the other tests again, under the stand-in driver in vgpu/."""

import json
import re

import pytest

from tools.support import ROOT, TOOLS, output_of, python, under_vgpu

TESTS = ROOT / "tests"
GROUPS = {
    "ops": ["ops"],
    "traces": ["precision/test_traces.py"],
    "cases": ["cases", "codegen/test_cache.py", "inspection", "system/test_constants.py"],
    "codes": ["passes", "codegen/test_launches.py"],
    "kernels": ["codegen/test_kernels.py", "formats/test_rounding.py", "tensor/test_random.py"],
    "tensor cores": ["codegen/test_tensor_cores.py"],
    "spreading": ["codegen/test_spreading.py"],
    "neighbours": ["codegen/test_neighbours.py"],
    "rows": ["codegen/test_vectors.py"],
    "loops": ["tensor/test_scan.py", "tensor/test_language.py", "autodiff/test_derivatives.py"],
    "library": ["tensor/test_library.py"],
    "floats": ["formats/test_floats.py"],
    "scales": [
        "formats/test_scales.py",
        "formats/test_accumulators.py",
        "precision/test_diagnostics.py",
        "system/test_differences.py",
    ],
    "random graphs": ["system/test_fuzzer.py", "system/test_found_by_fuzzing.py"],
    "graphs": ["compile", "autodiff/test_gradient.py", "precision/test_precision.py"],
    "branches": ["autodiff/test_branches.py", "tensor/test_dtypes.py", "system/test_growth.py"],
    "recipes": ["formats/test_blocks.py", "formats/test_datapaths.py", "precision/test_recipes.py"],
    "networks": ["nn", "graph", "viewer/test_page_data.py"],
    "pytorch": ["pytorch"],
    "placement": ["precision/test_roles.py", "precision/test_hand_placed.py"],
}
MARKS = dict.fromkeys(GROUPS, pytest.mark.thorough)
MARKS |= dict.fromkeys(
    ["ops", "kernels", "graphs", "loops", "tensor cores", "spreading", "neighbours"],
    pytest.mark.slow,
)

# CI runs these tests from the groups that are too long for it. They are named in full, since
# pytest refuses a name that matches nothing.
SAMPLES = {
    "traces": [
        "precision/test_traces.py::test_dynamic_fixed_point_is_equal_bit_for_bit[cuda-mlp_dfxp_5_9_11]",
        "precision/test_traces.py::test_dynamic_fixed_point_is_equal_bit_for_bit[cuda-conv_dfxp_5_9_11]",
    ],
    "codes on tensor cores": [
        "passes/test_integer_matmul.py::test_shapes_that_divide_no_tile[cuda-transposed2]",
        "passes/test_integer_matmul.py::test_extreme_codes_at_and_past_each_accumulators_bound[cuda-10-8225]",
        "passes/test_integer_matmul.py::test_convolutions_of_codes_are_exact[cuda-3-2]",
    ],
    "mx": [
        "formats/test_scales.py::test_mx_equals_gfloat[cuda-mxfp4]",
        "formats/test_scales.py::test_each_product_rounds_along_its_own_sum[cuda-mx]",
    ],
    "recipes": [
        "precision/test_recipes.py::test_named_recipes_equal_their_definitions[cuda-nvfp4-False]",
        "formats/test_datapaths.py::test_long_products_equal_mmaemu[cuda-H100-True]",
    ],
    "random graphs": ["system/test_fuzzer.py::test_a_few_random_graphs_compiled[cuda]"],
}


def run_on_cuda(tests, **settings):
    """Run some files or single tests under vgpu, and return pytest's report if they pass."""
    paths = [f"tests/{name}" for name in tests]
    options = "-q", "-x", "-p", "no:cacheprovider"
    return under_vgpu("-m", "pytest", *options, *paths, SYMFX_TEST_DEVICE="cuda", **settings)


@pytest.mark.parametrize("group", [pytest.param(g, marks=MARKS[g]) for g in GROUPS])
def test_the_suite_passes_on_cuda(group):
    assert " passed" in run_on_cuda(GROUPS[group])


@pytest.mark.slow
@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_passes_on_cuda(sample):
    """The count shows that none of its tests was skipped."""
    assert f"\n{len(SAMPLES[sample])} passed" in run_on_cuda(SAMPLES[sample])


def test_every_test_with_a_device_is_in_a_group_and_every_sample_exists():
    """With a chosen device, conftest.py collects only the tests that take one."""
    report = output_of("-m", "pytest", "--collect-only", "-q", TESTS, SYMFX_TEST_DEVICE="cuda")
    collected = re.findall(r"^tests/(\S+?::.+)$", report, re.M)
    listed = [name for files in GROUPS.values() for name in files]
    listed.append("parallel")  # Its tests start the stand-in driver themselves.
    assert [name for name in collected if not name.startswith(tuple(listed))] == []
    sampled = [name for names in SAMPLES.values() for name in names]
    assert [name for name in sampled if name not in collected] == []


def step(*options, **settings):
    return json.loads(under_vgpu(TOOLS / "cuda_step.py", *options, **settings))


@pytest.mark.slow
def test_the_papers_step_passes_the_checks_that_predict_speed():
    facts = step(VGPU_SMS=132)
    counters, kernels = facts["counters"], facts["kernels"]
    assert counters.pop("graph_launches") == 1
    assert 0 < counters.pop("kernels_run") <= 10
    assert counters == dict.fromkeys(counters, 0)
    for kernel in kernels:
        assert kernel["local"] == 0 and not kernel["float64"]
        assert kernel["registers"] <= 128 and kernel["shared"] <= 110_000
    products = [product for kernel in kernels for product in kernel["products"]]
    assert len(products) == 5
    for product in products:
        assert 1200 in product["extents"] and 75 <= product["blocks"] <= 264
        pitches = re.findall(r"copy_chunk.*?\* (\d+) \+", product["source"], re.S)
        assert len(pitches) == 2 and all(2 * int(pitch) % 128 == 0 for pitch in pitches)
    if kernels[0]["instructions"] is None:
        pytest.skip("the machine code's checks need nvidia-cuda-nvdisasm")
    for kernel in kernels:
        names = " ".join(kernel["instructions"])
        assert "LDL" not in names and "STL" not in names
        atomics = [n for name, n in kernel["instructions"].items() if re.match("ATOM|REDG", name)]
        assert sum(atomics) <= kernel["side_reductions"]
        for name in ("HMMA.16816.F32", "LDSM", "LDGSTS.E.BYPASS.128", "LDG.E.128"):
            assert name in names or not kernel["products"]


@pytest.mark.slow
def test_exact_training_gives_the_same_bits_everywhere():
    options = "--narrow", "--exact"
    on_cpu = output_of(TOOLS / "cuda_step.py", *options, "--device", "cpu")
    states = {step(*options, VGPU_REVERSE=order)["state"] for order in (0, 1)}
    assert states == {json.loads(on_cpu)["state"]}


@pytest.mark.slow
def test_the_runtime_in_little_memory():
    assert "\n4 passed" in run_on_cuda(["cases/test_cuda_runtime.py"], VGPU_MEMORY_MB=64)


@pytest.mark.parametrize(
    "capability",
    [
        pytest.param("7.5", marks=pytest.mark.slow),
        *(pytest.param(newer, marks=pytest.mark.thorough) for newer in ("8.6", "12.0")),
    ],
)
def test_tensor_cores_of_other_cards(capability):
    tests = [*GROUPS["tensor cores"], *SAMPLES["codes on tensor cores"]]
    assert "skipped" not in run_on_cuda(tests, VGPU_CC=capability)


def test_cuda_without_a_gpu_says_what_is_missing():
    program = "import symfx as sx; print(sx.function([]).device); sx.function([], device='cuda')"
    result = python("-c", program, CUDA_VISIBLE_DEVICES="")
    assert result.stdout == "cpu\n"
    assert "cannot use CUDA" in result.stderr and "NVIDIA driver" in result.stderr
