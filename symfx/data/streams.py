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

MOST_BYTES = 16 << 30  # of one file, unpacked; the largest published one has 1.6 GB
TRUSTED = 1 << 26  # gzip states no size, so any more is counted before it is kept


def read_all(stream: IO[bytes], limit: int = MOST_BYTES) -> bytes:
    """The rest of a stream from `File.open`."""
    start, content, size = stream.tell(), io.BytesIO(), 0
    while piece := stream.read(1 << 20):
        if (size := size + len(piece)) > limit:
            cause = "the limit" if limit == MOST_BYTES else "what its header gives"
            raise ValueError(f"it has more than {limit:,} bytes, which is {cause}")
        if size <= TRUSTED:
            content.write(piece)
    if size <= TRUSTED:
        return content.getvalue()
    stream.seek(start)
    return stream.read(size)


class File(NamedTuple):
    """A file on disk, or a member of an archive, whose path then leads through the archive."""

    path: Path
    content: bytes | None = None

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.content is None else len(self.content)

    @property
    def most_bytes(self) -> int:
        """That it could give, if it is gzipped."""
        return min(MOST_BYTES, DEFLATION * self.size)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Gzip is recognised by the content, since browsers unpack on the sly."""
        with reading(self.path), ExitStack() as stack:
            check_size("it", self.size, MOST_BYTES)
            raw = self.path.open("rb") if self.content is None else io.BytesIO(self.content)
            magic = stack.enter_context(raw).read(3)
            raw.seek(0)
            if not magic:
                raise ValueError("the file is empty")
            packed = magic == b"\x1f\x8b\x08"
            yield cast(IO[bytes], stack.enter_context(gzip.open(raw)) if packed else raw)

    def read(self) -> bytes:
        with self.open() as stream:
            return read_all(stream)

    def sha256(self) -> str:
        with self.open() as stream:
            return hashlib.file_digest(cast(io.BufferedReader, stream), "sha256").hexdigest()


def members(archive: Path, wanted: Callable[[str], bool]) -> Iterator[File]:
    """They stay in memory, so their names never decide where anything is written."""
    with File(archive).open() as stream:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(stream) as packed:
                for entry in packed.infolist():
                    if not entry.is_dir() and wanted(Path(entry.filename).name):
                        content = read_member(packed, entry.filename, MOST_BYTES)
                        yield File(archive / entry.filename.lstrip("/"), content)
            return
        with tarfile.open(fileobj=stream, mode="r|*", bufsize=1 << 16) as tar:
            for member in tar:
                if member.isfile() and not member.issparse() and wanted(Path(member.name).name):
                    check_size(member.name, member.size, MOST_BYTES)
                    pieces = io.BytesIO()  # filled piecewise, as the header's size may be false
                    shutil.copyfileobj(cast(IO[bytes], tar.extractfile(member)), pieces)
                    yield File(archive / member.name.lstrip("/"), pieces.getvalue())
        while stream.read(1 << 20):  # tarfile stops short of gzip's checksum
            pass
