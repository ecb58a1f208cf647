"""Data parallelism, under a real mpiexec."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

import symfx as sx
import symfx.tensor as T
from symfx.cli import main
from symfx.compile.checkpoint import read_extra

from tools.support import TOOLS, environment, python, vgpu, write_table

# Open MPI refuses more ranks than cores, and root. Its ranks spin while they wait.
OPEN_MPI = dict(
    OMPI_MCA_rmaps_base_oversubscribe=1,
    PRTE_MCA_rmaps_default_mapping_policy=":oversubscribe",
    OMPI_MCA_mpi_yield_when_idle=1,
    OMPI_ALLOW_RUN_AS_ROOT=1,
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1,
)
CASES = TOOLS / "mpi_cases.py"
TRAIN = "train t.npz --exact --batch 7 --calibration-epochs 0 --device numpy --json".split()


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table("t.npz")


@contextmanager
def job(ranks, *args, before=()):
    if not (shutil.which("mpiexec") and importlib.util.find_spec("mpi4py")):
        pytest.skip("needs mpiexec and mpi4py")
    line = [*before, "mpiexec", "-n", str(ranks), sys.executable, *args]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    with subprocess.Popen(line, env=environment(**OPEN_MPI), **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def finished(ranks, *args, succeeds=True, **options):
    with job(ranks, *args, **options) as process:
        out, errors = process.communicate(timeout=1800)
    assert (process.returncode == 0) == succeeds, out + errors
    return out if succeeds else errors


@pytest.mark.parametrize(
    ("ranks", "device", "cases"),
    [
        (3, "numpy", "floats givens_and_copies failures"),
        pytest.param(2, "cpu", "exact_sums givens_and_copies failures", marks=pytest.mark.slow),
        pytest.param(2, "numpy", "recipes random_graphs", marks=pytest.mark.slow),
        pytest.param(3, "cpu", "exact_models floats random_graphs", marks=pytest.mark.thorough),
    ],
)
def test_a_divided_function_means_the_same(ranks, device, cases):
    assert finished(ranks, CASES, device, *cases.split()) == "passed\n"


@pytest.mark.thorough
def test_ranks_on_cuda():
    assert finished(2, CASES, "cuda", "exact_sums", "failures", before=vgpu()) == "passed\n"


@pytest.mark.thorough
def test_the_papers_network_has_one_hash_on_any_number_of_ranks():
    words = "-m symfx train pi_mnist --format dfxp --exact --epochs 1 --device cpu --json".split()
    alone = json.loads(python(*words).stdout)
    for ranks in (2, 3, 4):
        result = json.loads(finished(ranks, *words))
        assert (result["ranks"], result["state_sha256"]) == (ranks, alone["state_sha256"])


def children_of(process):
    """With their own, as MPICH puts a proxy in between."""
    psutil = pytest.importorskip("psutil")
    return [
        x for x in psutil.Process(process.pid).children(recursive=True) if "symfx" in x.cmdline()
    ]


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_fewer_ranks_resume_it(capsys):
    words = [*TRAIN, "--epochs", "12"]
    with job(3, "-m", "symfx", *words, "--checkpoint", "c.npz") as process:
        next(line for line in process.stderr if line.startswith("epoch  1"))
        ranks = children_of(process)
        os.kill(ranks[-1].pid, signal.SIGKILL)
        assert process.wait(60) != 0
    time.sleep(0.5)
    assert [x for x in ranks if x.is_running() and x.status() != "zombie"] == []
    assert 1 < len(read_extra("c.npz")["progress"]["history"]) < 13
    resumed = json.loads(finished(2, "-m", "symfx", *words, "--checkpoint", "c.npz", "--out", "o"))
    assert main(words) == 0
    alone = json.loads(capsys.readouterr().out)
    assert resumed | {"seconds": 0, "ranks": 1} == alone | {"seconds": 0}
    assert resumed["ranks"] == 2 and os.path.exists("o/graph.html")


@pytest.mark.slow
def test_an_error_on_one_rank_ends_the_job():
    errors = finished(2, "-m", "symfx", *TRAIN, "--checkpoint", "absent/c.npz", succeeds=False)
    assert errors.count("symfx: error: absent/c.npz: No such file") == 1
    program = """
import symfx as sx, symfx.tensor as T
from mpi4py import MPI
x = T.vector()
sx.function([x], x.sum(), parallel=[x], device="numpy")([1, 2] * (1 // MPI.COMM_WORLD.rank))
"""
    assert "ZeroDivisionError" in finished(2, "-c", program, succeeds=False)


def test_alone_the_keyword_changes_nothing_and_is_checked():
    x, y = T.vector("x"), T.vector("y")
    assert sx.function([x], x.sum(), parallel=[x], device="numpy")([1, 2]) == 3
    for parallel, message in (([y], "no input"), ({x: 1}, "cannot divide axis 1 of x")):
        with pytest.raises(ValueError, match=message):
            sx.function([x], x.sum(), parallel=parallel)
    with pytest.raises(TypeError, match="must be a list"):
        sx.function([x], x.sum(), parallel=True)


def test_a_rank_without_mpi4py_does_not_train_alone():
    program = "import sys, symfx.cli as c; sys.modules['mpi4py'] = None; sys.exit(c.main())"
    result = python("-c", program, *TRAIN, cwd=".", PMI_RANK=0, PMI_SIZE=2)
    assert result.returncode == 1 and "pip install 'symfx[mpi]'" in result.stderr
    alone = python("-c", program, *TRAIN, "--epochs", "0", cwd=".", PMI_RANK=0, PMI_SIZE=1)
    assert json.loads(alone.stdout)["ranks"] == 1


@pytest.mark.slow
def test_the_ranks_of_a_machine_take_its_gpus_in_turn():
    program = """
from symfx.codegen.cuda import device
real = device.api
def api(name, *args):
    if name == "cuDevicePrimaryCtxRetain":
        raise SystemExit(*args)
    return 4 if name == "cuDeviceGetCount" else real(name, *args)
device.api = api
device.get_device()
"""
    own = environment(OMPI_COMM_WORLD_RANK=14, OMPI_COMM_WORLD_LOCAL_RANK=6)
    assert subprocess.run([*vgpu(), sys.executable, "-c", program], env=own).returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize("status", ["3", "'no data'"])
def test_a_failing_exit_on_one_rank_ends_the_job(status):
    program = f"""
import sys, symfx as sx, symfx.tensor as T
from mpi4py import MPI
if MPI.COMM_WORLD.rank:
    sys.exit({status})
x = T.vector()
sx.function([x], x.sum(), parallel=[x], device="numpy")([1, 2])
"""
    with job(2, "-c", program) as process:
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 3 if status == "3" else "no data" in errors and process.returncode


@pytest.mark.slow
def test_an_exit_that_succeeds_or_is_caught_ends_no_job():
    program = """
import sys, time, symfx
from mpi4py import MPI
try:
    sys.exit(1)
except SystemExit as exit:
    assert exit.code == 1
if MPI.COMM_WORLD.rank:
    sys.exit(0)
time.sleep(1)
print("done")
"""
    assert finished(2, "-c", program) == "done\n"


@pytest.mark.slow
def test_imported_pytorch_models_are_divided():
    pytest.importorskip("transformers")
    program = """
from tools.torch_models import *
for name in ("gpt2", "resnet"):
    torch.manual_seed(0)
    make, batch = MODELS[name]
    module, arguments = make(), batch(4)
    m = symfx.torch.to_graph(module, **arguments)
    gradients = sx.grad(m.outputs.loss, m.trainable)
    step = sx.function(m.inputs, gradients, m.updates, parallel=m.inputs, device="numpy")
    found = step(*arguments.values())
    for pair in zip(found, torch.autograd.grad(module(**arguments).loss, module.parameters())):
        close(*pair)
    assert "Exchange" in sx.dprint(step, "partition", file="str")
print("passed")
"""
    assert finished(2, "-c", program).count("passed") == 2
