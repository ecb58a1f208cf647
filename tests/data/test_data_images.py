"""MNIST, CIFAR-10 and SVHN in every published form, and what damage to them gives."""

import gzip
import io
import math
import os
import pickle
import shutil
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

from symfx.compat.pylearn2 import datasets as pylearn2
from symfx.data import SAMPLE, DataError, cifar, load, preprocess, published, store, svhn
from symfx.data.dataset import assemble

RANDOM = np.random.default_rng(0)
DIGITS = RANDOM.integers(0, 256, (70, 28, 28), "uint8")
DIGITS[:, 0, 0] = DIGITS[:, -1, -1] = 0
COLOURS = RANDOM.integers(0, 256, (70, 3, 32, 32), "uint8")
LABELS = RANDOM.integers(0, 10, 70, "uint8")
PARTS = {"train": slice(60), "test": slice(60, 70)}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SYMFX_CACHE_DIR", str(folder))
    return folder / "data"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def within(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def gzipped(files):
    return {f"{name}.gz": gzip.compress(content, 1) for name, content in files.items()}


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz", compresslevel=0) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]


def refusal(name, path):
    with pytest.raises(DataError) as caught:
        load(name, path)
    return str(caught.value)


def idx(images=DIGITS, dash="-"):
    files = {}
    for part, rows in zip(("train", "t10k"), PARTS.values(), strict=True):
        for kind, array in (("images", images[rows]), ("labels", LABELS[rows])):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            files[f"{part}-{kind}{dash}idx{array.ndim}-ubyte"] = header + array.tobytes()
    return files


def npz(**changes):
    arrays = {
        f"{k}_{p}": a[rows] for p, rows in PARTS.items() for k, a in (("x", DIGITS), ("y", LABELS))
    }
    np.savez(buffer := io.BytesIO(), **arrays | changes)
    return buffer.getvalue()


def python2(array):
    """The opcodes that Python 2 and NumPy 1 wrote for an array, whose bytes were a `str`."""
    shape = b"".join(b"J" + struct.pack("<i", size) for size in array.shape)
    return (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01(%bt"
        b"cnumpy\ndtype\nU\x02%bK\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89T%b%btb"
    ) % (shape, array.dtype.str[1:].encode(), struct.pack("<I", array.nbytes), array.tobytes())


def tutorial_pickle():
    pixels = DIGITS.reshape(70, 784).astype("float32") / 256
    splits = slice(50), slice(50, 60), slice(60, 70)
    pairs = (python2(pixels[s]) + python2(LABELS[s].astype("int64")) + b"\x86" for s in splits)
    return b"\x80\x02" + b"".join(pairs) + b"\x87."


def csv(rows, header=True, labels=True):
    table = [["label", *(f"pixel{i}" for i in range(784))]] * header
    table += np.c_[LABELS, DIGITS.reshape(70, -1)][rows].tolist()
    return "".join(",".join(map(str, row[not labels :])) + "\n" for row in table).encode()


def keras_pickle(protocol):
    return pickle.dumps([(DIGITS[rows], LABELS[rows]) for rows in PARTS.values()], protocol)


KAGGLE = idx(dash=".") | {f"{name}/{name}": content for name, content in idx().items()}
MNIST_FORMS = {
    "plain": idx(),
    "torchvision": within("MNIST/raw", idx() | gzipped(idx())),
    "unpacked by a browser": {f"{name}.gz": content for name, content in idx().items()},
    "kaggle": KAGGLE,
    "kaggle's zip": {"archive.zip": zipped(KAGGLE), "other-notes.zip": b"not ours"},
    "keras": {"datasets/mnist.npz": npz()},
    "python 2": gzipped({"mnist.pkl": tutorial_pickle()}),
    **{f"protocol {n}": {"mnist.pkl": keras_pickle(n)} for n in (2, 4, 5)},
    "csv": {f"fashion-mnist_{part}.csv": csv(rows) for part, rows in PARTS.items()},
    "bare csv, zipped": {
        f"mnist_{part}.csv.zip": zipped({f"mnist_{part}.csv": csv(rows, header=False)})
        for part, rows in PARTS.items()
    },
    "idx and shuffled csv": idx()
    | {"mnist_train.csv": csv(slice(69, 9, -1)), "mnist_test.csv": csv(slice(10))},
}


@pytest.mark.parametrize("form", MNIST_FORMS)
def test_every_form_of_mnist_gives_the_same_examples(form, tmp_path):
    folder = write(tmp_path / "a", MNIST_FORMS[form])
    data = load("mnist", folder)
    assert_array_equal(data.inputs, DIGITS[:, None], strict=True)
    assert_array_equal(data.labels, LABELS.astype("int32"), strict=True)
    assert data[2:7] == (range(50), range(50, 60), range(60, 70), 10, 255)
    assert data.digest == load("mnist", write(tmp_path / "b", idx())).digest
    assert load("mnist", folder / next(iter(MNIST_FORMS[form]))).digest == data.digest


def test_the_sample_starts_with_mnists_known_digits(monkeypatch):
    monkeypatch.chdir(SAMPLE)
    data = load("mnist", Path("t10k-images-idx3-ubyte.gz"))
    assert data.labels[:5].tolist() == [5, 0, 4, 1, 9]
    assert data.labels[data.test][:5].tolist() == [7, 2, 1, 0, 4]


def test_a_test_part_is_split_off_when_its_file_has_no_labels(tmp_path):
    files = {"train.csv": csv(slice(70)), "test.csv": csv(slice(9), labels=False)}
    data = load("mnist", write(tmp_path, files))
    assert (len(data.train), len(data.valid), len(data.test)) == (50, 10, 10)
    assert "set aside 10 training rows" in data.notes[-1]
    found = dict(zip(map(bytes, data.inputs), data.labels, strict=True))
    assert found == dict(zip(map(bytes, DIGITS), LABELS, strict=True))


def test_different_data_sets_are_named_rather_than_chosen_from(tmp_path):
    write(tmp_path, within("MNIST/raw", idx()) | within("FashionMNIST/raw", idx(255 - DIGITS)))
    message = refusal("mnist", tmp_path)
    assert str(tmp_path / "MNIST") in message and str(tmp_path / "FashionMNIST") in message
    first, second = (load("mnist", tmp_path / name) for name in ("MNIST", "FashionMNIST"))
    assert first.digest != second.digest
    write(tmp_path / "MNIST/raw", gzipped(idx(255 - DIGITS)))
    assert "train-images-idx3-ubyte.gz differ" in refusal("mnist", tmp_path / "MNIST")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: None, "has no train-labels"),
        (lambda data: b"", "is empty"),
        (lambda data: gzip.compress(data)[:-12], "cannot read"),
        (lambda data: flipped(gzip.compress(data, 0), 30), "CRC"),
        (lambda data: data[:-1], "is damaged"),
        (lambda data: data[:4] + b"\xff" * 4 + data[8:], "is damaged"),
        (lambda data: b"<html>Not found</html>", "not an IDX file"),
        (lambda data: data[:-1] + b"\x0b", "label 11"),
        (lambda data: data[:4] + (5).to_bytes(4) + data[8:13], "has 5 labels for 60 images"),
    ],
)
def test_a_bad_idx_file_is_named_with_its_cause(damage, message, tmp_path):
    files, name = idx(), "train-labels-idx1-ubyte"
    if (content := damage(files.pop(name))) is not None:
        files[name] = content
    found = refusal("mnist", write(tmp_path, files))
    assert message in found and name in found


def boastful_npy():
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**12, 28, 28)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


BAD_MNIST = [
    ("mnist.npz", npz()[:-100], "truncated"),
    ("mnist.npz", flipped(npz(), 999), "CRC"),
    ("mnist.npz", zipped({"x_train.npy": boastful_npy()}), "a header gives shape"),
    ("mnist.npz", zipped({}), "no array 'x_train'"),
    ("mnist.npz", npz(y_test=LABELS[60:].astype(object)), "Python objects"),
    ("mnist.npz", npz(x_test=DIGITS[60:] / 255), "not a whole number"),
    ("mnist.npz", npz(x_test=COLOURS[60:]), "shape (3, 32, 32)"),
    ("mnist.pkl", tutorial_pickle()[:-999], "damaged"),
    ("mnist.pkl", b"\x80\x02Nr\xff\xff\xff\x7f.", "damaged"),
    ("mnist.pkl", pickle.dumps(np.array([None])), "only numbers"),
    ("mnist.pkl", pickle.dumps({"a": 1}), "expected pairs"),
    ("mnist_train.csv", csv(slice(30))[:-99], "line 31, column"),
    (
        "mnist_train.csv",
        csv(slice(30))[:-2] + b"256",
        "line 31, column 785 ('pixel783') holds '256'",
    ),
    ("mnist_train.csv", csv(slice(30), labels=False), "no labels"),
    ("mnist_train.csv", csv(slice(3)), "too few"),
    ("mnist_train.csv", b"a,b\n1,2\n", "2 columns"),
    ("mnist.zip", zipped(idx())[:-99], "not a zip"),
    ("mnist.tar.gz", tarred(idx())[:-999], "cannot read"),
    ("mnist.tar.gz", flipped(tarred(idx()), 9999), "CRC"),
    ("notes.txt", b"hello", "found no MNIST"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD_MNIST, ids=range(len(BAD_MNIST)))
def test_a_bad_container_is_named_with_its_cause(name, content, message, tmp_path):
    found = refusal("mnist", write(tmp_path, {name: content}) / name)
    assert message in found and name in found


def test_a_missing_path_is_named(tmp_path):
    assert "absent: No such file" in refusal("svhn", tmp_path / "absent")


def test_a_pickle_cannot_call_anything(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert "mkdir" in refusal("mnist", write(tmp_path, {"mnist.pkl": pickle.dumps(Call())}))
    assert not (tmp_path / "made").exists()


def batches(python=False):
    files = {}
    for name, start in zip(cifar.BATCHES, range(0, 72, 12), strict=True):
        pixels, labels = COLOURS.reshape(70, -1)[start : start + 12], LABELS[start : start + 12]
        if python:
            listed = b"".join(b"K%c" % label for label in labels.tolist())
            files[name] = b"\x80\x02}(U\x04data%bU\x06labels](%beu." % (python2(pixels), listed)
        else:
            files[f"{name}.bin"] = np.c_[labels, pixels].tobytes()
    return files


@pytest.fixture
def unwhitened(monkeypatch):
    """Spares a test ZCA's eigenvectors, and lists the times that it would have run."""
    calls = []

    def identity(data):
        calls.append(data)
        yield data.inputs.reshape(len(data.labels), -1).astype("float32")

    forms, prepare, expected = published.KINDS["cifar10"]
    assert prepare is preprocess.whiten
    monkeypatch.setitem(published.KINDS, "cifar10", (forms, identity, expected))
    return calls


def test_every_form_of_cifar_gives_the_same_examples(tmp_path, unwhitened):
    binary, python = within("cifar-10-batches-bin", batches()), within("py", batches(python=True))
    forms = [
        binary,
        {"cifar-10-binary.tar.gz": tarred(binary)},
        python,
        {"cifar-10-python.tar.gz": tarred(python), **python},
    ]
    found = [load("cifar10", write(tmp_path / str(i), files)) for i, files in enumerate(forms)]
    for data in found:
        assert_array_equal(data.inputs, COLOURS.astype("float32"))
        assert_array_equal(data.labels, LABELS)
        assert data[2:7] == (range(54), range(54, 60), range(60, 70), 10, 1)
        assert data.digest == found[0].digest
    assert len(unwhitened) == 2  # an archive shares its cache entry with what it holds


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (batches() | {"data_batch_2.bin": bytes(3073 * 12 - 1)}, "data_batch_2.bin: it is damaged"),
        (batches() | {"data_batch_2.bin": bytes(3073 * 11)}, "data_batch_2.bin has 11 images"),
        (batches() | {"test_batch.bin": b"\x0a" * 3073}, "test_batch.bin: it holds the label 10"),
        (batches() | {"test_batch.bin": bytes(3074)}, "CIFAR-100"),
        (batches(True) | {"test_batch": pickle.dumps({b"fine_labels": []})}, "CIFAR-100"),
        ({"cifar-100-python.tar.gz": tarred({"cifar-100-python/train": b"x"})}, "is CIFAR-100"),
        ({"data_batch_1.bin": bytes(3073)}, "has no data_batch_2.bin"),
    ],
)
def test_bad_cifar_is_refused(files, message, tmp_path):
    assert message in refusal("cifar10", write(tmp_path, files))


def test_whitening_follows_its_formula():
    images = np.random.default_rng(1).integers(0, 256, (2500, 3, 3, 3), "uint8")
    images[:, 1] = images[:, 0] // 2 + images[:, 1] // 8
    found = np.concatenate(list(preprocess.whiten(assemble(images, np.zeros(2500), 200, 300))))
    rows = np.array([55 * (x - x.mean()) / (x.std() * 27**0.5) for x in images.reshape(2500, 27)])
    covariance = np.cov(rows[:2200].T, bias=True)
    matrix = np.linalg.inv(scipy.linalg.sqrtm(covariance + 0.1 * np.eye(27)))
    assert_allclose(found, (rows - rows[:2200].mean(axis=0)) @ matrix, atol=2e-5)


@pytest.mark.parametrize("damage", [lambda d: d[:-5], lambda d: b"", lambda d: flipped(d, 5000)])
def test_the_cache_is_used_and_a_damaged_entry_rebuilt(damage, tmp_path, cache, unwhitened):
    first = load("cifar10", write(tmp_path, batches()))
    first.inputs[:] = 0  # which must not reach the file
    assert_array_equal(load("cifar10", tmp_path).inputs, COLOURS)
    assert len(unwhitened) == 1
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    again = load("cifar10", tmp_path)
    assert_array_equal(again.inputs, COLOURS)
    assert again[2:] == first[2:] and len(unwhitened) == 2


def test_other_content_or_preprocessing_is_not_served_from_the_cache(
    tmp_path, unwhitened, monkeypatch
):
    first = load("cifar10", write(tmp_path, batches()))
    second = load("cifar10", write(tmp_path, {"test_batch.bin": bytes(30730)}))
    assert not second.inputs[60:].any()
    monkeypatch.setattr(store, "VERSION", -1)
    assert len({first.digest, second.digest, load("cifar10", tmp_path).digest}) == 3


def test_an_unwritable_cache_only_warns(tmp_path, cache, unwhitened):
    cache.write_text("a file where the folder should be")
    with pytest.warns(RuntimeWarning, match="SYMFX_CACHE_DIR"):
        data = load("cifar10", write(tmp_path, batches()))
    assert_array_equal(data.inputs, COLOURS.astype("float32"), strict=True)


def mat(images=COLOURS, labels=LABELS, compress=False, **changes):
    arrays = {"X": images.transpose(2, 3, 1, 0), "y": np.where(labels == 0, 10, labels)[:, None]}
    scipy.io.savemat(buffer := io.BytesIO(), arrays | changes, do_compression=compress)
    return buffer.getvalue()


def locally_normalised(image):
    x = image - image.mean()
    x = np.pad(x / np.sqrt((x**2).sum()), ((0, 0), (3, 3), (3, 3)))
    weights = {
        (i, j): math.exp(-((i - 3) ** 2 + (j - 3) ** 2) / 8) for i in range(7) for j in range(7)
    }

    def blur(a):
        total = sum(weight * a[:, i : i + 32, j : j + 32] for (i, j), weight in weights.items())
        return total / sum(weights.values())

    divisors = [np.maximum(d, max(d.mean(), 1e-4)) for d in np.sqrt(blur(x**2))]
    return (x[:, 3:-3, 3:-3] - blur(x)) / divisors


def test_svhn_is_split_by_class_and_normalised(tmp_path, cache):
    images, labels = COLOURS.copy(), np.arange(70) % 10
    images[69] = 200
    parts = {"train": slice(30), "extra": slice(30, 60), "test": slice(60, 70)}
    files = {f"{p}_32x32.mat": mat(images[s], labels[s], p == "extra") for p, s in parts.items()}
    data = load("svhn", write(tmp_path, files))
    assert data[2:5] == (range(40), range(40, 60), range(60, 70))
    assert not data.inputs[69].any()
    expected = np.array([locally_normalised(image) for image in images[:69]])
    origin = np.array([np.abs(expected - x).max(axis=(1, 2, 3)).argmin() for x in data.inputs[:69]])
    assert_allclose(data.inputs[:69], expected[origin], atol=1e-6)
    assert_array_equal(data.labels[:69], labels[origin])
    assert sorted(origin) == list(range(69)) and origin[60:].tolist() == list(range(60, 69))
    assert sorted(origin[data.valid] // 30 * 10 + labels[origin[data.valid]]) == list(range(20))
    assert origin[data.train].tolist() != sorted(origin[data.train])
    shutil.rmtree(cache)
    assert load("svhn", tmp_path / "test_32x32.mat").digest == data.digest


def test_pylearn2s_cifar(tmp_path, monkeypatch, unwhitened):
    write(tmp_path / "cifar10", batches())
    monkeypatch.setenv("PYLEARN2_DATA_PATH", str(tmp_path))
    rows = COLOURS.reshape(70, -1)
    part = pylearn2.CIFAR10("train", center=True, start=50, stop=60, axes=("c", 0, 1, "b"))
    assert_array_equal(part.X, rows[50:60] - 127.5)
    assert_array_equal(part.y, LABELS[50:60, None])
    assert_array_equal(part.get_topological_view(), COLOURS[50:60].transpose(1, 2, 3, 0) - 127.5)
    folder = "cifar10/pylearn2_gcn_whitened"
    test = pylearn2.ZCA_Dataset(
        *(pylearn2.load(f"{folder}/{x}.pkl") for x in ("test", "preprocessor"))
    )
    assert_array_equal(test.X, rows[60:])
    assert_array_equal(test.y, np.eye(10)[LABELS[60:]])
    assert len(unwhitened) == 1
    with pytest.raises(ValueError, match="from 0 to 61 of 60"):
        pylearn2.CIFAR10("train", start=0, stop=61)


def test_pylearn2s_svhn(tmp_path, monkeypatch, cache):
    labels = np.arange(70) % 10
    parts = {"train": slice(30), "extra": slice(30, 60), "test": slice(60, 70)}
    write(
        tmp_path / "SVHN", {f"{p}_32x32.mat": mat(COLOURS[s], labels[s]) for p, s in parts.items()}
    )
    monkeypatch.setenv("PYLEARN2_DATA_PATH", str(tmp_path))
    test = pylearn2.SVHN("test", scale=True)
    assert_allclose(test.X, COLOURS[60:].reshape(10, -1) / 255, 1e-6)
    assert_array_equal(test.y, np.eye(10))
    assert [len(pylearn2.SVHN(part).X) for part in ("splitted_train", "valid")] == [40, 20]


def test_large_svhn_files_give_the_papers_validation_set(monkeypatch):
    sizes = {"train_32x32.mat": 40_000, "extra_32x32.mat": 20_000, "test_32x32.mat": 10}
    monkeypatch.setattr(svhn, "_part", lambda size: (np.uint8(0), np.arange(size) % 10))
    data = svhn.FORMS[0].read(sizes)
    assert np.bincount(data.labels[data.valid]).tolist() == [600] * 10


BAD_SVHN = [
    (mat()[:-999], "truncated"),
    (mat(compress=True)[:9999], "truncated"),
    (flipped(mat(compress=True), 9999), "cannot read"),
    (flipped(mat(), 184), "X is damaged"),
    (flipped(mat(), 191), "larger than the file"),
    (b"<html>", "not a MATLAB file"),
    (mat().replace(b"\x01\x00\x01\x00y", b"\x01\x00\x01\x00z"), "no array 'y'"),
    (mat(X="text"), "not an array of real numbers"),
    (mat(X=COLOURS), "X has shape (70, 3, 32, 32)"),
    (mat(y=LABELS[:9]), "for 70 images"),
    (mat(y=np.full(70, 11)), "label 11"),
]


@pytest.mark.parametrize(("content", "message"), BAD_SVHN, ids=range(len(BAD_SVHN)))
def test_bad_svhn_is_refused(content, message, tmp_path, cache):
    found = refusal("svhn", write(tmp_path, {"train_32x32.mat": content, "test_32x32.mat": mat()}))
    assert message in found and "train_32x32.mat" in found
    assert not cache.exists()
