"""The bytes of a user's files, which may be gzipped or lie in an archive, within limits."""

from __future__ import annotations

import gzip
import hashlib
import io
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from symfx.data.dataset import reading
from symfx.util.untrusted import DEFLATION, check_size, read_member

MOST_BYTES = 16 << 30
"""The limit on the unpacked size of one file. The largest published one has 1.6 GB."""

TRUSTED = 1 << 26
"""Gzip states no size, so what unpacks to more bytes than this is counted before it is kept."""

PIECE_BYTES = 1 << 20
GZIP_MAGIC = b"\x1f\x8b\x08"


def read_all(stream: IO[bytes], limit: int = MOST_BYTES) -> bytes:
    """Read the rest of a stream from `File.open`. More than `limit` bytes raise ValueError."""
    most_kept = TRUSTED if isinstance(stream, gzip.GzipFile) else limit
    start = stream.tell()
    content = io.BytesIO()
    size = 0
    while piece := stream.read(PIECE_BYTES):
        size += len(piece)
        if size > limit:
            cause = "the limit" if limit == MOST_BYTES else "what its header gives"
            raise ValueError(f"it has more than {limit:,} bytes, which is {cause}")
        if size <= most_kept:
            content.write(piece)
    if size <= most_kept:
        return content.getvalue()
    stream.seek(start)
    return stream.read(size)


class File(NamedTuple):
    """A file on disk, or a member of an archive."""

    path: Path
    """Where the file is. A member's path leads through its archive."""

    content: bytes | None = None
    """The bytes of a member, or None for a file on disk."""

    @property
    def size(self) -> int:
        """The number of bytes before any gzip is unpacked."""
        return self.path.stat().st_size if self.content is None else len(self.content)

    @property
    def most_bytes(self) -> int:
        """The most bytes that the file could give, if it is gzipped."""
        return min(MOST_BYTES, DEFLATION * self.size)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the file, unpacking any gzip. An error in the block becomes a `DataError`.

        Gzip is recognised by the content, since a browser may unpack a file and keep its name.
        """
        with reading(self.path), ExitStack() as stack:
            check_size("it", self.size, MOST_BYTES)
            raw = self.path.open("rb") if self.content is None else io.BytesIO(self.content)
            magic = stack.enter_context(raw).read(len(GZIP_MAGIC))
            raw.seek(0)
            if not magic:
                raise ValueError("the file is empty")
            if magic == GZIP_MAGIC:
                yield cast(IO[bytes], stack.enter_context(gzip.open(raw)))
            else:
                yield raw

    def read(self) -> bytes:
        """The whole content, unpacked."""
        with self.open() as stream:
            return read_all(stream)

    def sha256(self) -> str:
        """The hash of the unpacked content."""
        with self.open() as stream:
            return hashlib.file_digest(cast(io.BufferedReader, stream), "sha256").hexdigest()


def members(archive: Path, wanted: Callable[[str], bool]) -> Iterator[File]:
    """Yield the files in a zip or tar archive whose names are `wanted`.

    They stay in memory, so their names never decide where anything is written.
    """
    read = _zip_members if archive.suffix.lower() == ".zip" else _tar_members
    with File(archive).open() as stream:
        for name, content in read(stream, wanted):
            yield File(archive / name.lstrip("/"), content)


def _zip_members(stream: IO[bytes], wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(stream) as archive:
        for entry in archive.infolist():
            if not entry.is_dir() and wanted(Path(entry.filename).name):
                yield entry.filename, read_member(archive, entry.filename, MOST_BYTES)


def _tar_members(stream: IO[bytes], wanted: Callable[[str], bool]) -> Iterator[tuple[str, bytes]]:
    with tarfile.open(fileobj=stream, mode="r|*", bufsize=1 << 16) as archive:
        for member in archive:
            if member.isfile() and not member.issparse() and wanted(Path(member.name).name):
                check_size(member.name, member.size, MOST_BYTES)
                source = archive.extractfile(member)
                assert source is not None
                content = (
                    io.BytesIO()
                )  # It grows piece by piece, as the header's size may be false.
                shutil.copyfileobj(source, content)
                yield member.name, content.getvalue()
    while stream.read(PIECE_BYTES):  # tarfile stops short of gzip's checksum.
        pass
