"""When the machine fails, a call works or fails clearly, and the state stays whole."""

import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import symfx as sx
import symfx.tensor as T
from symfx.codegen.cpu import executable

from tools.support import environment, output_of, python, under_vgpu

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these faults are made with signals")

IMPORTS = "import os, sys, numpy as np, pytest, symfx as sx, symfx.tensor as T\n"
SQUARES = (
    IMPORTS
    + """
x = T.vector("x")
print(sx.function([x], [T.sum(x * x), x + 1], device="cpu")([3, 4])[0])
print("symfx.codegen.cpu.compiler" in sys.modules)
"""
)


def test_a_full_disk_keeps_the_old_checkpoint_and_still_compiles(tmp_path):
    """A limit on the size of files fails a write halfway, as a full disk does."""
    program = """
import resource
from symfx.codegen.cpu import loader
loader.WORTH_A_WORKER, w = 1, sx.shared(np.ones(1000), "w")
sx.save("a.npz", w)
resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
w.set_value(np.zeros(1000))
with pytest.raises(OSError, match="too large: 'a.npz'"):
    sx.save("a.npz", w)
sx.load("a.npz", w)
print(w.get_value().sum())
"""
    settings = dict(SYMFX_CACHE_DIR=tmp_path / "cache", NUMBA_NUM_THREADS=2)
    result = python("-B", "-c", IMPORTS + program + SQUARES, cwd=tmp_path, **settings)
    assert result.stdout.split() == ["1000.0", "25.0", "True"], result.stderr
    assert result.stderr.count("cannot write to the kernel cache") == 1
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.npz", "cache"]


@pytest.mark.slow
def test_eight_processes_share_a_cache_that_is_then_read_only_and_corrupt(tmp_path):
    def start(*before):
        line, settings = [*before, sys.executable, "-c", SQUARES], dict(SYMFX_CACHE_DIR=tmp_path)
        result = subprocess.run(line, env=environment(**settings), capture_output=True, text=True)
        return *result.stdout.split(), result.stderr.count("cannot write to the kernel cache")

    with ThreadPoolExecutor(8) as pool:
        assert {(x[0], x[2]) for x in pool.map(lambda _: start(), range(8))} == {("25.0", 0)}
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".bin", ".bin"]

    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root writes to a read-only folder, unless setpriv takes that right away")
    limited = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    tmp_path.chmod(0o555)
    assert start(*limited) == ("25.0", "False", 0)
    for entry, content in zip(tmp_path.glob("*.bin"), (b"", b"\x7fELF" * 99), strict=True):
        entry.write_bytes(content)
    assert start(*limited) == ("25.0", "True", 1)
    tmp_path.chmod(0o755)


def test_sigkill_during_a_save_leaves_a_whole_checkpoint(tmp_path):
    program = """
a, b = sx.shared(np.zeros(500_000), "a"), sx.shared(np.zeros(500_000), "b")
for step in range(10**6):
    a.set_value(a.get_value() * 0 + step), b.set_value(b.get_value() * 0 + step)
    sx.save("run.npz", [a, b], step)
    print(flush=True)
"""
    a, b, rng = (
        sx.shared(np.zeros(500_000), "a"),
        sx.shared(np.zeros(500_000), "b"),
        random.Random(0),
    )
    line, options = [sys.executable, "-c", IMPORTS + program], dict(cwd=tmp_path, env=environment())
    for _ in range(30):
        with subprocess.Popen(line, stdout=subprocess.PIPE, **options) as process:
            process.stdout.readline()
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
        step = sx.load(tmp_path / "run.npz", [a, b])
        assert (a.get_value() == step).all() and (b.get_value() == step).all()
        if drafts := list(tmp_path.glob(".run.npz.*")):  # so the kill did land within a save
            break
    os.utime(drafts[0], (0, 0))
    sx.save(tmp_path / "run.npz", [a, b])
    assert os.listdir(tmp_path) == ["run.npz"]


def test_a_call_too_large_for_the_host_changes_nothing():
    x, total = T.vector(), sx.shared(np.float32(0))
    cube = x[:, None, None] * x[:, None] * x
    f = sx.function([x], cube, {total: total + x.sum()}, device="cpu", lazy=True)
    with pytest.raises(MemoryError):
        f(np.ones(10**5))
    f([1, 2])
    assert total.get_value() == 3


@pytest.mark.slow
def test_a_gpu_runs_out_of_memory_and_does_not_survive_a_fork():
    program = """
x, total, large = T.vector(), sx.shared(np.float32(0)), sx.shared(np.ones(4, "float32"))
f = sx.function([x], x[:, None] * x, {total: total + x[0] + large[0]}, device="cuda")
f([1, 2])
with pytest.raises(MemoryError, match="the GPU is out of memory"):
    f(np.ones(3000))
large.set_value(np.ones(5 << 20))
with pytest.raises(MemoryError, match="the GPU is out of memory"):
    f([1, 2])
print(total.get_value(), large.get_value().sum(), flush=True)
large.set_value([5, 0, 0, 0])
if not os.fork():
    with pytest.raises(sx.DeviceError, match="does not survive a fork"):
        f([1, 2])
    os._exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]), f([1, 2])[1, 1], total.get_value())
"""
    printed = under_vgpu("-c", IMPORTS + program, VGPU_MEMORY_MB=16)
    assert list(map(float, printed.split())) == [2, 5 << 20, 7, 4, 8]


def interrupted(call, delay):
    """Whether a Ctrl-C after so long came before the end of the call."""
    timer, ended = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT)), False
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            call()
            ended = True
            time.sleep(20)
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)
    return not ended


def test_ctrl_c_ends_a_long_call_and_nothing_is_updated():
    x, steps, w = T.matrix(), T.iscalar(), sx.shared(np.float32(0))
    last = sx.scan(lambda h: T.tanh(T.dot(h, x)), None, x, n_steps=steps)[0][-1]
    f, data = sx.function([x, steps], [], {w: w + last.max()}, device="cpu"), np.ones((400, 400))
    f.source(data, 50_000)  # compiles a call of minutes
    assert interrupted(lambda: f(data, 50_000), 0.3) and w.get_value() == 0


@pytest.mark.parametrize("how", ["numpy", "lazy", "compiled", "long"])
def test_ctrl_c_at_any_moment_leaves_all_updates_or_none(how, monkeypatch):
    monkeypatch.setattr(executable, "LONG_WORK", 0 if how == "long" else 10**10)
    monkeypatch.setattr("symfx.codegen.cpu.lazy.PATIENCE", 1e9)
    x, state = T.vector(), [sx.shared(np.zeros(20_000, "float32")) for _ in range(12)]
    updates = {w: w + x.max() for w in state}
    f = sx.function(
        [x], [], updates, device="numpy" if how == "numpy" else "cpu", lazy=how == "lazy"
    )
    data, rng, counts = np.ones(100_000, "float32"), random.Random(0), set()
    f(data)
    for _ in range(60):
        assert interrupted(lambda: [f(data) for _ in range(20_000)], rng.uniform(0, 0.005))
        (count,) = np.unique([w.get_value() for w in state])
        counts.add(count)
    f(data)
    assert len(counts) > 1 and state[0].get_value()[0] == count + 1


@pytest.mark.parametrize("how", ["numpy", "lazy", "compiled", "long"])
def test_a_signal_handler_saves_and_calls_between_steps(how, monkeypatch, tmp_path):
    """Each call adds its argument to every variable."""
    monkeypatch.setattr(executable, "LONG_WORK", 0 if how == "long" else 10**10)
    monkeypatch.setattr("symfx.codegen.cpu.lazy.PATIENCE", 1e9)
    x, state = T.vector(), [sx.shared(np.zeros(20_000, "float32"), f"w{i}") for i in range(6)]
    updates = {w: w + (x + i).cumsum()[0] - i for i, w in enumerate(state)}
    f = sx.function(
        [x], [], updates, device="numpy" if how == "numpy" else "cpu", lazy=how == "lazy"
    )
    ones, rng, saved, calls = np.ones(20_000, "float32"), random.Random(0), [], 1
    f(ones)

    def handler(*_):
        sx.save(tmp_path / "a.npz", f)
        f(1000 * ones)
        with np.load(tmp_path / "a.npz") as file:
            saved.append(np.unique([file[w.name] for w in state]))

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        for count in range(1, 21):
            threading.Timer(rng.uniform(0, 0.005), os.kill, (os.getpid(), signal.SIGUSR1)).start()
            while len(saved) < count:
                f(ones)
                calls += 1
        assert signal.getsignal(signal.SIGUSR1) is handler
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert [len(values) for values in saved] == [1] * 20
    assert np.unique([w.get_value() for w in state]).tolist() == [calls + 20 * 1000]


def test_a_save_keeps_the_permissions_and_takes_the_longest_name(tmp_path):
    path, w = tmp_path / ("模" * 82 + ".npz"), sx.shared(np.ones(2), "w")
    sx.save(path, w)
    path.chmod(0o640)
    sx.save(path, w)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_a_save_never_replaces_a_special_file(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to(tmp_path / "pipe")
    with pytest.raises(OSError, match=f"Not a regular file.*{name}"):
        sx.save(tmp_path / name, sx.shared(np.ones(2), "w"))
    assert (tmp_path / name).is_fifo()


def test_threads_compile_call_and_save_at_once(tmp_path):
    x, a, b = T.vector(), sx.shared(np.zeros(3), "a"), sx.shared(np.zeros(3), "b")
    common = sx.function([x], a[0], {a: a + x.max(), b: b - x.max()}, device="cpu")

    def work(n):
        own, seen = sx.function([x], (x * n).sum(), device="cpu", lazy=True), []
        for size in range(2, 42):
            seen.append(int(common(np.ones(size % 4 + 2))))
            assert own(np.ones(size)) == n * size
        sx.save(tmp_path / "a.npz", common)
        with np.load(tmp_path / "a.npz") as saved:
            assert (saved["a"] == -saved["b"]).all()
        return seen

    with ThreadPoolExecutor(4) as pool:
        assert sorted(sum(pool.map(work, range(4)), [])) == list(range(160))


def test_a_fork_after_compiling_has_its_own_state_even_while_a_thread_calls():
    program = """
import multiprocessing, threading
x, calls, data = T.matrix(), sx.shared(0), np.ones((200, 200), "float32")
f = sx.function([x], T.dot(x, x), {calls: calls + 1}, device="cpu")
f(data)
def child(n):
    calls.set_value(0)
    return float(f(data * n).max()), float((x + n).eval({x: [[1]]})[0, 0]), int(calls.get_value())
busy = threading.Thread(target=lambda: [f(data) for _ in range(2000)])
busy.start()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(child, [1, 2, 3]).get(120))
busy.join()
print(calls.get_value())
"""
    printed = output_of("-c", IMPORTS + program, NUMBA_NUM_THREADS=2)
    assert printed == "[(200.0, 2.0, 1), (800.0, 3.0, 1), (1800.0, 4.0, 1)]\n2001\n"


def during(call, handler):
    """Run `call`, with `handler` answering a signal that comes after a third of its time."""
    call()
    start = time.perf_counter()
    call()
    before = signal.signal(signal.SIGALRM, lambda *_: handler())
    try:
        signal.setitimer(signal.ITIMER_REAL, (time.perf_counter() - start) / 3)
        result = call()
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            time.sleep(0.01)
        return result
    finally:
        signal.signal(signal.SIGALRM, before)


def test_a_save_from_a_signal_handler_holds_one_step(tmp_path):
    """trust.md: calls, saves and loads take turns. Each call adds 1 to every weight."""
    x, ones = T.matrix(), np.ones((1200, 1200), "float32")
    Ws = [sx.shared(0 * ones, f"W{i}") for i in range(6)]
    step = sx.function(
        [x], [], [(W, W + T.dot(x + i, x) * 0 + 1) for i, W in enumerate(Ws)], device="cpu"
    )
    during(lambda: step(ones), lambda: sx.save(tmp_path / "c.npz", step))
    saved = np.load(tmp_path / "c.npz")
    assert len(np.unique([saved[W.name] for W in Ws])) == 1
