"""Files of rows: what comes out of each format, what is refused, and the copies that processes share."""

import csv
import datetime
import decimal
import gzip
import json
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nibble.core.errors import InputError
from nibble.core.tables import keep_tables, located_source, open_table
from tests.support.paths import ROOT

WRITTEN = [
    {"a": "2026-01-31", "b": 2**70, "c": "7", "d": 1, "e": {"x": 1}, "f": 0.1234567890123456},
    {"a": "2026-01-30", "b": 1, "c": 7, "d": 1.5, "e": {"y": ["007", None]}, "g": "é\u2028"},
]
CELLS = ["007", "1.50", "NA", "", "2026-01-31", "true", " 1e3 ", 'a, "b";\r\nc', "x" * 200_000]
MEGABYTE = "".join(json.dumps({"n": n, "text": "x" * 500}) + "\n" for n in range(2500))


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return tmp_path / f"nibble-rows-{os.getuid()}"


def written(name, content):
    Path(name).write_bytes(content.encode(errors="surrogateescape") if isinstance(content, str) else content)
    return name


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.jsonl", "\n\n".join(map(json.dumps, WRITTEN)), "line 3"),
        ("lines.json", "\r".join(map(json.dumps, WRITTEN)), "line 2"),
        ("a.json", json.dumps(WRITTEN), "row 2"),
        ("b.json", "\ufeff\r\n" + json.dumps(WRITTEN, indent=2, ensure_ascii=False) + "\n", "row 2"),
        ("a.jsonl.gz", gzip.compress("\n".join(map(json.dumps, WRITTEN)).encode(), mtime=0), "line 2"),
        ("a.json.zst", pa.compress(json.dumps(WRITTEN).encode(), "zstd", asbytes=True), "row 2"),
    ],
    ids=lambda value: value if len(value) < 15 else "",
)
def test_json_comes_out_as_it_was_written(name, content, place):
    table = open_table(written(name, content))
    assert json.dumps(list(table)) == json.dumps(WRITTEN)  # Unlike ==, this tells 1 from 1.0.
    assert (len(table), table[-1], table.where(1)) == (2, WRITTEN[1], f"{name}, {place}")


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("b.CSV", ";"), ("a.tsv", "\t")])
def test_a_cell_stays_text(name, delimiter):
    with open(name, "w", newline="", encoding="utf-8-sig") as file:
        rows = [["", "prompt", "answer"], *([n, "?", cell] for n, cell in enumerate(CELLS)), ["", "", ""]]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert list(table := open_table(name)) == [{"prompt": "?", "answer": cell} for cell in CELLS]
    assert table.where(8) == f"{name}, line 11"


@pytest.mark.parametrize("text", ["sep=;\r\na;b\r\n1,5;2\r\n", '\na, b\n"1,5", 2', 'a,b,,\n"1,5",2,,\n', "a|b\n1,5|2"])
def test_csv_as_people_and_spreadsheets_write_it(text):
    assert list(open_table(written("a.csv", text))) == [{"a": "1,5", "b": "2"}]


def test_parquet_gives_plain_values_and_no_gaps_in_tool_calls():
    calls = [[{"tool_calls": [{"name": "f", "arguments": arguments}]}] for arguments in ({"x": 1}, {"y": "007"})]
    columns = {
        "messages": calls,
        "free": pa.array(['{"a": [1, "1"]}', None], pa.json_()),
        "info": [{"day": datetime.date(2026, 1, 31), "price": decimal.Decimal("1.50")}, {}],
    }
    pq.write_table(pa.table(columns), "a.parquet")
    assert list(open_table("a.parquet")) == [
        {"messages": calls[0], "free": {"a": [1, "1"]}, "info": {"day": "2026-01-31", "price": "1.50"}},
        {"messages": calls[1], "free": None, "info": {"day": None, "price": None}},
    ]


def test_an_image_in_parquet_is_refused_with_its_row():
    pq.write_table(pa.table({"prompt": ["a", "b"], "scans": [[], [{"bytes": b"\x89PNG"}]]}), "a.parquet")
    with pytest.raises(InputError, match=r"a.parquet, row 2: its scans holds bytes"):
        open_table("a.parquet")


def test_a_list_of_files_is_one_table():
    table = open_table([written("a.csv", "n\n0\n1"), Path(written("b.json", '[{"n": 2}]'))])
    assert [(row["n"], table.where(index)) for index, row in enumerate(table)] == [
        ("0", "a.csv, line 2"),
        ("1", "a.csv, line 3"),
        (2, "b.json, row 1"),
    ]
    with pytest.raises(IndexError):
        table[3]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '[\n{"a": 1}\n{"a": 2}]', ", line 3: not JSON"),
        ("a.json", '[{"a": 1},\n{"a": 2}', ", line 2: not JSON"),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', ", line 2: not JSON"),
        ("a.json", '[{"a": 1}, "b"]', ", row 2: not a JSON object"),
        ("a.json", '[{"a": 1, "a": 2}]', ", row 1: duplicate key 'a'"),
        ("a.json", '{\n  "data": [{"a": 1}]\n}', ", line 1: .*field: KEY"),
        ("a.json", "[]", " has no rows"),
        ("a.csv", "a,b\n", " has no rows"),
        ("a.csv", "a,b\n1,2\n1,2,3", ", line 3: it has 3 cells"),
        ("a.csv", "a,b\n1", ", line 2: it has 1 cells"),
        ("a.csv", "a,b,a\n1,2,3", ", line 1: two columns are named 'a'"),
        ("a.csv", 'a,b\n1,"2\n3,4\n', ", line 2: unexpected end of data"),
        ("a.csv", "a,b\n1,caf\udce9", ", line 2: .*not UTF-8"),
        ("a.csv", "a,b\n1,2".encode("utf-16"), ", line 1: .*not UTF-8"),
        ("a.csv", "a\n\"[{'role': 'user', 'content': 'b'}]\"", ", line 2: its a is a list of messages"),
        ("a.parquet", "PAR1 cut short", " as Parquet"),
        ("a.jsonl.gz", gzip.compress(b'{"a": 1}', mtime=0)[:-6], r" \(Compressed file ended"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(name, content, cause):
    with pytest.raises(InputError, match=name + cause):
        list(open_table(written(name, content)))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ([], "the data is"),
        ([["a.csv"]], "the data is"),
        ({"split": "train"}, "the data is"),
        ({"path": "a/b", "subset": "main"}, "has the key subset"),
        ({"path": "json"}, "data_files"),
        ("openai/gsm8k", r"cannot read openai/gsm8k .*\{path: "),
    ],
)
def test_what_is_no_source_is_refused(source, cause):
    with pytest.raises(InputError, match=cause):
        open_table(source)


def test_only_paths_are_located():
    os.mkdir("set")
    source = ["a", "pkg://p/a", {"path": "set"}, {"path": "csv", "data_files": {"train": ["*.csv"]}}]
    located = ["/a", "pkg://p/a", {"path": "/set"}, {"path": "csv", "data_files": {"train": ["/*.csv"]}}]
    assert located_source(source, "/{}".format) == located


@pytest.mark.parametrize("rest", ["", MEGABYTE], ids=["small", "large"])
def test_an_edit_is_seen_even_with_the_same_size_and_time_and_leaves_open_tables_alone(rest, copies):
    first = open_table(written("a.jsonl", '{"n": "old"}\n' + rest))
    assert open_table("a.jsonl") is first
    before = os.stat("a.jsonl")
    os.utime(written("a.jsonl", '{"n": "new"}\n' + rest), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (open_table("a.jsonl")[0], first[0]) == ({"n": "new"}, {"n": "old"})
    assert len(list(copies.glob("*-*"))) == bool(rest)


def test_an_actor_keeps_the_rows_that_it_began_with(monkeypatch):
    monkeypatch.setattr("nibble.core.tables.table._keeping", threading.Event())
    keep_tables()
    open_table(written("a.jsonl", '{"n": 1}'))
    assert list(open_table(written("a.jsonl", '{"n": 2}'))) == [{"n": 1}]


def test_a_large_file_is_not_held_in_python_objects():
    written("a.jsonl", 4 * MEGABYTE)
    tracemalloc.start()
    try:
        total, peak = sum(row["n"] for row in open_table("a.jsonl")), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 4 * sum(range(2500)) and peak < len(MEGABYTE)


def test_processes_that_open_one_file_at_once_share_one_copy_and_load_no_heavy_library(copies):
    code = (
        "import sys; from nibble.core.tables import open_table\n"
        "print(sum(row['n'] for row in open_table('a.jsonl')), {'datasets', 'pyarrow'} & sys.modules.keys())"
    )
    written("a.jsonl", MEGABYTE)
    processes = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [process.communicate()[0] for process in processes] == 3 * [f"{sum(range(2500))} set()\n"]
    assert len(list(copies.glob("*-*"))) == 1
