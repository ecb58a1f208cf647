"""`symfx selftest`."""

import json

import pytest

from symfx import ops
from symfx.cli import main
from symfx.selftest import kernels, workloads

from tools.support import python, under_vgpu


def assert_complete(report, device):
    assert (report["device"], report["passed"]) == (device, True)
    assert {"symfx", "python", "numpy", "numba"} <= set(report["versions"])
    assert len(set(report["checks"][-1]["hashes"].values())) == 1
    names = [row["name"] for row in report["timings"]]
    assert names == ["pi_mnist", "mnist_conv", "gpt", "resnet"]
    assert all(row["seconds"] > 0 < row["least_seconds"] for row in report["timings"])


@pytest.mark.slow
def test_on_the_cpu(capsys):
    assert main(["selftest", "--device", "cpu", "--json"]) == 0
    assert_complete(json.loads(capsys.readouterr().out), "cpu")


@pytest.mark.thorough
def test_on_cuda():
    report = json.loads(under_vgpu("-m", "symfx", "selftest", "--json"))
    assert_complete(report, "cuda")
    assert report["hardware"]["gpu"] == "vgpu (PTX on CPU)"
    used = {name for row in report["checks"] for name in row.get("instructions", [])}
    assert {"float64", "float32", "float16"} <= used


def test_a_wrong_kernel_and_an_error_are_reported_and_the_rest_still_runs(monkeypatch, capsys):
    right = ops.Reduce.element
    monkeypatch.setattr(ops.Reduce, "element", lambda *args: right(*args) + 1)
    by_name = {check.name: check for check in kernels.CHECKS}
    monkeypatch.setattr(kernels, "CHECKS", [by_name["row and column sums"], by_name["arithmetic"]])
    monkeypatch.setattr(workloads, "compare_hashes", lambda device: 1 / 0)
    monkeypatch.setattr(workloads, "WORKLOADS", {})
    assert main(["selftest", "--device", "cpu", "--json"]) == 1
    out, err = capsys.readouterr()
    wrong, sound, broken = json.loads(out)["checks"]
    assert (wrong["passed"], sound["passed"], broken["passed"]) == (False, True, False)
    assert "ZeroDivisionError" in broken["summary"]
    assert "failed in: row and column sums, exact training" in err


def test_without_a_gpu_the_report_says_why():
    result = python(
        "-m", "symfx", "selftest", "--device", "cuda", "--json", CUDA_VISIBLE_DEVICES=""
    )
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"]) == (1, False)
    assert "NVIDIA driver" in report["error"] and "numba" in report["versions"]
