import gzip
import json
import shutil

import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import output_of

from symfx.cli import main
from symfx.paper import mnist, training


def test_json_is_alone_on_standard_output_and_reproducible():
    def train(seed, **settings):
        arguments = f"train pi_mnist --format dfxp --epochs 4 --device cpu --json --seed {seed}"
        return json.loads(output_of("-m", "symfx", *arguments.split(), **settings))

    first, again, other = train(1), train(1, NUMBA_NUM_THREADS=1), train(2)
    assert first["state_sha256"] == again["state_sha256"] != other["state_sha256"]
    assert first["device"] == "cpu" and first["seconds"] > 0
    assert max(first["valid_error"], first["test_error"]) < 0.25


def test_the_command_says_that_it_uses_the_sample(capsys):
    assert main("train PI_MNIST --format float32 --epochs 1 --device numpy".split()) == 0
    assert "bundled sample" in capsys.readouterr().out


def test_the_schedule():
    rates, momenta = zip(*training.schedule(8), strict=True)
    assert_allclose(rates[:5], [0.05, 0.03875, 0.0275, 0.01625, 0.005])
    assert_allclose([rates[-1], *momenta[:3], momenta[-1]], [0.005, 0.5, 0.6, 0.7, 0.7])


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(mnist.SAMPLE, tmp_path / "mnist")


def test_plain_and_misnamed_files_read_the_same(folder):
    for path, name in [
        (folder / "train-images-idx3-ubyte.gz", "train-images.idx3-ubyte"),
        (folder / "t10k-labels-idx1-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
    ]:
        content = gzip.decompress(path.read_bytes())
        path.unlink()
        (folder / name).write_bytes(content)
    data = mnist.load(folder)
    assert_array_equal(data.images, mnist.load(mnist.SAMPLE).images)
    assert data.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.labels[data.test][:5].tolist() == [7, 2, 1, 0, 4]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: None, "has no train-labels"),
        (lambda data: gzip.compress(data)[:-40], "cannot read"),
        (lambda data: data[:-1], "is damaged"),
        (lambda data: b"<html>Not found</html>", "not an IDX file"),
        (lambda data: data[:-1] + b"\x0b", "label 11"),
        (lambda data: data[:4] + (5).to_bytes(4) + data[8:13], "has 5 labels"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(folder, damage, message, capsys):
    path = folder / "train-labels-idx1-ubyte.gz"
    content = damage(gzip.decompress(path.read_bytes()))
    path.unlink() if content is None else path.write_bytes(content)
    assert main(["train", "pi_mnist", "--data", str(folder)]) == 1
    error = capsys.readouterr().err
    assert message in error and "train-labels-idx1-ubyte" in error
