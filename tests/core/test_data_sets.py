"""Data sets: folders, and a stand-in for the hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from nibble.core.errors import InputError
from nibble.core.tables import open_table
from tests.support.paths import ROOT

CARD = """---
configs:
- {config_name: main, data_files: [{split: train, path: main/train*}, {split: test, path: main/test*}]}
- {config_name: other, data_files: [{split: train, path: other/train*}]}
---
"""
COMMIT = "c0ffee" + 34 * "0"


@pytest.fixture(autouse=True)
def _own_copies(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))


def write_set(folder, kind):
    for name, answers in (
        ("main/train", ["007", "008", "009", "1.50"]),
        ("main/test", ["01"]),
        ("other/train", ["02"]),
    ):
        (path := Path(folder, f"{name}.{kind}")).parent.mkdir(parents=True, exist_ok=True)
        if kind == "parquet":
            pq.write_table(pa.table({"answer": answers}), path)
        else:
            path.write_text("\n".join(["answer", *answers]))
    Path(folder, "README.md").write_text(CARD)


def answers(**source):
    return [row["answer"] for row in open_table(source)]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_folders_subsets_and_splits_are_found_and_their_text_stays_text(kind):
    write_set("set", kind)
    assert answers(path="set", name="main", split="train") == ["007", "008", "009", "1.50"]
    assert answers(path="set", name="main", split="train[50%:]+test") == ["009", "1.50", "01"]
    assert open_table({"path": "set", "name": "other"}).where(0) == f"{Path.cwd()}/set (other), row 1"
    for keys, cause in [({"name": "main"}, "the splits train, test"), ({"name": "mian"}, "'mian' not found")]:
        with pytest.raises(InputError, match=cause):
            answers(path="set", **keys)


def test_an_edit_in_a_folder_is_seen():
    write_set("set", "csv")
    before = open_table(source := {"path": "set", "name": "other"}).checksum()
    Path("set/main/test.csv").write_text("answer\nelsewhere")
    assert open_table(source).checksum() == before
    Path("set/other/train.csv").write_text("answer\n003")
    assert answers(**source) == ["003"] and open_table(source).checksum() != before


def test_a_folder_that_datasets_saved():
    import datasets

    features = datasets.Features({"answer": datasets.Json()})
    rows = datasets.Dataset.from_dict({"answer": [{"a": "007"}, {"b": [1]}]}, features)
    rows.save_to_disk("one"), datasets.DatasetDict(test=rows).save_to_disk("several")
    assert answers(path="one") == [{"a": "007"}, {"b": [1]}]
    assert answers(path="several", split="test[1:]") == [{"b": [1]}]


def test_local_files_need_no_network_and_print_nothing(monkeypatch, capfd):
    asked = []
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr("socket.getaddrinfo", lambda *args, **keys: asked.append(args) or [])
    Path("a.json").write_text(json.dumps({"version": 1, "data": [{"answer": "2026-01-31"}]}, indent=2))
    Path("b.txt").write_text("answer:more\n1,5:x")
    assert answers(path="json", data_files="*.json", field="data") == ["2026-01-31"]
    assert answers(path="csv", data_files={"test": "b.txt"}, sep=":") == ["1,5"]
    assert not asked and capfd.readouterr() == ("", "")


class Hub(BaseHTTPRequestHandler):
    """Serves the folders under `hub` as data sets."""

    def do_GET(self):
        url = urlsplit(self.path)
        *_, inside = unquote(url.path).partition("/datasets/")
        owner, name, action, _, path = (inside.split("/", 4) + 5 * [""])[:5]
        root = Path("hub", owner, name)
        asked = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()).get("paths", [])
        if not (owner and (root / path).exists()):
            return self.answer(404, b"", "EntryNotFound" if root.exists() else "RepoNotFound")
        if action == "resolve":
            return self.answer(200, (root / path).read_bytes())
        found = (root / path).glob("**/*" if "recursive=true" in url.query.lower() else "*")
        entries = [
            {"type": "file" if file.is_file() else "directory", "path": str(file.relative_to(root))}
            | {"size": file.stat().st_size, "oid": COMMIT}
            for file in ([root / one for one in asked] if asked else found)
            if file.exists()
        ]
        info = {"id": f"{owner}/{name}", "sha": COMMIT}
        return self.answer(200, json.dumps(entries if action in ("tree", "paths-info") else info).encode())

    do_HEAD = do_POST = do_GET

    def answer(self, status, body, error=""):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


READER = """
import json, socket
find = socket.getaddrinfo
socket.getaddrinfo = lambda host, *args, **keys: find(host, *args, **keys) if host == "127.0.0.1" else exit(host)
from nibble.core.tables import located_source, open_table
source = located_source([{"path": f"me/{kind}", "name": "main", "split": "train[:2]"} for kind in KINDS], str)
print(json.dumps([[one["revision"] for one in source], [row["answer"] for row in open_table(source)]]))
"""


@pytest.mark.slow
def test_a_hub_data_set_is_read_at_one_commit_and_then_offline(tmp_path):
    def read(kinds, **variables):
        code = READER.replace("KINDS", repr(kinds))
        keys = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "hf"), "NO_PROXY": "*"}
        done = subprocess.run([sys.executable, "-c", code], env=os.environ | keys | variables, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    for kind in (kinds := ["csv", "parquet"]):
        write_set(f"hub/me/{kind}", kind)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        try:
            assert read(kinds, HF_HUB_OFFLINE="0") == [2 * [COMMIT], 2 * ["007", "008"]]
        finally:
            hub.shutdown()
    (another_node := tmp_path / "node").mkdir()
    assert read(["parquet"], HF_HUB_OFFLINE="1", TMPDIR=str(another_node)) == [[COMMIT], ["007", "008"]]
