"""Plant faults in a copy of the compiler, one by one, and see the tests catch each: mutants.py [N...]"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tools.support import ROOT, environment, vgpu


class Fault(NamedTuple):
    what: str
    file: str
    right: str
    wrong: str
    tests: str  # the files to run, so that it takes seconds


FAULTS = [
    Fault(
        "log(sigmoid) has the wrong sign",
        "symfx/stabilise.py",
        "z if complement else -z",
        "-z if complement else z",
        "test_gradient.py cases/test_compiler.py",
    ),
    Fault(
        "0.0 and -0.0 are merged",
        "symfx/rewrite.py",
        "content = x.data.tobytes() if",
        "content = (x.data + 0).tobytes() if",
        "cases/test_compiler.py test_function.py",
    ),
    Fault(
        "a parameter's gradient is not rounded",
        "symfx/precision/placement.py",
        'return self._of(x, "gradient").forward(g)',
        "return g",
        "test_precision.py",
    ),
    Fault(
        "sums of codes are flushed too late",
        "symfx/planning/narrowing.py",
        "limits.exact_sums // largest",
        "4 * limits.exact_sums // largest",
        "test_codes.py",
    ),
    Fault(
        "a loop's last state is taken for any row",
        "symfx/loops/motion.py",
        " and index.data == -1:",
        ":",
        "test_scan.py",
    ),
    Fault(
        "ranks do not sum their counters",
        "symfx/parallel/totals.py",
        "[SUM(over), SUM(half), MAX(peak)]",
        "[MAX(over), MAX(half), MAX(peak)]",
        "test_parallel.py",
    ),
    Fault(
        "a kernel is joined by a reader of other positions",
        "codegen/fusion.py",
        "all(reads[x] and x in self.fusable for x in inside)",
        "all(x in self.fusable for x in inside)",
        "test_kernels.py test_differences.py",
    ),
    Fault(
        "an update does not wait for the readers of the old value",
        "codegen/schedule.py",
        "            fusion.order(first, group)\n",
        "",
        "test_differences.py cases/test_compiler.py",
    ),
    Fault(
        "a buffer's memory is reused by its last reader",
        "codegen/memory.py",
        "dying[last[x]].append(span)",
        "dying[max(0, last[x] - 1)].append(span)",
        "test_kernels.py test_convolution.py",
    ),
    Fault(
        "small integers do not wrap",
        "codegen/writer.py",
        'return text if exact else f"{dtype}({text})"',
        "return text",
        "test_random.py",
    ),
    Fault(
        "the CPU leaves a stale term after an odd number of codes",
        "codegen/cpu/product.py",
        "int32(-1), int32(65535))",
        "int32(-1), int32(-1))",
        "test_codes.py",
    ),
    Fault(
        "a CUDA reduction lacks a barrier",
        "codegen/cuda/skeletons.py",
        '        w.line("cuda.syncthreads()")\n        with w.block("if lane < half:"):',
        '        with w.block("if lane < half:"):',
        "test_kernels.py",
    ),
]


def catcher(fault):
    """The first test that fails, or None."""
    with tempfile.TemporaryDirectory() as copy:
        for name in ("symfx", "ops", "codegen", "tests"):
            shutil.copytree(ROOT / name, Path(copy, name))
        shutil.copy(ROOT / "pyproject.toml", copy)
        source = Path(copy, fault.file)
        source.write_text(source.read_text().replace(fault.right, fault.wrong))
        on_cuda = "cuda" in fault.file
        line = [*(vgpu() if on_cuda else ()), sys.executable, "-m", "pytest", "-qx", "-rf"]
        line += ["-k", "not planted"]  # that test would see any fault, in the source's text
        line += [f"tests/{name}" for name in fault.tests.split()]
        settings = environment(PYTHONPATH=copy, SYMFX_TEST_DEVICE="cuda" * on_cuda)
        report = subprocess.run(line, cwd=copy, env=settings, capture_output=True, text=True).stdout
    return next((x.split()[1] for x in report.splitlines() if x.startswith("FAILED")), None)


def main():
    missed = 0
    for number in map(int, sys.argv[1:] or range(len(FAULTS))):
        found = catcher(FAULTS[number])
        missed += not found
        print(f"{number}. {FAULTS[number].what}: {found or 'NOT CAUGHT'}", flush=True)
    sys.exit(missed)


if __name__ == "__main__":
    main()
