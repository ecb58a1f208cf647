"""Sweeps and searches on executors, which lose workers."""

import json
import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import symfx as sx
from symfx.cli import main
from symfx.search import workers

from tools.models import Model
from tools.support import environment, output_of, write_table


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")


def test_a_lost_process_loses_no_finished_trial(tmp_path):
    def trial(n):  # a closure, which Python's own pool could not send
        with open(tmp_path / str(n), "a") as log:
            log.write("x")
        if n == 5 and (tmp_path / "5").read_text() == "x":
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        return n * n, os.getpid()

    squares, processes = zip(*sx.sweep(trial, range(6), 2), strict=True)
    assert squares == (0, 1, 4, 9, 16, 25) and os.getpid() not in processes
    assert [len((tmp_path / str(n)).read_text()) for n in range(6)] == [1] * 5 + [2]


def test_a_trial_that_always_kills_its_worker_is_given_up(monkeypatch):
    monkeypatch.setattr(workers, "RESTARTS", 1)
    with pytest.raises(BrokenExecutor, match="SIGKILL"):
        sx.sweep(lambda _: os.kill(os.getpid(), signal.SIGKILL), [0], 2)


def test_a_sweep_keeps_the_other_results_when_one_fails():
    with ThreadPoolExecutor(1) as pool, pytest.raises(ZeroDivisionError):
        sx.sweep(lambda n: 6 // n, [1, 0, 2, 3], pool, "s.json")
    assert sx.sweep(lambda n: -1, [3, 0, 1, 2], 1, "s.json") == [2, -1, 6, 3]
    for arguments, message in ((([1, 1], 1, "s.json"), "differ"), (([1], 0), "executor")):
        with pytest.raises(ValueError, match=message):
            sx.sweep(abs, *arguments)


def test_a_search_on_workers_is_the_serial_one():
    serial = sx.search_widths(Model(), 0.01, trials=8)
    with ThreadPoolExecutor(3) as pool:
        found = sx.search_widths(model := Model(), 0.01, trials=8, executor=pool, path="s.json")
    assert (found.trials, found.table()) == (serial.trials, serial.table())
    assert model.calls == 1 + 8 + len(found.spares) > 9
    resumed = sx.search_widths(Model(interrupt=1), 0.01, trials=8, path="s.json")
    assert resumed.spares == found.spares


def table_of(out, *options):
    write_table("t.npz")
    words = "sweep t.npz --epochs 1 --calibration-epochs 0 --device numpy --values 8 9 10 --out"
    # NumPy's sums depend on the threads of its BLAS, of which Dask gives its workers one.
    output_of("-m", "symfx", *words.split(), out, *options, cwd=".", OPENBLAS_NUM_THREADS=1)
    results = {x.parent.name: json.loads(x.read_text()) for x in Path(out).glob("*/result.json")}
    hashes = {name: result["state_sha256"] for name, result in results.items()}
    return Path(out, "sweep-bits.md").read_text(), hashes


@pytest.mark.slow
def test_a_sweep_on_a_cluster_that_loses_a_worker_gives_the_serial_table(tmp_path):
    distributed = pytest.importorskip("distributed")
    options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with distributed.LocalCluster(**options) as cluster:
        lost = []

        def kill_a_busy_worker():
            deadline = time.monotonic() + 300
            while not list(tmp_path.glob("cluster/*/result.json")) and time.monotonic() < deadline:
                time.sleep(0.05)
            busy = [x.name for x in cluster.scheduler.workers.values() if x.processing]
            lost.append(cluster.workers[busy[0]].pid)
            os.kill(lost[0], signal.SIGKILL)

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        found = table_of("cluster", "--cluster", cluster.scheduler_address)
        killer.join()
        assert lost and lost[0] not in [worker.pid for worker in cluster.workers.values()]
    assert found == table_of("serial", "--workers", "1") and len(set(found[1].values())) == 4


@pytest.mark.slow
def test_the_commands_search_on_local_processes(capsys):
    def best(count):
        words = "search t.npz --epochs 1 --calibration-epochs 0 --device numpy --trials 3 --json"
        assert main([*words.split(), "--tolerance", "1", "--out", count, "--workers", count]) == 0
        return json.loads(capsys.readouterr().out)

    write_table("t.npz")
    assert best("2") == best("1")
