"""The CUDA target without a GPU: the other tests again, under the stand-in driver in vgpu/."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, environment, python

HERE = Path(__file__).parent
GROUPS = {
    "ops": ["test_ops.py"],
    "traces": ["test_traces.py"],
    "cases": ["cases", "test_cache.py", "test_inspection.py"],
    "codes": ["test_codes.py"],
    "kernels": ["test_kernels.py", "test_rounding.py", "test_random.py"],
    "graphs": ["test_function.py", "test_gradient.py", "test_precision.py"],
    "networks": ["test_convolution.py", "test_nn.py", "test_checkpoint.py"],
}


def under_vgpu(*args, **settings):
    if sys.platform != "linux" or not (shutil.which("gcc") and shutil.which("g++")):
        pytest.skip("vgpu needs Linux, gcc and g++")
    if importlib.util.find_spec("numba_cuda") is None:
        pytest.skip("vgpu needs numba-cuda: pip install '.[cuda]'")
    command = [sys.executable, HERE / "vgpu" / "run", sys.executable, *args]
    result = subprocess.run(
        command, cwd=ROOT, env=environment(**settings), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.parametrize("group", GROUPS)
def test_the_suite_passes_on_cuda(group):
    files = [HERE / name for name in GROUPS[group]]
    report = under_vgpu(
        "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *files, SYMFX_TEST_DEVICE="cuda"
    )
    assert " passed" in report


def test_every_file_with_a_device_is_in_a_group():
    listed = {name for files in GROUPS.values() for name in files} | {Path(__file__).name}
    texts = {path.name: path.read_text() for path in HERE.glob("test_*.py")}
    assert {
        name for name, text in texts.items() if "device):" in text or "target):" in text
    } <= listed


def test_a_training_step_is_one_launch_in_either_thread_order():
    forward, reverse = (
        json.loads(under_vgpu(HERE / "cuda_step.py", VGPU_REVERSE=r)) for r in (0, 1)
    )
    assert forward == reverse
    counters = forward["counters"]
    assert counters.pop("graph_launches") == 1
    assert 0 < counters.pop("kernels_run") <= 30
    assert counters == dict.fromkeys(counters, 0)


def test_cuda_without_a_gpu_says_what_is_missing():
    program = "import symfx as sx; print(sx.function([]).device); sx.function([], device='cuda')"
    result = python("-c", program, CUDA_VISIBLE_DEVICES="")
    assert result.stdout == "cpu\n"
    assert "cannot use CUDA" in result.stderr and "NVIDIA driver" in result.stderr
