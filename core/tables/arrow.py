"""Rows of Arrow's types, as Parquet files and most data sets have them, as JSON texts."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from nibble.core.errors import InputError

BATCH_ROWS = 256
_OF_TOOLS = ("tools", "tool_calls")


def read_parquet(file: IO[bytes], name: str) -> Iterator[tuple[int, str]]:
    try:
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        yield from read_batches(parquet.iter_batches(BATCH_ROWS, use_threads=False), name)
    except pa.ArrowException as error:
        raise InputError(f"cannot read {name} as Parquet ({error}): copy or download it again") from None


def read_batches(batches: Iterable[pa.RecordBatch | pa.Table], name: str) -> Iterator[tuple[int, str]]:
    number, encode = 0, json.JSONEncoder(ensure_ascii=False, default=_as_text).encode
    for batch in batches:
        special = [field for field in batch.schema if _needs_restoring(field)]
        for row in batch.to_pylist(maps_as_pydicts="strict"):
            number += 1
            row |= {field.name: _restored(row[field.name], field.type, field.name in _OF_TOOLS) for field in special}
            try:
                yield 0, encode(row)
            except _Bytes:
                column = next(column for column, value in row.items() if _has_bytes(value))
                raise InputError(
                    f"{name}, row {number}: its {column} holds bytes, such as an image's, and nibble takes only text: "
                    "remove that column"
                ) from None


class _Bytes(Exception):
    pass


def _as_text(value: Any) -> str:
    """Of a date, a decimal, or another value that JSON lacks."""
    if isinstance(value, bytes):
        raise _Bytes
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _has_bytes(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return isinstance(value, bytes) or any(map(_has_bytes, inner))


def _needs_restoring(field: pa.Field) -> bool:
    inner = (field.type.field(index) for index in range(field.type.num_fields))
    return field.name in _OF_TOOLS or isinstance(field.type, pa.JsonType) or any(map(_needs_restoring, inner))


def _restored(value: Any, kind: pa.DataType, is_of_tools: bool) -> Any:
    """Arrow keeps an object of free form as JSON, or else gives it every key of its column, with null for a gap.

    Such a null among a call's arguments or a tool's parameters would reach the chat template.
    """
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list):
        return [_restored(item, kind.value_type, is_of_tools) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {
            key: _restored(item, kind.field(key).type, is_of_tools or key in _OF_TOOLS)
            for key, item in value.items()
            if not (is_of_tools and item is None)
        }
    return value
