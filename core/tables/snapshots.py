"""A copy of a source's rows that is read at any row, and that later edits of the source leave as it is.

A large one is a file that all processes of a node map into memory. It holds the rows end to end, and then, as int64,
where each begins, where the last ends, the line of each, and how many there are.
"""

import hashlib
import io
import mmap
import os
import tempfile
from array import array
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

from filelock import FileLock

from nibble.core.errors import InputError
from nibble.core.tables.formats import Entry

_FORMAT_VERSION = 1  # Raise it when the same source would give other rows.


class Snapshot:
    def __init__(self, content: bytes | mmap.mmap) -> None:
        self._content, view = content, memoryview(content)
        count = view[-8:].cast("q")[0]
        index = view[-16 * (count + 1) : -8].cast("q")
        self._starts, self.lines = index[: count + 1], index[count + 1 :]

    def __len__(self) -> int:
        return len(self.lines)

    def text(self, index: int) -> str:
        return self._content[self._starts[index] : self._starts[index + 1]].decode(errors="surrogateescape")

    def checksum(self) -> str:
        return hashlib.sha256(memoryview(self._content)[: self._starts[-1]]).hexdigest()


def in_memory(entries: Iterable[Entry]) -> Snapshot:
    _write(content := io.BytesIO(), entries)
    return Snapshot(content.getvalue())


def on_disk(source: str, version: str, read: Callable[[], Iterable[Entry]]) -> Snapshot:
    """The first process to ask writes it, and the others wait. It replaces the source's earlier versions."""
    # Not under the home folder, which nodes may share: a mapped file that another node deletes is lost.
    folder = Path(tempfile.gettempdir(), f"nibble-rows-{os.getuid()}")
    stem = _digest(source)
    path = folder / f"{stem}-{_digest(f'{_FORMAT_VERSION} {version}')}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise PermissionError("it belongs to another user")
        with FileLock(folder / f"{stem}.lock"):
            if not path.exists():
                for stale in folder.glob(f"{stem}-*"):
                    stale.unlink()
                _write_whole(path, read())
            with path.open("rb") as file:
                return Snapshot(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise InputError(
            f"cannot copy the rows of {source} to {folder} ({error}): free some space, or set TMPDIR to another folder"
        ) from None


def _write_whole(path: Path, entries: Iterable[Entry]) -> None:
    draft = path.with_suffix(".partial")
    try:
        with draft.open("wb") as file:
            _write(file, entries)
            file.flush()
            os.fsync(file.fileno())
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def _write(file: IO[bytes], entries: Iterable[Entry]) -> None:
    starts, lines = array("q", [0]), array("q")
    for line, text in entries:
        starts.append(starts[-1] + file.write(text.encode(errors="surrogateescape")))
        lines.append(line)
    file.writelines((starts, lines, array("q", [len(lines)])))


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=12).hexdigest()
