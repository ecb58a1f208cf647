"""The disk cache of compiled kernels, shared by both targets and by concurrent processes.

An entry is named by a hash of everything that decides its code, starts with a checksum, and
appears by an atomic rename. So a damaged one is rebuilt, and processes need no locks. Entries
hold machine code and are never unpickled.
"""

from __future__ import annotations

import functools
import hashlib
import linecache
import os
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import platformdirs

CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    """The cache's folder, which may not exist yet."""
    chosen = os.environ.get("SYMFX_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("symfx")


def digest(*parts: object) -> str:
    """Hash the `repr` of some values, to a name for an entry."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def fingerprint(files: Iterable[Path]) -> str:
    """Hash the files that give generated source its meaning, so that an upgrade starts afresh."""
    return digest(*(file.read_bytes() for file in files))


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def load(key: str) -> bytes | None:
    """Read an entry, or return None if it is missing or damaged."""
    try:
        data = (folder() / f"{key}.bin").read_bytes()
    except OSError:
        return None
    checksum, content = data[:CHECKSUM_BYTES], data[CHECKSUM_BYTES:]
    return content if checksum == _checksum(key, content) else None


def save(key: str, content: bytes) -> None:
    """Write an entry. A cache that cannot be written is only a warning."""
    _write(f"{key}.bin", _checksum(key, content) + content)


def run_source(key: str, source: str) -> dict[str, Any]:
    """Execute generated source as the file that tracebacks will show, and return its globals."""
    path = str(folder() / f"{key}.py")
    _write(f"{key}.py", source.encode())
    linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
    scope: dict[str, Any] = {"__name__": "symfx_kernel"}
    exec(compile(source, path, "exec"), scope)
    return scope


def _write(name: str, data: bytes) -> None:
    """Write a file so that it appears whole or not at all."""
    try:
        folder().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder(), prefix=".") as scratch:
            Path(scratch, name).write_bytes(data)
            os.replace(Path(scratch, name), folder() / name)
    except OSError as error:
        _warn_once(folder(), error.strerror)


@functools.cache
def _warn_once(where: Path, reason: str | None) -> None:
    message = f"cannot write to the kernel cache {where} ({reason}); set SYMFX_CACHE_DIR"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
