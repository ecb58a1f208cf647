"""`symfx train gpt`, `--recipe` and `symfx compare`, on NumPy with a short text."""

import json
import math
import sys
from pathlib import Path

import numpy as np
import pytest

from symfx.cli import main
from symfx.gpt.text import load_text
from symfx.gpt.training import TextRun

from tools.support import write_table

pytestmark = pytest.mark.filterwarnings("error::symfx.PrecisionWarning")
TEXT = "Ein Bär, zwei Bären; drei Äpfel für 5 €.\n" * 20


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.txt").write_text(TEXT, "utf-8")


@pytest.fixture
def command(capsys):
    def run(line):
        assert main([*line.split(), "--device", "numpy", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_a_gpt_learns_its_text_and_writes_its_results(command):
    result = command("train gpt --data t.txt --recipe nvfp4 --epochs 3 --batch 2 --out out")
    history = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
    assert history[0]["valid_loss"] == pytest.approx(math.log(len(set(TEXT))), abs=0.1)
    assert result["valid_loss"] == history[-1]["valid_loss"] < 1.5
    assert result == json.loads(Path("out/result.json").read_text())
    assert (
        Path("out/curves.png").exists()
        and "nvfp4(stochastic)" in Path("out/graph.html").read_text()
    )


def test_an_interrupted_run_ends_in_the_same_state(command, monkeypatch, capsys):
    line = "train gpt --data t.txt --recipe fp8_delayed --epochs 2 --batch 5"
    whole = command(line)
    with monkeypatch.context() as patch:
        epochs = TextRun.epochs
        patch.setattr(
            TextRun, "epochs", lambda run, _: epochs(run, lambda: run.progress.steps == 3)
        )
        assert main(f"{line} --checkpoint c.npz --device numpy".split()) == 130
    capsys.readouterr()
    resumed = command(f"{line} --checkpoint c.npz")
    assert resumed | {"seconds": 0} == whole | {"seconds": 0}
    assert main(f"{line} --seed 1 --checkpoint c.npz".split()) == 1
    assert "belongs to another run" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_text_is_the_same_however_it_was_saved(encoding):
    Path("saved.txt").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    text = load_text(Path("saved.txt"))
    assert "".join(text.alphabet[i] for i in (*text.train, *text.valid)) == TEXT


def test_the_default_text_comes_with_python():
    assert len(load_text(None).train) > 100_000


@pytest.mark.parametrize(
    ("task", "key"), [("gpt --data t.txt", "valid_loss"), ("t.npz", "valid_error")]
)
def test_compare_tabulates_recipes_beside_float32(task, key, command):
    write_table("t.npz")
    line = f"compare {task} --recipes mxfp4 --seeds 2 --epochs 1 --workers 1 --out out"
    trials = command(line)["trials"]
    assert [trial["seed"] for trial in trials] == [1234, 1234, 1235, 1235]
    alone = command(f"train {task} --recipe mxfp4 --epochs 1 --seed 1235")
    assert alone["state_sha256"] == trials[3]["state_sha256"] != trials[2]["state_sha256"]
    name, mean, *_ = Path("out/recipes.md").read_text().splitlines()[3].strip("| ").split("|")
    expected = np.mean([trial[key] for trial in trials[1::2]]) * (100 if "%" in mean else 1)
    assert name.strip() == "mxfp4" and float(mean.strip("% ")) == pytest.approx(expected, abs=0.006)
    assert Path("out/recipes.png").exists() and command(line)["trials"] == trials


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train gpt --recipe fp9", "the recipe's name must be one of"),
        ("train gpt --recipe fp8+H900", "after a + comes nearest, unrotated or an accumulator"),
        ("train gpt --recipe fp8+H100/x", "the length of a run"),
        (
            "train gpt --data t.txt --recipe fp8+A100",
            "forward: the tensor cores of the A100 cannot",
        ),
        ("train gpt --format dfxp", "gpt takes --recipe"),
        ("train gpt --bits 8", "--bits has no meaning in a recipe"),
        ("train mnist --recipe fp8 --format fp8", "contradict"),
        ("sweep gpt", "gpt has train and compare"),
        ("train gpt --data short.txt", "it has 2 characters"),
        ("train gpt --data t.npz", "it is not text"),
        ("train gpt --data t.txt --batch 99", "less than a batch of 99"),
    ],
)
def test_a_bad_line_ends_in_its_cause(line, message, capsys):
    Path("short.txt").write_text("ab")
    write_table("t.npz")
    with pytest.raises(SystemExit) as caught:
        sys.exit(main([*line.split(), "--device", "numpy"]))
    assert caught.value.code and message in capsys.readouterr().err
