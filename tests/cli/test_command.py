"""The `symfx` command. Most tests train on a small table with NumPy, which compiles nothing."""

import itertools
import json
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose

from symfx.cli import arguments, main
from symfx.data import SAMPLE
from symfx.paper import protocol, training

from tools.pages import data_in
from tools.support import environment, output_of, write_table

pytestmark = pytest.mark.filterwarnings("error::symfx.PrecisionWarning")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table("t.npz")


@pytest.fixture
def command(capsys):
    def run(text):
        assert main([*text.split(), "--device", "numpy", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.slow
def test_json_is_alone_on_standard_output_and_reproducible():
    def train(seed, **settings):
        words = f"train pi_mnist --format dfxp --epochs 4 --device cpu --json --seed {seed}"
        return json.loads(output_of("-m", "symfx", *words.split(), **settings))

    first, again, other = train(1), train(1, NUMBA_NUM_THREADS=1), train(2)
    assert first["state_sha256"] == again["state_sha256"] != other["state_sha256"]
    assert first["device"] == "cpu" and first["seconds"] > 0
    assert max(first["valid_error"], first["test_error"]) < 0.3


def test_the_command_says_that_it_uses_the_sample(capsys):
    assert main("train PI_MNIST FLP --epochs 0 --device numpy".split()) == 0
    assert "bundled sample" in capsys.readouterr().out


def test_the_schedule():
    rates, momenta = zip(*itertools.islice(protocol.schedule(0.05, 8, 4), 8), strict=True)
    assert_allclose(rates[:5], [0.05, 0.03875, 0.0275, 0.01625, 0.005])
    assert_allclose([rates[-1], *momenta[:3], momenta[-1]], [0.005, 0.5, 0.6, 0.7, 0.7])


def test_blocks_are_shuffled_whole_with_the_short_one_last():
    order = protocol.shuffled_batches(range(47), 2, 5, seed=0, epoch=1)[:, 0] // 2
    assert sorted(order) == list(range(23)) != list(order)
    blocks = [set(order[start : start + 5] // 5) for start in range(0, 23, 5)]
    assert all(len(block) == 1 for block in blocks) and blocks[-1] == {4}


def test_the_original_form_leaves_out_the_sign():
    args = arguments.parse("train CIFAR10 DFXP -5 9 11 100 0.0001 2".split())
    widths = dict(initial_range=-5, bits=10, storage_bits=12)
    assert (args.task, args.format) == ("cifar10", "dfxp")
    assert args.chosen == widths | dict(interval=100, max_overflow=1e-4, calibration_epochs=2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train mnits", "is no task"),
        ("train mnist FXP 5 19", "takes 3 numbers"),
        ("train mnist FXP 5 19 19 --bits 8", "--bits contradicts"),
        ("train mnist --format float16 --bits 8", "--bits has no meaning in float16"),
        ("train mnist --max-overflow nan", "expected a number from 0 to 1"),
        ("train mnist --format fp7", "mxfp4"),
        ("train mnist --accumulator 16,round", "overflow must be one of"),
        ("train mnist --exact --accumulator 16", "contradict"),
        ("sweep mnist --bits 8", "use --values"),
        ("sweep mnist --values 8,1", "from 2 to 32"),
    ],
)
def test_bad_options_are_named(words, message, capsys):
    with pytest.raises(SystemExit):
        main(words.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train svhn", "symfx data svhn"),
        ("train absent.csv", "absent.csv: No such file"),
        (f"train cifar10 --data {SAMPLE}", "found no CIFAR-10"),
        ("train t.npz --checkpoint t.npz", "not a symfx checkpoint"),
        ("train t.npz --checkpoint absent/c.npz --device numpy", "absent/c.npz: No such file"),
        ("train t.npz HFLP --accumulator 16 --device numpy", "is not fixed point"),
        ("train t.npz HFLP --rate 1e9 --device numpy", "diverged in epoch 1/40, at step"),
    ],
)
def test_failures_are_named(words, message, capsys):
    assert main(words.split()) == 1
    assert message in capsys.readouterr().err


def test_the_last_lines_are_few_unless_the_report_is_asked_for(capsys):
    assert main("train t.npz --epochs 1 --device numpy".split()) == 0
    ending = capsys.readouterr().out.split("\n\n")[-1].splitlines()
    assert [line.split()[0] for line in ending[:2]] == ["Trained", "Test"] and len(ending) == 4
    assert main("train t.npz --epochs 1 --device numpy --report".split()) == 0
    assert "W1.weight.grad" in capsys.readouterr().out


def test_the_last_lines_name_a_site_that_underflows(capsys):
    words = "train t.npz FXP 5 7 7 --epochs 1 --device numpy --out o"
    assert main(words.split()) == 0
    assert "The last sample shows much underflow at " in capsys.readouterr().out


def test_the_folder_holds_one_run_whole(command, tmp_path):
    page = tmp_path / "o/graph.html"

    def sampled():
        return [step for step, _ in data_in(page.read_text())["curves"][0]["peak"]]

    command("train t.npz --epochs 2 --checkpoint c.npz --out o")
    first, steps = page.read_text(), sampled()
    command("train t.npz --epochs 2 --checkpoint c.npz --out o")
    assert page.read_text() == first
    command("train t.npz --epochs 3 --checkpoint c.npz --out o")
    assert len(steps) == 2 and len(sampled()) == 3 and sampled()[:2] == steps

    assert main("train t.npz HFLP --rate 1e9 --device numpy --out o".split()) == 1
    assert not (tmp_path / "o/result.json").exists()
    assert "The first NaN or infinity" in page.read_text()


def test_a_table_is_learned_and_its_results_are_written(command, tmp_path):
    result = command("train t.npz --epochs 5 --out o")
    epochs = [json.loads(line) for line in (tmp_path / "o/metrics.jsonl").read_text().splitlines()]
    assert [epoch["epoch"] for epoch in epochs] == list(range(6))
    assert result["valid_error"] == min(epoch["valid_error"] for epoch in epochs)
    assert result["test_error"] < 0.2 and "W1.weight" in epochs[-1]["ranges"]
    assert "W1.weight.grad" in (tmp_path / "o/graph.html").read_text()
    for name in ("curves", "ranges"):
        assert (tmp_path / f"o/{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "options",
    ["mxfp4 --rounding stochastic", "fp8", "ternary"]
    + [pytest.param("bfloat16 --accumulator float16", marks=pytest.mark.thorough)]
    + [pytest.param("dfxp --placement operands --accumulator 24", marks=pytest.mark.slow)],
)
def test_formats_by_name_learn(options, command):
    assert command(f"train t.npz --epochs 4 --format {options}")["test_error"] < 0.3


def test_a_search_confirms_its_best(command, tmp_path):
    result = command(
        "search t.npz --epochs 1 --calibration-epochs 0 --tolerance 1 --trials 2 --out o --workers 1"
    )
    assert result["best"]["widths"]["weights"] == 9 and result["share_of_10_bits"] == 0.81
    assert result["seed"] == 1235 and 0 <= result["test_error"] <= 1
    assert sorted(path.suffix for path in (tmp_path / "o").iterdir()) == [".json", ".md", ".png"]


def test_streaming_changes_nothing(command):
    whole, streamed = (
        command(f"train t.npz FLP --epochs 2 {x}") for x in ("", "--data-memory 0.0003")
    )
    assert whole["state_sha256"] == streamed["state_sha256"]


@pytest.mark.slow
def test_ctrl_c_leaves_a_checkpoint_at_any_step(command, monkeypatch, capsys):
    words = "train t.npz --epochs 2 --calibration-epochs 1"
    expected, steps, rows = command(words), itertools.count(1), training.Feed.rows

    def interrupting(feed, batches):
        for batch in rows(feed, batches):
            if next(steps) % 7 == 0:
                signal.raise_signal(signal.SIGINT)
            yield batch

    with monkeypatch.context() as patch:
        patch.setattr(training.Feed, "rows", interrupting)
        for _ in range(5):
            assert main(f"{words} --device numpy --checkpoint c.npz".split()) == 130
    assert "resumes from c.npz" in capsys.readouterr().err
    assert command(f"{words} --checkpoint c.npz") | {"seconds": 0} == expected | {"seconds": 0}
    assert main(f"{words} --checkpoint c.npz --seed 1".split()) == 1
    assert "it has seed 1234, and this one has 1" in capsys.readouterr().err


def test_a_run_resumes_from_a_checkpoint_of_version_1(command, monkeypatch, capsys):
    """One that the release wrote takes megabytes, so this one loses what version 2 has added."""
    words = "train t.npz --epochs 1 --calibration-epochs 0"
    rows = training.Feed.rows

    def interrupting(feed, batches):
        for batch in rows(feed, batches):
            yield batch
            signal.raise_signal(signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(training.Feed, "rows", interrupting)
        assert main(f"{words} --device numpy --checkpoint c.npz".split()) == 130
    assert "resumes from c.npz" in capsys.readouterr().err
    with np.load("c.npz") as saved:
        arrays = dict(saved)
    manifest = json.loads(arrays["@manifest"].tobytes()) | {"version": 1}
    del manifest["anchors"]
    for entry in manifest["arrays"].values():
        del entry["buffer"]
    np.savez("c.npz", **arrays | {"@manifest": np.frombuffer(json.dumps(manifest).encode(), "u1")})
    assert command(f"{words} --checkpoint c.npz")["state_sha256"] == command(words)["state_sha256"]


@pytest.mark.slow
def test_a_killed_run_ends_in_the_same_state(command, tmp_path):
    words, rng = "train t.npz --epochs 6", random.Random(0)
    line = [sys.executable, "-m", "symfx", *f"{words} --device numpy --checkpoint c.npz".split()]
    for _ in range(3):
        with subprocess.Popen(line, stdout=subprocess.PIPE, env=environment()) as process:
            next(text for text in process.stdout if text.startswith(b"epoch"))
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
    resumed = command(f"{words} --checkpoint c.npz")
    assert resumed["state_sha256"] == command(words)["state_sha256"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.npz", "t.npz"]


@pytest.mark.slow
def test_reproduce_survives_a_format_that_diverges(command, tmp_path):
    trials = command("reproduce t.npz --epochs 1 --calibration-epochs 0 --rate 1e6 --out o")[
        "trials"
    ]
    assert [trial["format"] for trial in trials] == ["float32", "float16", "fixed", "dfxp"]
    assert "diverged" in trials[1] and "diverged" not in trials[2]
    assert "| Fixed point " in (tmp_path / "o/table.md").read_text()


def test_a_sweep_trains_only_what_is_new(command, monkeypatch, tmp_path):
    words = "sweep t.npz --epochs 1 --calibration-epochs 0 --out o --workers 1 --values"
    first, started, epochs = command(f"{words} 4"), [], training.Run.epochs
    monkeypatch.setattr(training.Run, "epochs", lambda *a: started.append(a[0]) or epochs(*a))
    second = command(f"{words} 4,9")
    assert [(run.settings.bits, run.settings.storage_bits) for run in started] == [(9, 11)]
    assert second["trials"][0] == first["trials"][0]
    assert (tmp_path / "o/sweep-bits.png").exists()


@pytest.mark.thorough
def test_exact_runs_agree_on_any_threads_and_tile():
    def state(**settings):
        words = "train t.npz --exact --epochs 1 --calibration-epochs 0 --device cpu --json"
        return json.loads(output_of("-m", "symfx", *words.split(), cwd=".", **settings))

    plain = state(NUMBA_NUM_THREADS=1, NUMBA_CPU_NAME="generic")
    assert state(NUMBA_NUM_THREADS=2)["state_sha256"] == plain["state_sha256"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train t.npz --out ~no_such_user/x", "the home folder"),
        ("train ~no_such_user/t.csv", "the home folder"),
        (f"train {'x' * 300}", "File name too long"),
        ("train t.npz --data-memory 1e308", "--data-memory: expected a number from 0 to"),
        ("search t.npz --format fixed --epochs 0 --trials 1", "--epochs of at least 1"),
        ("train t.npz --separator ab", "expected one character"),
        ("train t.npz --header 0", "expected yes, no or"),
        ("train t.npz --header no", "are for text"),
        ("train mnist --missing drop", "--missing is for your own table"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_line_ends_in_its_cause(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_table("t.npz")
    with pytest.raises(SystemExit) as caught:
        sys.exit(main([*line.split(), "--device", "numpy"]))
    assert caught.value.code and message in capsys.readouterr().err


def test_an_unforeseen_error_gives_no_traceback(monkeypatch, capsys):
    monkeypatch.setattr("symfx.cli.commands.download", lambda *_: 1 // 0)
    assert main(["data", "mnist"]) == 1
    assert "unexpected error: ZeroDivisionError" in capsys.readouterr().err


def test_the_options_for_a_table_reach_its_reader(tmp_path, capsys):
    rows = "".join(f"{i % 5 or 'NA'}^{i}.5^{['Bb', 'bb'][i % 2]}\n" for i in range(60))
    (tmp_path / "t.csv").write_text(rows)
    options = "--separator ^ --header no --missing drop --verbatim --epochs 0 --format float32"
    assert main(["train", str(tmp_path / "t.csv"), *options.split(), "--device", "numpy"]) == 0
    printed = capsys.readouterr().out
    assert "dropped 12 of 60 rows" in printed and "2 classes: Bb, bb" in printed
