"""Finding the files of a data set, in folders and archives, by their names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from symfx.data.dataset import DataError, Dataset, reading
from symfx.data.streams import File, members

DEPTH = 5  # Kaggle's cache is OWNER/NAME/versions/1/FOLDER/FILE
ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.I)
# A folder of downloads holds many archives, and to list a tar is to unpack it.
PROMISING = re.compile(r"mnist|cifar|svhn|digit|house|archive|data|train|test|t10k|extra", re.I)


class NotFound(DataError):
    """No file has the name of any part of the data set."""


class Form(NamedTuple):
    """One way in which a data set is published.

    `roles` has a pattern for each file's name. Files belong together if they share a folder and
    what the pattern's group `set`, if it has one, matches. `read` gets the file in each role.
    """

    roles: dict[str, str]
    read: Callable[[dict[str, File]], Dataset]
    optional: tuple[str, ...] = ()

    def match(self, name: str) -> tuple[str, str] | None:
        """The role and the set of a file. A browser names a second download `file (1).gz`."""
        name = re.sub(r" ?\(\d+\)|\.gz$", "", name.lower())
        for role, pattern in self.roles.items():
            if found := re.fullmatch(pattern, name):
                return role, found.groupdict().get("set") or ""
        return None


class Copy(NamedTuple):
    """All the files of a data set, in one form and one place."""

    form: Form
    files: dict[str, File]

    def __str__(self) -> str:
        first, *others = (file.path for file in self.files.values())
        return f"{first} and {len(others)} more" if others else str(first)

    def content(self) -> str:
        return " ".join(f"{role}:{file.sha256()}" for role, file in self.files.items())

    def read(self) -> Dataset:
        with reading(self):
            return self.form.read(self.files)


def _walk(folder: Path, wanted: Callable[[str], bool], depth: int) -> Iterator[File]:
    with reading(folder):
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    for entry in entries:
        try:
            is_folder = entry.is_dir()
            if is_folder:
                next(entry.iterdir(), None)
        except PermissionError:  # such as lost+found
            continue
        own = wanted(ARCHIVE.sub("", entry.name))
        if is_folder:
            if depth > 0 or (own and depth == 0):
                yield from _walk(entry, wanted, depth - 1)
        elif ARCHIVE.search(entry.name):
            if own or (depth > 0 and PROMISING.search(entry.name)):
                yield from members(entry, wanted)
        elif own:
            yield File(entry)


def find(path: Path, forms: Sequence[Form], expected: str) -> list[Copy]:
    """Every complete copy under a folder, in an archive, or of which the file `path` is a part."""

    def wanted(name: str) -> bool:
        return not name.startswith(".") and any(form.match(name) for form in forms)

    def home(file: Path) -> Path:
        """Kaggle wraps a file in a folder or a zip of the same name."""
        wrapped = wanted(ARCHIVE.sub("", file.parent.name))
        return file.parent.parent if wrapped else file.parent

    with reading(path):
        path.stat()
    if path.is_dir() and not wanted(path.name):
        files = list(_walk(path, wanted, DEPTH))
    elif wanted(ARCHIVE.sub("", path.name)):
        path = path if path.parent.name else path.absolute()  # its folder's name matters
        files = list(_walk(home(path), wanted, 0))
    else:
        files = list(members(path, wanted)) if ARCHIVE.search(path.name) else []

    copies, gaps = [], []
    for form in forms:
        sets: dict[tuple[Path, str], dict[str, list[File]]] = defaultdict(dict)
        for file in files:
            if found := form.match(file.path.name):
                sets[home(file.path), found[1]].setdefault(found[0], []).append(file)
        for (folder, _), roles in sets.items():
            named = {r: [f for f in fs if f.path.is_relative_to(path)] for r, fs in roles.items()}
            if not any(named.values()):
                continue
            if missing := [role for role in form.roles if role not in (*roles, *form.optional)]:
                present = next(iter(roles.values()))[0].path.name
                gaps.append(f"{folder} has no {', '.join(missing)} to go with {present}")
                continue
            chosen = {
                role: _one(named[role] or roles[role]) for role in form.roles if role in roles
            }
            copies.append(Copy(form, chosen))
    if not copies:
        raise DataError("; ".join(gaps)) if gaps else NotFound(f"found no {expected} in {path}")
    return copies


def _one(twins: list[File]) -> File:
    """Of files in the same role, such as one that was unpacked beside its .gz."""
    if len(twins) > 1 and len({file.sha256() for file in twins}) > 1:
        names = " and ".join(str(file.path) for file in twins)
        raise DataError(f"{names} differ, so one is damaged or from another data set; remove it")
    return twins[0]
