"""A text as the numbers of its characters."""

from __future__ import annotations

import hashlib
import io
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
import numpy as np

from symfx.data import DataError
from symfx.data.layout import ENCODINGS
from symfx.util.dtypes import Array

CONTEXT = 64
"""The characters that the model reads at a time."""

VALIDATES_ONE_IN = 10
"""The last tenth of a text validates."""


@dataclass(frozen=True)
class Text:
    """The `train` and `valid` parts of a text, as places in its `alphabet`."""

    alphabet: str
    train: Array
    valid: Array
    digest: str


def load_text(path: Path | None) -> Text:
    """Read a text file, or with None the language reference that Python's `help` shows."""
    text = "\n".join(topics.values()) if path is None else _read(path)
    least = VALIDATES_ONE_IN * (CONTEXT + 1)
    if len(text) < least:
        raise DataError(f"{path}: it has {len(text)} characters, and gpt needs at least {least}")
    encoded = text.encode("utf-32-le")
    points, numbers = np.unique(np.frombuffer(encoded, "<u4"), return_inverse=True)
    train, valid = np.split(numbers.astype("int32"), [len(text) - len(text) // VALIDATES_ONE_IN])
    return Text("".join(map(chr, points)), train, valid, hashlib.sha256(encoded).hexdigest())


def _read(path: Path) -> str:
    """A file's text, in which line ends and accents have one spelling each."""
    match = charset_normalizer.from_bytes(path.read_bytes(), cp_isolation=ENCODINGS).best()
    if match is None or "\0" in str(match):
        raise DataError(f"{path}: it is not text in UTF-8, UTF-16 or Windows-1252")
    return unicodedata.normalize("NFC", io.StringIO(str(match), newline=None).read())


def windows(part: Array, starts: Array) -> Array:
    """For each start, `CONTEXT` characters and the one after them."""
    return np.asarray(part[starts[..., None] + np.arange(CONTEXT + 1)])
