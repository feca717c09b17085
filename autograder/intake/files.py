"""The files in a folder or a zip, listed without unpacking anything, and the limits on them."""

import contextlib
import functools
import io
import lzma
import os
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO

from willitfit.errors import WillItFitError
from willitfit.units import GiB, MiB

DOWNLOAD_ENTRIES = 200_000
UPLOAD_ENTRIES = 20_000
UPLOAD_BYTES = 1 * GiB  # all that is read of one student's files, unpacked
ZIP_BYTES = 256 * MiB
ZIP_NESTING = 3
NOTEBOOK_BYTES = 100 * MiB

# What zipfile raises for an archive that is damaged, encrypted or packed in a way that it lacks.
READ_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, OSError, EOFError, RuntimeError, ValueError)
_LITTER = ("__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini", ".git")
_UTF8_FLAG = 0x800


@dataclass(frozen=True, slots=True)
class File:
    parts: tuple[str, ...]
    size_bytes: int
    modified: datetime
    open: Callable[[], IO[bytes]] | None  # None for a folder
    refusal: str = ""  # why the upload that holds it cannot be accepted
    path: Path | None = None  # unless it is in a zip

    @property
    def name(self) -> str:
        return "/".join(self.parts)

    def read(self, most_bytes: int) -> bytes:
        if self.open is None:
            return b""
        with self.open() as stream:
            return stream.read(most_bytes)


def _is_litter(parts: tuple[str, ...]) -> bool:
    return not parts or any(part in _LITTER or part.startswith("._") for part in parts)


def _text(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def in_folder(root: Path, skip: Path, one_student: bool = False) -> list[File]:
    """Everything under `root` but the folder `skip`. Links to folders are not followed."""
    files: list[File] = []
    real_root = root.resolve()
    for parent, folders, names in os.walk(real_root):
        folders[:] = sorted(n for n in folders if not _is_litter((n,)) and Path(parent, n) != skip)
        for path in (Path(parent, name) for name in [*folders, *sorted(names)] if not _is_litter((name,))):
            parts = path.relative_to(real_root).parts
            home = real_root if one_student else real_root / parts[0]
            files.append(on_disk(path, tuple(map(_text, parts)), home))
        if len(files) > DOWNLOAD_ENTRIES:
            raise WillItFitError(
                f"{root} holds more than {DOWNLOAD_ENTRIES:,} files: is it the right folder?"
            )
    return files


def on_disk(path: Path, parts: tuple[str, ...], home: Path) -> File:
    if not Path(os.path.realpath(path)).is_relative_to(home):
        return File(parts, 0, datetime.min, None, "is a link that leaves the student's folder")
    try:
        info = path.stat()
        if stat.S_ISDIR(info.st_mode):
            os.scandir(path).close()
    except OSError as error:
        return File(parts, 0, datetime.min, None, f"cannot be read ({error.strerror})")
    opener = (lambda: path.open("rb")) if stat.S_ISREG(info.st_mode) else None
    return File(parts, info.st_size, datetime.fromtimestamp(info.st_mtime), opener, path=path)


def in_zip(archive: zipfile.ZipFile, prefix: tuple[str, ...] = ()) -> Iterator[File]:
    for info in archive.infolist():
        name = info.filename
        if not info.flag_bits & _UTF8_FLAG:  # macOS and some servers write UTF-8 without saying so
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode()
        parts = tuple(part for part in re.split(r"[/\\]", name) if part not in ("", "."))
        refusal = ""
        if ".." in parts or re.match(r"[/\\]|[A-Za-z]:[/\\]", name):
            refusal = "has a path that leaves the folder"
        elif _is_litter(parts):
            continue
        try:
            modified = datetime(*info.date_time)
        except ValueError:
            modified = datetime.min
        opener = None if name.endswith(("/", "\\")) else functools.partial(archive.open, info)
        yield File(prefix + (parts or (name,)), info.file_size, modified, opener, refusal)


def entries_in(data: bytes) -> int:
    """At least the number of entries in a zip, found without building its index."""
    return data.count(b"PK\x01\x02")


def in_download(path: Path) -> list[File]:
    with path.open("rb") as stream:
        entries = sum(map(entries_in, iter(functools.partial(stream.read, 4 * MiB), b"")))
    if entries > DOWNLOAD_ENTRIES:
        raise WillItFitError(f"{path} has more than {DOWNLOAD_ENTRIES:,} entries: download it in parts")
    try:
        return list(in_zip(zipfile.ZipFile(path)))
    except READ_ERRORS as error:
        raise WillItFitError(f"{path} is a damaged zip ({error}): download it again") from None


def in_nested_zip(data: bytes, prefix: tuple[str, ...]) -> list[File]:
    return list(in_zip(zipfile.ZipFile(io.BytesIO(data)), prefix))


def in_member_zip(file: File) -> list[File]:
    """The files in a zip that may be a whole download. If it cannot be read, its owner is told later."""
    try:
        if file.path and file.open:
            return in_download(file.path)
        data = file.read(ZIP_BYTES) if file.size_bytes <= ZIP_BYTES else b""
        return in_nested_zip(data, ()) if entries_in(data) <= UPLOAD_ENTRIES else []
    except (WillItFitError, lzma.LZMAError, *READ_ERRORS):
        return []


def start_of(file: File) -> bytes:
    try:
        return file.read(MiB)
    except (lzma.LZMAError, *READ_ERRORS):
        return b""


def is_work(file: File) -> bool:
    """Whether a file may be someone's submission, and not a list or a page that came with the download."""
    top = file.parts[0].lower()
    if file.refusal:
        return True
    if top.startswith("."):
        return False
    if file.parts[1:]:
        return True
    if top in ("index.html", "readme.md", "readme.txt") or top.endswith((".csv", ".xlsx", ".tsv", ".log")):
        return False
    return not top.endswith((".json", ".txt")) or ".ipynb" in top or b'"cells"' in start_of(file)
