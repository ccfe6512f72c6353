"""Reading a file's rows, each as a JSON text.

`datasets` does not read the text formats, as it infers a type for each column: CSV's `007` becomes 7 and `NA` null,
and JSON's "2026-01-31" a timestamp, "7" a number if the column has one, and 1 a float.
"""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from nibble.core.errors import InputError
from nibble.core.jsonl import NOT_UTF8
from nibble.core.tables.sources import HOW_TO_NAME
from nibble.core.turns import SURROGATE

Entry = tuple[int, str]
"""The line on which a row begins, or 0 in a format that has only rows, and the row."""

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
_SPACE = re.compile(r"[ \t\r\n]*")
_MESSAGES = re.compile(r"""\[\s*\{\s*["'](role|content|from)["']\s*:""")


def read_file(
    path: Path, name: str, field: str | None = None, delimiter: str | None = None, is_csv: bool = False
) -> Iterator[Entry]:
    """`name` is for messages, and its ending tells the format. Any other ending is JSON, in lines or as one list."""
    ending = Path(name.lower())
    compression = _COMPRESSIONS.get(ending.suffix)
    suffix = Path(ending.stem).suffix if compression else ending.suffix
    try:
        with open(path, "rb") as raw:
            file = _decompressed(raw, compression) if compression else raw
            if suffix in (".parquet", ".pq") or raw.peek(4).startswith(b"PAR1"):
                from nibble.core.tables.arrow import read_parquet

                yield from read_parquet(file, name)
            elif is_csv or suffix in (".csv", ".tsv"):
                with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape", newline="") as text:
                    yield from _read_csv(text, name, delimiter or ("\t" if suffix == ".tsv" else None))
            else:
                with io.TextIOWrapper(file, "utf-8", "surrogateescape") as text:
                    yield from _read_field(text, name, field) if field else _read_json(text, name)
    except (OSError, EOFError) as error:
        raise InputError(f"cannot read {name} ({getattr(error, 'strerror', None) or error}): {HOW_TO_NAME}") from None


def _decompressed(file: IO[bytes], compression: str) -> IO[bytes]:
    if compression == "zstd":
        import pyarrow

        return pyarrow.CompressedInputStream(file, compression)
    from fsspec.compression import compr

    return compr[compression](file, mode="rb")


def _read_json(file: IO[str], name: str) -> Iterator[Entry]:
    is_first = True
    for number, line in enumerate(file, start=1):
        if not (text := (line := line.removeprefix("\ufeff")).rstrip()):  # Files that were joined have a BOM each.
            continue
        if is_first and text.lstrip().startswith("["):
            yield from _read_list("\n" * (number - 1) + line + file.read(), name)
            return
        if is_first and text.strip() == "{":
            raise InputError(
                f"{name}, line {number}: an object goes on over several lines: put each row on one line, or all in one "
                "list. For a list inside an object, name the data as {path: json, data_files: FILE, field: KEY}"
            )
        is_first = False
        yield number, text


def _read_list(text: str, name: str) -> Iterator[Entry]:
    """An item at a time, as all of them together would take ten times the file's size."""

    def after_space(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]  # It matches anywhere.

    decoder, at = json.JSONDecoder(), after_space(text.index("[") + 1)
    try:
        while not text.startswith("]", at):
            end = decoder.raw_decode(text, at)[1]
            yield 0, text[at:end]
            if text.startswith(",", at := after_space(end)):
                at = after_space(at + 1)
            elif not text.startswith("]", at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        if (at := after_space(at + 1)) < len(text):
            raise json.JSONDecodeError("Extra data", text, at)
    except (ValueError, RecursionError) as error:
        raise _not_json(name, error, "write one list of objects, or one object on each line") from None


def _read_field(file: IO[str], name: str, field: str) -> Iterator[Entry]:
    try:
        whole = json.loads(file.read().removeprefix("\ufeff"))
    except (ValueError, RecursionError) as error:
        raise _not_json(name, error, f"write one object, with the rows under {field}") from None
    if not (isinstance(whole, dict) and isinstance(whole.get(field), list)):
        raise InputError(f"{name} is not an object with a list under {field}: correct the data set's field")
    return ((0, json.dumps(row)) for row in whole[field])


def _not_json(name: str, error: Exception, mend: str) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        return InputError(f"{name}, line {error.lineno}: not JSON ({error.msg}, column {error.colno}): {mend}")
    return InputError(f"{name}: not JSON ({error}): {mend}")


def _read_csv(file: IO[str], name: str, delimiter: str | None) -> Iterator[Entry]:
    """Every cell is text. A column with no name, such as pandas' index, is left out."""
    csv.field_size_limit(2**31 - 1)
    skipped, first = next(((number, line) for number, line in enumerate(file) if line.strip()), (0, ""))
    if declared := re.fullmatch(r"sep=(.)\r?\n", first):  # Excel's.
        delimiter, skipped, first = declared[1], skipped + 1, next(file, "")
    delimiter = delimiter or max(",;\t|", key=re.sub(r'"[^"]*"', "", first).count)
    is_spaced = first.count(f"{delimiter} ") == first.count(delimiter) > 0
    reader = csv.reader(chain([first], file), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    header: list[str] = []
    while True:
        line = skipped + reader.line_num + 1
        try:
            if (cells := next(reader, None)) is None:
                return
            if SURROGATE.search(joined := "".join(cells)):
                raise csv.Error(NOT_UTF8)
            if joined.strip() and header:
                yield line, json.dumps(_csv_row(header, cells), ensure_ascii=False)
            elif joined.strip():
                header = _csv_header(cells)
        except csv.Error as error:
            mend = "" if ": " in str(error) else ': put a cell that has a " in quotes, and double the " inside it'
            raise InputError(f"{name}, line {line}: {error}{mend}") from None


def _csv_header(cells: list[str]) -> list[str]:
    header = [cell.strip() for cell in cells]
    ((column, times),) = Counter(filter(None, header)).most_common(1)
    if times > 1:
        raise csv.Error(f"two columns are named {column!r}: rename one")
    while not header[-1]:  # A spreadsheet saves the empty cells beside its table.
        header.pop()
    return header


def _csv_row(header: list[str], cells: list[str]) -> dict[str, str]:
    if len(cells) < len(header) or any(cells[len(header) :]):
        raise csv.Error(
            f"it has {len(cells)} cells, and the header {header!r:.200} has {len(header)}: "
            "name the columns on the first line, and put a cell that has the separator in quotes"
        )
    row = {column: cell for column, cell in zip(header, cells, strict=False) if column}
    if nested := next((column for column, cell in row.items() if _MESSAGES.match(cell)), None):
        raise csv.Error(f"its {nested} is a list of messages, but a cell is only text: save it as JSONL or Parquet")
    return row
