"""A row of JSON, and what no row may hold."""

import json
import mimetypes
import re
import reprlib
from collections import Counter
from typing import Any

from nibble.core.messages import Ids
from nibble.core.turns import SURROGATE

NOT_UTF8 = "it has bytes that are not UTF-8: save the file as UTF-8"
_MEDIA = ("image", "video", "audio")
_MEDIA_COLUMNS = frozenset(f"{kind}{end}" for kind in _MEDIA for end in ("", "s", "_url", "_urls", "_path", "_paths"))
_FETCHED_OR_ENCODED = re.compile(r"https?://|[A-Za-z0-9+/]{200}")


class BadRow(ValueError):
    """Says what is wrong with a row. Its `Table` adds where it is."""


def parse_object(text: str) -> dict[str, Any]:
    if not text.isascii() and SURROGATE.search(text):
        raise BadRow(NOT_UTF8)
    try:
        row = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise BadRow(f"not JSON ({error.msg}, column {error.colno}): put one JSON object on each line") from None
    except (ValueError, RecursionError) as error:  # A duplicate key, or one of Python's own limits.
        raise BadRow(str(error)) from None
    if not isinstance(row, dict):
        raise BadRow('not a JSON object: write each row as {"column": ...}')
    return row


def refuse_media(row: dict[str, Any]) -> None:
    """The model would be asked about a picture that it cannot see. A container's `image` is no picture."""
    for column in sorted(row.keys() & _MEDIA_COLUMNS):
        if _is_media(row[column]):
            raise BadRow(f"its {column} is {reprlib.repr(row[column])}, and nibble takes only text: remove that column")


def token_ids(row: dict[str, Any], vocabulary: int) -> Ids:
    ids = row.get("input_ids")
    if not isinstance(ids, list) or not ids:
        raise BadRow("input_ids must be a list of one or more token ids")
    for token in ids:
        if type(token) is not int or not 0 <= token < vocabulary:
            found = reprlib.repr(token)
            raise BadRow(f"input_ids holds {found}, and the model's ids are whole numbers from 0 to {vocabulary - 1}")
    return tuple(ids)


def _is_media(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_FETCHED_OR_ENCODED.match(value)) or (mimetypes.guess_type(value)[0] or "").startswith(_MEDIA)
    if isinstance(value, dict):
        return any(value.get(key) for key in ("bytes", "array")) or any(map(_is_media, value.values()))
    return isinstance(value, list) and any(map(_is_media, value))


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise BadRow(f"duplicate key {reprlib.repr(name)}: keep one of them")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates)
