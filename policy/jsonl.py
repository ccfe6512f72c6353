"""Reading rows of JSON, with errors that name the file and the line."""

import json
import os
import re
import reprlib
import stat
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from policy.errors import InputError
from policy.messages import Ids

MAX_ROW_CHARACTERS = 8_000_000
MAX_ROW_DEPTH = 32
SURROGATE = re.compile(r"[\ud800-\udfff]")
_TOO_DEEP = f"it passes a row's limit of {MAX_ROW_DEPTH} levels: nest less"


class BadRow(ValueError):
    """Says what is wrong with a row. `read_rows` adds where it is."""


def read_rows[Row](path: Path, parse: Callable[[dict[str, Any]], Row]) -> list[Row]:
    rows = []
    try:
        with open(os.path.expanduser(path), encoding="utf-8", errors="surrogateescape", opener=_open) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
                try:
                    if text := _text_of(line):
                        rows.append(parse(_as_object(text)))
                except BadRow as error:
                    raise InputError(f"{path}, line {number}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror or error}): name a JSONL file") from None
    if not rows:
        raise InputError(f"{path} has no rows: put one JSON object on each line")
    return rows


def token_ids(row: dict[str, Any], vocabulary: int) -> Ids:
    ids = row.get("input_ids")
    if not isinstance(ids, list) or not ids:
        raise BadRow("input_ids must be a list of one or more token ids")
    for token in ids:
        if type(token) is not int or not 0 <= token < vocabulary:
            found = reprlib.repr(token)
            raise BadRow(f"input_ids holds {found}, and the model's ids are whole numbers from 0 to {vocabulary - 1}")
    return tuple(ids)


def _open(path: str, flags: int) -> int:
    """A pipe is read for as long as it has a writer. A plain `open` would wait for ever for one to come."""
    if stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFIFO):
        raise OSError("it is a folder or a device")
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return descriptor


def _text_of(line: str) -> str:
    if len(line.removesuffix("\n")) > MAX_ROW_CHARACTERS:
        raise BadRow(f"it passes a row's limit of {MAX_ROW_CHARACTERS:,} characters: put each row on its own line")
    if not line.isascii() and SURROGATE.search(line):
        raise BadRow("it has bytes that are not UTF-8: save the file as UTF-8")
    return line.removeprefix("\ufeff").rstrip()  # Files that were joined have a BOM each.


def _as_object(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise BadRow(f"not JSON ({error.msg}, column {error.colno}): put one JSON object on each line") from None
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except BadRow:
        raise
    except ValueError:
        raise BadRow("a number has too many digits: put it in quotes, or remove it") from None
    if not isinstance(row, dict):
        raise BadRow("not a JSON object: put one on each line")
    if line.count("[") + line.count("{") > MAX_ROW_DEPTH:  # Long rows of ids are spared the walk.
        _check_depth(row, 1)
    return row


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise BadRow(f"duplicate key {reprlib.repr(name)}: keep one of them")
    return members


def _check_depth(container: Any, depth: int) -> None:
    if depth > MAX_ROW_DEPTH:
        raise BadRow(_TOO_DEEP)
    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, dict | list):
            _check_depth(item, depth + 1)
