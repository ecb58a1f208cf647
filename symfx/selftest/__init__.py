"""`symfx selftest`: whether a device computes what NumPy does, and how near its ceilings it runs."""

from __future__ import annotations

import platform
import time
import traceback
from collections.abc import Callable
from typing import Any

import symfx as sx
from symfx import codegen
from symfx.selftest import kernels, workloads

Say = Callable[[str], None]
Row = dict[str, Any]


def run(device: str, say: Say) -> dict[str, Any]:
    """Test a device, `say` each finding as it comes, and return them all."""
    start = time.perf_counter()
    versions = {"symfx": sx.__version__, "python": platform.python_version()} | codegen.versions()
    report: dict[str, Any] = {"platform": platform.platform(), "versions": versions}
    say(f"Platform: {report['platform']}")
    say(f"Versions: {_listed(versions)}")
    report |= {"device": None, "hardware": codegen.hardware(device), "checks": [], "timings": []}
    say(f"Hardware: {_listed(report['hardware'])}")
    try:
        device = report["device"] = codegen.choose_device(device)
    except sx.DeviceError as error:
        return report | {"error": str(error), "passed": False}

    say(f"\nKernels on {device}, against NumPy")
    for check in kernels.CHECKS:
        report["checks"].append(_tried(check.name, say, check.run, device))
    say("\nExact training, against the CPU")
    report["checks"].append(_tried("exact training", say, workloads.compare_hashes, device))
    say("\nA training step, against the time that the measured ceilings allow")
    for name, build in workloads.WORKLOADS.items():
        report["timings"].append(_tried(name, say, workloads.timed, build, device))

    failed = [row["name"] for row in (*report["checks"], *report["timings"]) if not row["passed"]]
    if failed:
        report["error"] = f"the self-test failed in: {', '.join(failed)}"
    return report | {"passed": not failed, "seconds": round(time.perf_counter() - start, 1)}


def _tried(name: str, say: Say, test: Callable[..., Row], *args: Any) -> Row:
    """Run one test. An error is a finding like any other, so that the report is complete."""
    try:
        row = {"name": name} | test(*args)
    except Exception:
        row = {"name": name, "passed": False, "summary": traceback.format_exc().strip()}
    say(f"  {'ok' if row['passed'] else 'FAILED':6} {name:32} {row['summary']}")
    return row


def _listed(facts: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in facts.items())
