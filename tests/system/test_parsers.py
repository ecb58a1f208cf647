"""Each parser, on mutations of good input and on input that lies about its size.

It reads it, or refuses it with its own error, and allocates little either way.
"""

import contextlib
import gzip
import io
import os
import pickle
import random
import shutil
import struct
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
import scipy.io

import symfx as sx
from symfx import data
from symfx.cli import arguments
from symfx.data import arrays, matlab, streams
from symfx.search import Search

from tools.models import network
from tools.support import SAMPLES

ROUNDS = int(os.environ.get("SYMFX_FUZZ_ROUNDS", 80))
ERRORS = (data.DataError, sx.CheckpointError)
NUMBERS = np.arange(48, dtype="uint8").reshape(12, 2, 2)
IDX = struct.pack(">4I", 0x803, *NUMBERS.shape) + NUMBERS.tobytes()
CSV = "a;b;label\n" + "".join(f'{i},5;"{i % 5}";{"xy"[i % 2]}\n' for i in range(12))
WORDS = [
    b"\xff\xff\xff\x7f",
    b"\x7f\xff\xff\xff",
    b"\xff" * 8,
    b"\0" * 4,
    b"9" * 12,
    b"1e999",
    b'"',
]
WORDS += [b"-1", b"null", b"[]", b"{}", b"NaN", b"\n", b","]


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def unzipped(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def tarred(content, claimed=None):
    member = tarfile.TarInfo("inner")
    member.size = claimed or len(content)
    return member.tobuf() + content.ljust(2048, b"\0")


def sample(name):
    return (SAMPLES / name).read_bytes()


def read_idx(path):
    return arrays.read_idx(streams.File(path), 3)


def read_members(path):
    return list(streams.members(path, lambda name: True))


def read_search(path):
    Search(0.01, sx.DynamicFixed, {}, path).resume(16)


NPZ = written(lambda file: np.savez(file, x=NUMBERS, y=np.arange(12) % 2))
MAT = written(lambda file: scipy.io.savemat(file, {"X": NUMBERS}))
PACKED_MAT = written(lambda file: scipy.io.savemat(file, {"X": NUMBERS}, do_compression=True))
TRAIN = network()[0]
PARSERS = {
    "a.idx": (IDX, read_idx),
    "a.gz": (gzip.compress(IDX, mtime=0), read_idx),
    "a.npz": (NPZ, data.load_table),
    "a.csv": (CSV.encode(), data.load_table),
    "a.pkl": (pickle.dumps({"x": NUMBERS}, 2), lambda path: arrays.read_pickle(streams.File(path))),
    "a.mat": (MAT, lambda path: matlab.read_mat(streams.File(path), "X")),
    "b.mat": (PACKED_MAT, lambda path: matlab.read_mat(streams.File(path), "X")),
    "a.zip": (zipped({"inner": IDX}), read_members),
    "a.tar": (tarred(IDX), read_members),
    "run.npz": (sample("checkpoint-v1.npz"), lambda path: sx.load(path, TRAIN)),
    "search.json": (sample("search-v1.json"), read_search),
    "sweep.json": (sample("sweep-v1.json"), lambda path: sx.sweep(abs, [], 1, path)),
}


def mutated(content, rng):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(rng.choice([min(200, len(content)), len(content)]) + 1)
        word = rng.choice([*WORDS, *(rng.randbytes(1) for _ in WORDS), b""])
        content = content[:at] + word + content[at + rng.choice([len(word)] * 5 + [0, 3, 10**6]) :]
    return content


@contextlib.contextmanager
def within_megabytes(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PARSERS)
def test_mutations_are_read_or_refused(name, tmp_path):
    (good, read), path, rng, refused = PARSERS[name], tmp_path / name, random.Random(name), 0
    path.write_bytes(good)
    read(path)
    for turn in range(ROUNDS):
        if name.endswith("npz") and turn % 2:  # behind the checksums
            members = unzipped(good)
            key = rng.choice([next(iter(members)), rng.choice(list(members))])
            path.write_bytes(zipped(members | {key: mutated(members[key], rng)}))
        else:
            path.write_bytes(mutated(good, rng))
        with within_megabytes(20):
            try:
                read(path)
            except ERRORS as error:
                assert name in str(error)
                refused += 1
    assert refused > ROUNDS / 10


def claiming(content, offset, size):
    """A zip file whose directory gives its first member another size: packed (20) or not (24)."""
    at = content.index(b"PK\x01\x02") + offset
    return content[:at] + struct.pack("<I", size) + content[at + 4 :]


def huge_array():
    header = dict(descr="<f8", fortran_order=False, shape=(10**6, 10**6))
    return written(lambda file: np.lib.format.write_array_header_1_0(file, header))


ZEROS = bytes(30 << 20)
LIES = [
    ("a.idx", lambda: struct.pack(">4I", 0x803, 2**31, 28, 28), "more than the file can hold"),
    ("a.gz", lambda: gzip.compress(IDX + ZEROS, 1), "more than 48 bytes"),
    ("a.npz", lambda: zipped({"x.npy": huge_array()}), "but 0 follow"),
    ("a.npz", lambda: claiming(NPZ, 20, 2**31), "claims more bytes than the file holds"),
    ("a.zip", lambda: claiming(zipped({"a": IDX}), 24, 2**31), "claims more bytes"),
    ("a.tar", lambda: tarred(IDX, 2**40), "over the limit of 17,179,869,184"),
    ("a.tar", lambda: tarred(IDX, 2**32), "unexpected end"),
    ("a.pkl", lambda: b"\x80\x04\x8e" + struct.pack("<Q", 2**33) + b"abc", "damaged"),
    ("a.mat", lambda: MAT[:132] + struct.pack("<I", 2**31) + MAT[136:], "truncated"),
    ("a.csv", lambda: b"1,2\n" * 900 + b"1," * 30_000, "is no table"),
    ("a.csv", lambda: (b"1.5," * 2000 + b"1\n") * 21 + b"1,2\n" * 10**4, "is no table"),
    ("run.npz", lambda: zipped(unzipped(PARSERS["run.npz"][0]) | {"W1.npy": ZEROS}), "the limit"),
    ("search.json", lambda: b"[" * 10**6, "nested too deeply"),
]


@pytest.mark.parametrize(("name", "make", "message"), LIES, ids=[f"{x[0]} {x[2]}" for x in LIES])
def test_a_false_size_is_refused_without_allocating_it(name, make, message, tmp_path):
    (tmp_path / name).write_bytes(make())
    with within_megabytes(8), pytest.raises(ERRORS, match=message):
        PARSERS[name][1](tmp_path / name)


@pytest.mark.parametrize("name", ["a.csv", "a.pkl", "a.npz", "sweep.json"])
def test_a_file_past_the_limit_is_not_read(name, tmp_path):
    with open(tmp_path / name, "wb") as file:
        file.truncate(17 << 30)  # sparse
    with within_megabytes(1), pytest.raises(ERRORS, match="over the limit"):
        PARSERS[name][1](tmp_path / name)
    shutil.rmtree(tmp_path)


def test_gzip_is_counted_before_much_of_it_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "TRUSTED", 1 << 20)
    (tmp_path / "a.gz").write_bytes(gzip.compress(ZEROS, 1))
    assert streams.File(tmp_path / "a.gz").read() == ZEROS
    with within_megabytes(8), pytest.raises(data.DataError, match="more than 20,971,520 bytes"):
        with streams.File(tmp_path / "a.gz").open() as stream:
            streams.read_all(stream, 20 << 20)


@pytest.mark.parametrize(
    "words",
    ["--format mxfp8_e5m2", "--accumulator 20,wrap", "--accumulator float8_e4m3", "DFXP 5 9 11"],
)
def test_mutated_format_names_are_read_or_refused(words, capsys):
    rng, refused = random.Random(words), 0
    for _ in range(ROUNDS):
        parts = words.split()
        i = rng.randrange(parts[0].startswith("--"), len(parts))
        odd = rng.choice(["", "", "٣", "²", "9" * 5000, "İ"])
        parts[i] = mutated(parts[i].encode(), rng).decode("utf-8", "surrogateescape") + odd
        try:
            arguments.parse(["train", "mnist", *parts])
        except SystemExit:
            refused += "error: " in capsys.readouterr().err
        with contextlib.suppress(ValueError):
            assert isinstance(sx.number_format(parts[i]), sx.Format)
    assert refused > ROUNDS / 2


@pytest.mark.parametrize("packed", [False, True])
def test_matlabs_arrays_are_read_as_scipy_wrote_them(packed, tmp_path):
    own = {f"x_{t}": NUMBERS[: len(t)].astype(t) for t in ("u1", "int16", "f4", "float64", "i8")}
    own["y"] = np.uint8([[7]])
    others = dict(text="abc", cell=np.array([1, "a"], object), record={"a": 1}, z=np.array([1j]))
    scipy.io.savemat(tmp_path / "a.mat", others | own, do_compression=packed)
    found = matlab.read_mat(file := streams.File(tmp_path / "a.mat"), *own)
    assert [(x.dtype, x.tolist()) for x in found] == [(x.dtype, x.tolist()) for x in own.values()]
    for name in others:
        with pytest.raises(data.DataError, match="not an array of real numbers"):
            matlab.read_mat(file, name)
