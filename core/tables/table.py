"""A source's rows, by their index."""

import hashlib
import json
import os
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from nibble.core.errors import InputError
from nibble.core.files import sha256_of
from nibble.core.jsonl import BadRow, parse_object
from nibble.core.tables.formats import Entry, read_file
from nibble.core.tables.snapshots import Snapshot, in_memory, on_disk
from nibble.core.tables.sources import Source, file_of, listed, local_files, located_source, title_of
from nibble.core.turns import BadMessage

Row = dict[str, Any]

_SMALL = 2**20  # Bytes of a file that each process copies for itself.


class Table:
    """Rows of plain values, as JSON has them. Each is parsed when it is asked for, so the caller may change it."""

    def __init__(self, parts: Sequence[tuple[str, Snapshot]]) -> None:
        self.name = " + ".join(name for name, _ in parts)
        self._parts, self._starts = parts, [0, *accumulate(len(rows) for _, rows in parts)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Row:
        return self.read(index, lambda row: row)

    def __iter__(self) -> Iterator[Row]:
        return self.each(lambda row: row)

    def read[Parsed](self, index: int, parse: Callable[[Row], Parsed]) -> Parsed:
        """A `BadRow` or `BadMessage` from `parse` becomes an `InputError` that says where the row is."""
        _, rows, inner = self._find(index)
        try:
            return parse(parse_object(rows.text(inner)))
        except (BadRow, BadMessage) as error:
            raise InputError(f"{self.where(index)}: {error}") from None

    def each[Parsed](self, parse: Callable[[Row], Parsed]) -> Iterator[Parsed]:
        """`read` of every row, in order."""
        return (self.read(index, parse) for index in range(len(self)))

    def where(self, index: int) -> str:
        name, rows, inner = self._find(index)
        return f"{name}, line {line}" if (line := rows.lines[inner]) else f"{name}, row {inner + 1}"

    def checksum(self) -> str:
        return hashlib.sha256(" ".join(rows.checksum() for _, rows in self._parts).encode()).hexdigest()

    def _find(self, index: int) -> tuple[str, Snapshot, int]:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return *self._parts[part], index - self._starts[part]


_opened: dict[str, tuple[list[str | None], Table]] = {}
_lock, _keeping = threading.Lock(), threading.Event()


def open_table(source: Source | Table, rereads: bool = True) -> Table:
    """The same object for as long as the files stay as they are.

    `rereads` says that other processes will open the source too, which a pipe does not allow.
    """
    if isinstance(source, Table):
        return source
    named = listed(source)
    key = json.dumps([os.getcwd(), os.path.expanduser("~"), named], default=str)
    with _lock:
        known, table = _opened.get(key, ([], None))
        if table and _keeping.is_set():
            return table
        parts = [one if isinstance(one, str) else located_source(one, _absolute) for one in named]
        versions = [_version_of(one, rereads) for one in parts]
        # A file that has gone since is no reason to stop a run.
        if table and all(now in (None, before) for now, before in zip(versions, known, strict=True)):
            return table
        table = Table([(title_of(one), _snapshot(one, now)) for one, now in zip(parts, versions, strict=True)])
        _opened[key] = versions, table
        return table


def keep_tables() -> None:
    """From now on, this process keeps the rows that it first opened. An edit must not reach half of a run's group."""
    _keeping.set()


def _version_of(one: str | Row, rereads: bool) -> str | None:
    """What changes whenever the rows do. A missing file has none."""
    if not isinstance(one, str):
        return json.dumps([one.get("revision"), *((str(file), _stamp(file)) for file in local_files(one))])
    with suppress(OSError):
        if not (path := file_of(one)).is_fifo():
            return sha256_of(path) if _is_small(path) else _stamp(path)
        if rereads:
            raise InputError(f"{one} is a pipe, and every rollout actor reads the rows itself: save them to a file")
        return os.urandom(8).hex()
    return None


def _snapshot(one: str | Row, version: str | None) -> Snapshot:
    if not isinstance(one, str):
        source = json.dumps({key: value for key, value in one.items() if key != "revision"}, sort_keys=True)
        rows = on_disk(source, str(version), partial(_read_data_set, one))
    elif version and not _is_small(path := file_of(one)):
        rows = on_disk(_absolute(str(path)), version, partial(read_file, path, one))
    else:
        rows = in_memory(read_file(file_of(one), one))
    if not rows:
        raise InputError(f"{title_of(one)} has no rows: add some, or name other data")
    return rows


def _read_data_set(options: Row) -> Iterator[Entry]:
    from nibble.core.tables.data_sets import (
        read_data_set,
    )  # It takes a second, and only a node's first process needs it.

    return read_data_set(options)


def _is_small(path: Path) -> bool:
    return path.stat().st_size < _SMALL


def _stamp(path: Path) -> str:
    """No program can set a file's `ctime` back."""
    stat = path.stat()
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
