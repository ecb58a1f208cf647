"""Downloading the published files."""

from __future__ import annotations

import gzip
import hashlib
import http.client
import os
import time
import urllib.error
import urllib.request
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
from tqdm import tqdm

from symfx.data.dataset import DataError
from symfx.util.files import atomic

TIMEOUT = 30.0
PAUSES = (1.0, 2.0, 4.0, 8.0)  # in seconds, before each further attempt


class Source(NamedTuple):
    mirrors: tuple[str, ...]
    sums: dict[str, str]  # by file name
    algorithm: str = "md5"  # what the makers publish
    unpacked: bool = False  # whether the sums are of what gunzip gives, so that any gzip passes


SOURCES = {
    "mnist": Source(
        (
            "https://ossci-datasets.s3.amazonaws.com/mnist/",
            "https://storage.googleapis.com/cvdf-datasets/mnist/",
        ),
        {
            "train-images-idx3-ubyte.gz": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "train-labels-idx1-ubyte.gz": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "t10k-images-idx3-ubyte.gz": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "t10k-labels-idx1-ubyte.gz": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        },
        "sha256",
        unpacked=True,
    ),
    "fashion-mnist": Source(
        (
            "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        ),
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": Source(
        ("https://www.cs.toronto.edu/~kriz/",),
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
    ),
    "svhn": Source(
        ("http://ufldl.stanford.edu/housenumbers/",),
        {
            "train_32x32.mat": "e26dedcc434d2e4c54c9b2d4a06d8373",
            "test_32x32.mat": "eb5a983be6a315427106f1b164d9cef3",
            "extra_32x32.mat": "a93ce644f1a588dc4d68dda5feec44a7",
        },
    ),
}


def default_folder(name: str) -> Path:
    """Under SYMFX_DATA_DIR, or else the platform's folder for a user's data."""
    chosen = os.environ.get("SYMFX_DATA_DIR")
    return (Path(chosen).expanduser() if chosen else platformdirs.user_data_path("symfx")) / name


def _checksum(path: Path, source: Source) -> str:
    digest = hashlib.new(source.algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        packed = source.unpacked and file.peek(2)[:2] == b"\x1f\x8b"
        stream = gzip.GzipFile(fileobj=file) if packed else file
        try:
            while piece := stream.read(1 << 20):
                digest.update(piece)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            return "that of a damaged gzip file"
    return digest.hexdigest()


def _request(url: str, start: int, progress: tqdm[Any]) -> Iterator[bytes]:
    """The bytes from `start` on, whether or not the server can resume."""
    headers = {"User-Agent": "symfx", **({"Range": f"bytes={start}-"} if start else {})}
    with urllib.request.urlopen(
        urllib.request.Request(url, headers=headers), timeout=TIMEOUT
    ) as reply:
        at = start if reply.status == 206 else 0
        length = reply.headers.get("Content-Length", "")
        progress.total = at + int(length) if length.isdecimal() else None
        while piece := reply.read1(1 << 16):
            yield piece[max(0, start - at) :]
            at += len(piece)
        if at < (progress.total or 0):
            raise ConnectionError(f"the connection closed after {at} of {progress.total} bytes")


def _pieces(url: str, name: str) -> Iterator[bytes]:
    """Only attempts that get no further count as failures, so a poor line finishes in the end."""
    done = failures = 0
    with tqdm(desc=name, unit="B", unit_scale=True, disable=None) as progress:
        while True:
            try:
                for piece in _request(url, done, progress):
                    yield piece
                    done, failures = done + len(piece), 0 if piece else failures
                    progress.update(len(piece))
                return
            except (OSError, http.client.HTTPException, ValueError) as error:
                code = error.code if isinstance(error, urllib.error.HTTPError) else 500
                final = code < 500 and code not in (408, 429)
                if (
                    final
                    or isinstance(error, ValueError | http.client.InvalidURL)
                    or failures == len(PAUSES)
                ):
                    cause = error.reason if type(error) is urllib.error.URLError else error
                    raise DataError(f"cannot download {url}: {cause}") from None
                time.sleep(PAUSES[failures])
                failures += 1


def _fetch(url: str, target: Path, source: Source) -> None:
    with atomic(target) as file:
        file.writelines(_pieces(url, target.name))
        file.flush()
        found, expected = _checksum(Path(file.name), source), source.sums[target.name]
        if found != expected:
            raise DataError(
                f"{url} has the wrong checksum: its {source.algorithm} is {found}, not {expected}"
            )


def download(name: str, folder: Path | None = None, mirror: str | None = None) -> Path:
    """Fetch those files of a data set that `folder` lacks, or has wrong, and return the folder.

    `mirror` is the URL of a folder with the published files, and replaces the usual places.
    """
    if name not in SOURCES:
        raise DataError(f"there is no data set {name!r}; choose from {', '.join(SOURCES)}")
    if mirror is not None and not mirror.lower().startswith(("http://", "https://", "file://")):
        raise DataError(f"the mirror {mirror!r} must start with http://, https:// or file://")
    source, folder = SOURCES[name], folder or default_folder(name)
    created = [place for place in (folder, *folder.parents) if not os.path.exists(place)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, expected in source.sums.items():
            if (folder / file).is_file():
                if _checksum(folder / file, source) == expected:
                    continue
                # MNIST and Fashion-MNIST share their file names.
                for other, known in SOURCES.items():
                    if file in known.sums and _checksum(folder / file, known) == known.sums[file]:
                        raise DataError(
                            f"{folder / file} is part of {other}; choose another folder"
                        )
            failures = []
            for base in (mirror,) if mirror else source.mirrors:
                try:
                    _fetch(f"{base.rstrip('/')}/{file}", folder / file, source)
                    break
                except DataError as error:
                    failures.append(str(error))
            else:
                raise DataError("; ".join(failures))
    except OSError as error:
        raise DataError(f"cannot write to {error.filename or folder}: {error.strerror}") from None
    finally:
        for place in created:  # an empty folder would pass for a downloaded data set
            with suppress(OSError):
                place.rmdir()
    return folder
