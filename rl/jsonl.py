"""Reading rows of JSON, with errors that name the file and the line."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from policy.errors import InputError
from policy.messages import Ids


class BadRow(ValueError):
    """Says what is wrong with a row. `read_rows` adds where it is."""


def read_rows[Row](path: Path, parse: Callable[[dict[str, Any]], Row]) -> list[Row]:
    rows = []
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, start=1):
                try:
                    if line.strip():
                        rows.append(parse(_as_object(line)))
                except BadRow as error:
                    raise InputError(f"{path}, line {number}: {error}") from None
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path} ({error}): name a JSONL file in UTF-8") from None
    if not rows:
        raise InputError(f"{path} has no rows: put one JSON object on each line")
    return rows


def token_ids(row: dict[str, Any], vocabulary: int) -> Ids:
    ids = row.get("input_ids")
    if not isinstance(ids, list) or not ids:
        raise BadRow("input_ids must be a list of one or more token ids")
    for token in ids:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise BadRow(f"input_ids holds {token!r}, and the model's ids are whole numbers from 0 to {vocabulary - 1}")
    return tuple(ids)


def _as_object(line: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise BadRow(f"not JSON ({error.msg}, column {error.colno}): put one JSON object on each line") from None
    if not isinstance(row, dict):
        raise BadRow("not a JSON object: put one on each line")
    return row
