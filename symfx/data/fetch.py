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
from collections.abc import Iterator, Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs
from tqdm import tqdm

from symfx.data.dataset import DataError
from symfx.util.files import atomic

TIMEOUT = 30.0
"""The seconds for which a server may be silent."""

PAUSES = (1.0, 2.0, 4.0, 8.0)
"""The seconds to wait before each further attempt."""


class Source(NamedTuple):
    """Where the files of a data set are published, and their checksums."""

    mirrors: tuple[str, ...]
    """The URLs of folders that hold the files, in the order in which they are tried."""

    sums: dict[str, str]
    """The checksum of each file, by its name."""

    algorithm: str = "md5"
    """The hash function of the sums. MD5 is what the makers publish."""

    unpacked: bool = False
    """Whether the sums are of what gunzip gives, so that any gzip of the same bytes passes."""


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
"""The data sets that `download` can fetch, with their mirrors and checksums, by name."""


def default_folder(name: str) -> Path:
    """The folder in which a data set is kept unless another is given.

    It lies under SYMFX_DATA_DIR, or else in the platform's folder for a user's data.
    """
    if chosen := os.environ.get("SYMFX_DATA_DIR"):
        return Path(chosen).expanduser() / name
    return platformdirs.user_data_path("symfx") / name


def _checksum(path: Path, source: Source) -> str:
    """The checksum of a file, as `source` computes it; or, for a message, why it has none."""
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
    """Yield the bytes from `start` on, whether or not the server can resume."""
    headers = {"User-Agent": "symfx"}
    if start:
        headers["Range"] = f"bytes={start}-"
    request = urllib.request.Request(url, headers=headers)
    with urllib.request.urlopen(request, timeout=TIMEOUT) as reply:
        at = start if reply.status == HTTPStatus.PARTIAL_CONTENT else 0
        length = reply.headers.get("Content-Length", "")
        progress.total = at + int(length) if length.isdecimal() else None
        while piece := reply.read1(1 << 16):
            yield piece[max(0, start - at) :]
            at += len(piece)
        if at < (progress.total or 0):
            raise ConnectionError(f"the connection closed after {at} of {progress.total} bytes")


def _is_permanent(error: Exception) -> bool:
    """Whether another attempt would fail in the same way."""
    if isinstance(error, urllib.error.HTTPError):
        may_pass = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
        return error.code < HTTPStatus.INTERNAL_SERVER_ERROR and error.code not in may_pass
    return isinstance(error, ValueError | http.client.InvalidURL)


def _pieces(url: str, name: str) -> Iterator[bytes]:
    """Yield the bytes at a URL, and resume after a failure.

    Only attempts that get no further count as failures, so a poor line finishes in the end.
    """
    done = 0
    failures = 0
    with tqdm(desc=name, unit="B", unit_scale=True, disable=None) as progress:
        while True:
            try:
                for piece in _request(url, done, progress):
                    yield piece
                    done += len(piece)
                    if piece:
                        failures = 0
                    progress.update(len(piece))
                return
            except (OSError, http.client.HTTPException, ValueError) as error:
                if _is_permanent(error) or failures == len(PAUSES):
                    cause = error.reason if type(error) is urllib.error.URLError else error
                    raise DataError(f"cannot download {url}: {cause}") from None
                time.sleep(PAUSES[failures])
                failures += 1


def _fetch(url: str, target: Path, source: Source) -> None:
    """Download one file, and keep it only if its checksum is right."""
    with atomic(target) as file:
        file.writelines(_pieces(url, target.name))
        file.flush()
        found = _checksum(Path(file.name), source)
        expected = source.sums[target.name]
        if found != expected:
            raise DataError(
                f"{url} has the wrong checksum: its {source.algorithm} is {found}, not {expected}"
            )


def _fetch_from_any(mirrors: Sequence[str], target: Path, source: Source) -> None:
    """Download one file from the first mirror that has it right."""
    failures = []
    for mirror in mirrors:
        try:
            _fetch(f"{mirror.rstrip('/')}/{target.name}", target, source)
            return
        except DataError as error:
            failures.append(str(error))
    raise DataError("; ".join(failures))


def _check_replaceable(path: Path) -> None:
    """Refuse to overwrite a file of another data set. MNIST and Fashion-MNIST share their names."""
    for name, source in SOURCES.items():
        if path.name in source.sums and _checksum(path, source) == source.sums[path.name]:
            raise DataError(f"{path} is part of {name}; choose another folder")


def download(
    name: str, folder: str | os.PathLike[str] | None = None, mirror: str | None = None
) -> Path:
    """Fetch those files of a data set that `folder` lacks, or has wrong, and return the folder.

    `mirror` is the URL of a folder with the published files, and replaces the usual places.
    """
    if name not in SOURCES:
        raise DataError(f"there is no data set {name!r}; choose from {', '.join(SOURCES)}")
    if mirror is not None and not mirror.lower().startswith(("http://", "https://", "file://")):
        raise DataError(f"the mirror {mirror!r} must start with http://, https:// or file://")
    source = SOURCES[name]
    mirrors = (mirror,) if mirror else source.mirrors
    folder = Path(folder or default_folder(name))
    created = [place for place in (folder, *folder.parents) if not os.path.exists(place)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, expected in source.sums.items():
            target = folder / file
            if target.is_file():
                if _checksum(target, source) == expected:
                    continue
                _check_replaceable(target)
            _fetch_from_any(mirrors, target, source)
    except OSError as error:
        raise DataError(f"cannot write to {error.filename or folder}: {error.strerror}") from None
    finally:
        for place in created:  # An empty folder would pass for a downloaded data set.
            with suppress(OSError):
                place.rmdir()
    return folder
