"""CUDA starts, or says why not. Each test is a process of its own under vgpu."""

import json
import os

import pytest

from symfx import codegen
from symfx.search import workers

from tools.support import under_vgpu

CHOOSE = """
import json, sys, warnings
{before}
import symfx as sx, symfx.tensor as T
x = T.vector()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    functions = [sx.function([x], x + 1) for _ in range(2)]
error = None
try:
    sx.function([x], x, device="cuda")
except sx.DeviceError as raised:
    error = str(raised)
print(json.dumps(dict(
    device=functions[0].device, warnings=[str(w.message) for w in caught], error=error,
    has_numba="numba.cuda" in sys.modules, result=functions[1]([1]).tolist(),
)))
"""
VERSIONS = "from symfx.codegen.cuda.toolchain import versions; "


def chosen(before="", **settings):
    return json.loads(under_vgpu("-c", CHOOSE.format(before=before), **settings))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "settings", "words"),
    [
        ("", {"VGPU_CC": "7.0"}, ["compute capability 7.0", "symfx[cuda12]"]),
        ("", {"VGPU_CC": "3.7"}, ["compute capability 3.7", "needs 5.0"]),
        ("", {"VGPU_DRIVER_VERSION": 12040}, ["driver 580", "symfx[cuda12]"]),
        ("", {"VGPU_DRIVER_VERSION": 11080}, ["supports CUDA 11", "driver 525"]),
        ("", {"VGPU_MEMORY_MB": 0}, ["no free memory", "CUDA_VISIBLE_DEVICES"]),
        (VERSIONS + "del versions()['numba-cuda']", {}, ["not installed", "symfx[cuda]"]),
        (
            VERSIONS + "versions()['cuda-core'] = '0.3.2'; import cuda.core; del cuda.core.Linker",
            {},
            ["cuda-core 0.3.2", "cannot import name 'Linker'", "--upgrade 'symfx[cuda]'"],
        ),
    ],
    ids=["V100", "K80", "driver 12", "driver 11", "full", "no extra", "old packages"],
)
def test_one_warning_names_the_cause_and_cuda_raises_the_same(before, settings, words):
    found = chosen(before, **settings)
    assert (found["device"], found["result"]) == ("cpu", [2])
    (warning,) = found["warnings"]
    cause = warning.removeprefix("there is a GPU, but symfx uses the CPU: ")
    assert found["error"] == f"cannot use CUDA: {cause}"
    assert [word for word in words if word not in cause] == []


def test_a_warm_start_does_not_compile(tmp_path):
    cold, warm = (chosen(SYMFX_CACHE_DIR=tmp_path) for _ in range(2))
    assert (cold["has_numba"], warm["has_numba"]) == (True, False)
    assert (warm["device"], warm["warnings"], warm["result"]) == ("cuda", [], [2])


@pytest.mark.slow
def test_another_librarys_older_linker_is_left_aside(tmp_path):
    """This stands for a CUDA 12 PyTorch, whose nvJitLink refuses the PTX of CUDA 13."""
    before = """
import cuda.core
from cuda.bindings import nvjitlink
nvjitlink.version = lambda: (12, 6)
cuda.core.Linker = None
"""
    found = chosen(before, SYMFX_CACHE_DIR=tmp_path)
    assert (found["device"], found["warnings"], found["result"]) == ("cuda", [], [2])


@pytest.mark.slow
def test_compiling_opens_no_context(tmp_path):
    program = """
import sys, symfx as sx, symfx.tensor as T
x = T.matrix()
print(sx.function([x], x @ x, device="cuda").source([[1, 2], [3, 4]]).replace("kernel0", "kernel"))
"""
    worker = """
import sys
from cuda.bindings import driver
from symfx.codegen.cuda.compiler import compile_kernel
assert b"ELF" in compile_kernel("product", sys.argv[1], 9, 0)
driver.cuInit(0)
print(driver.cuDevicePrimaryCtxGetState(0)[2], int(driver.cuCtxGetCurrent()[1]))
"""
    source = under_vgpu("-c", program)
    assert under_vgpu("-c", worker, source, SYMFX_CACHE_DIR=tmp_path).split() == ["0", "0"]


def test_a_sweep_on_one_gpu_runs_in_this_process():
    program = "import os, symfx as sx; print(sx.sweep(lambda _: os.getpid(), [0, 1]) == [os.getpid()] * 2)"
    assert under_vgpu("-c", program, NUMBA_NUM_THREADS=2) == "True\n"


def test_each_worker_gets_a_gpu_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(codegen, "gpu_count", lambda: 3)
    monkeypatch.setattr(codegen, "visible_gpus", lambda: ["4", "5", "7"])

    def trial(number):
        (tmp_path / str(number)).touch()
        while len(os.listdir(tmp_path)) < 3:  # So no worker takes two trials.
            os.sched_yield()
        return os.environ["CUDA_VISIBLE_DEVICES"]

    with workers.Workers(None) as pool:
        assert pool.width == 3
        assert sorted(gpu for _, gpu in pool.run(trial, range(3))) == ["4", "5", "7"]
