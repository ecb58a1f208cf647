from concurrent.futures import ThreadPoolExecutor

from tools.support import output_of, python

PROGRAM = """
import sys, symfx as sx, symfx.tensor as T
x = T.vector("x")
print(sx.function([x], T.sum(x * x), device=sys.argv[1])([3, 4]))
print(any(name.endswith(("cpu.compiler", "cuda.compiler")) for name in sys.modules))
"""


def test_processes_share_a_cache_and_a_warm_one_needs_no_compiler(tmp_path, target):
    def start(_):
        return output_of("-c", PROGRAM, target, SYMFX_CACHE_DIR=tmp_path).split()

    with ThreadPoolExecutor(3) as pool:
        assert [value for value, _ in pool.map(start, range(3))] == ["25.0"] * 3
    # On CUDA, the trivial kernel that chose the device has an entry too.
    suffixes = [".bin", ".bin", ".py", ".py"] if target == "cuda" else [".bin"]
    assert sorted(path.suffix for path in tmp_path.iterdir()) == suffixes
    assert start(0) == ["25.0", "False"]

    entry = max(tmp_path.glob("*.bin"), key=lambda path: path.stat().st_mtime_ns)
    data = bytearray(entry.read_bytes())
    data[len(data) // 2] ^= 1
    entry.write_bytes(data)
    assert start(0) == ["25.0", "True"]


def test_an_unusable_cache_is_a_warning(tmp_path):
    (tmp_path / "file").touch()
    result = python("-c", PROGRAM, "cpu", SYMFX_CACHE_DIR=tmp_path / "file" / "cache")
    assert result.stdout.split() == ["25.0", "True"]
    assert result.stderr.count("RuntimeWarning: cannot write to the kernel cache") == 1


def test_only_a_terminal_is_shown_the_progress_of_compiling(tmp_path):
    program = """
import sys, time, symfx as sx, symfx.tensor as T
from symfx.codegen.cpu import compiler
compile_kernel = compiler.compile_kernel
compiler.compile_kernel = lambda *job: time.sleep(0.2) or compile_kernel(*job)
sys.stderr.isatty = lambda: sys.argv[1] == "terminal"
a, b = T.vector(), T.matrix()
sx.function([a, b], [a + 1, b * 2], device="cpu")([1, 2], [[3]])
"""
    shown, piped = (
        python("-c", program, kind, SYMFX_CACHE_DIR=tmp_path / kind)
        for kind in ("terminal", "pipe")
    )
    assert "compiling 2 kernels:  50%" in shown.stderr
    assert (piped.returncode, piped.stderr) == (0, "")


def test_a_worker_compiles_half_of_the_kernels(tmp_path):
    program = """
import numpy as np, symfx as sx, symfx.tensor as T
from symfx.codegen.cpu import compiler, loader
loader.WORTH_A_WORKER = 1
own, compile_kernel = [], compiler.compile_kernel
compiler.compile_kernel = lambda *job: own.append(job) or compile_kernel(*job)
a, b = T.vector(), T.matrix()
print(*sx.function([a, b], [a + 1, b * 2], device="cpu")([1, 2], [[3]]), len(own))
"""
    printed = output_of("-c", program, SYMFX_CACHE_DIR=tmp_path, NUMBA_NUM_THREADS=2)
    assert printed == "[2. 3.] [[6.]] 1\n" and len(list(tmp_path.glob("*.bin"))) == 2
