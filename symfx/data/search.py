"""Finding the files of a data set, in folders and archives, by their names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from symfx.data.dataset import DataError, Dataset, reading
from symfx.data.streams import File, members

DEPTH = 5
"""The levels of folders that are searched. Kaggle's cache is OWNER/NAME/versions/1/FOLDER/FILE."""

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.I)

PROMISING = re.compile(r"mnist|cifar|svhn|digit|house|archive|data|train|test|t10k|extra", re.I)
"""Matches the names of archives that are worth opening.

A folder of downloads holds many archives, and to list a tar is to unpack it.
"""


class NotFound(DataError):
    """No file has the name of any part of the data set."""


class Form(NamedTuple):
    """One way in which a data set is published.

    Files belong together if they share a folder, and what the group `set` of their patterns matches.
    """

    roles: dict[str, str]
    """For each role that a file plays, a pattern for its name, which may have a group `set`."""

    read: Callable[[dict[str, File]], Dataset]
    """Reads the data set, given the file in each role."""

    optional: tuple[str, ...] = ()
    """The roles that may have no file."""

    def match(self, name: str) -> tuple[str, str] | None:
        """The role and the set of a file with this name, or None if it has no role."""
        # A browser names a second download `file (1).gz`.
        name = re.sub(r" ?\(\d+\)|\.gz$", "", name.lower())
        for role, pattern in self.roles.items():
            if found := re.fullmatch(pattern, name):
                return role, found.groupdict().get("set") or ""
        return None


class Copy(NamedTuple):
    """All the files of a data set, in one form and one place."""

    form: Form
    """The form that the files are in."""

    files: dict[str, File]
    """The file in each role."""

    def __str__(self) -> str:
        first, *others = (file.path for file in self.files.values())
        return f"{first} and {len(others)} more" if others else str(first)

    def fingerprint(self) -> str:
        """The roles and the hashes of the files, which identify what they hold."""
        return " ".join(f"{role}:{file.sha256()}" for role, file in self.files.items())

    def read(self) -> Dataset:
        """Read the data set."""
        with reading(self):
            return self.form.read(self.files)


def _walk(folder: Path, wanted: Callable[[str], bool], depth: int) -> Iterator[File]:
    """Yield the wanted files in a folder, and in folders and archives down to `depth` levels.

    A folder or an archive whose own name is wanted is opened one level deeper than others.
    """
    with reading(folder):
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    for entry in entries:
        try:
            is_folder = entry.is_dir()
            if is_folder:
                next(entry.iterdir(), None)
        except PermissionError:  # A folder such as lost+found is closed to users.
            continue
        is_wanted = wanted(ARCHIVE.sub("", entry.name))
        if is_folder:
            if depth > 0 or (is_wanted and depth == 0):
                yield from _walk(entry, wanted, depth - 1)
        elif ARCHIVE.search(entry.name):
            if is_wanted or (depth > 0 and PROMISING.search(entry.name)):
                yield from members(entry, wanted)
        elif is_wanted:
            yield File(entry)


def find(path: Path, forms: Sequence[Form], expected: str) -> list[Copy]:
    """Find every complete copy under a folder, in an archive, or of which the file `path` is part.

    If there is none, the error names the missing files, or else what was `expected`.
    """

    def wanted(name: str) -> bool:
        return not name.startswith(".") and any(form.match(name) for form in forms)

    def home(file: Path) -> Path:
        """The folder that a file belongs to. Kaggle wraps one in a folder or a zip of its name."""
        wrapped = wanted(ARCHIVE.sub("", file.parent.name))
        return file.parent.parent if wrapped else file.parent

    with reading(path):
        path.stat()
    if path.is_dir() and not wanted(path.name):
        files = list(_walk(path, wanted, DEPTH))
    elif wanted(ARCHIVE.sub("", path.name)):
        if not path.parent.name:  # The name of its folder matters.
            path = path.absolute()
        files = list(_walk(home(path), wanted, 0))
    elif ARCHIVE.search(path.name):
        files = list(members(path, wanted))
    else:
        files = []

    copies = []
    gaps = []
    for form in forms:
        sets: dict[tuple[Path, str], dict[str, list[File]]] = defaultdict(dict)
        for file in files:
            if found := form.match(file.path.name):
                role, set_name = found
                sets[home(file.path), set_name].setdefault(role, []).append(file)
        for (folder, _), roles in sets.items():
            # The files that the user pointed to take precedence over their neighbours.
            named = {role: _within(path, roles[role]) for role in roles}
            if not any(named.values()):
                continue
            if missing := [role for role in form.roles if role not in (*roles, *form.optional)]:
                present = next(iter(roles.values()))[0]
                gaps.append(f"{folder} has no {', '.join(missing)} to go with {present.path.name}")
                continue
            filled = [role for role in form.roles if role in roles]
            chosen = {role: _one_of(named[role] or roles[role]) for role in filled}
            copies.append(Copy(form, chosen))
    if copies:
        return copies
    if gaps:
        raise DataError("; ".join(gaps))
    raise NotFound(f"found no {expected} in {path}")


def _within(path: Path, files: list[File]) -> list[File]:
    return [file for file in files if file.path.is_relative_to(path)]


def _one_of(files: list[File]) -> File:
    """Pick one of the files in a role, such as a .gz and what it unpacks to. They must agree."""
    if len(files) > 1 and len({file.sha256() for file in files}) > 1:
        names = " and ".join(str(file.path) for file in files)
        raise DataError(f"{names} differ, so one is damaged or from another data set; remove it")
    return files[0]
