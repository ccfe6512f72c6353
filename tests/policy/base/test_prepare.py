"""What is downloaded, converted and cached before a base is loaded."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

import nibble
from nibble.core.errors import InputError
from nibble.policy.base import quantize
from nibble.policy.base.prepare import prepare_base
from tests.support.builders import edit_json, model_settings, nibble_command
from tests.support.engines.agreement import assert_same_logits, logits_of
from tests.support.models import foreign
from tests.support.models.oracle import as_served, stored_in
from tests.support.models.stock_models import make_stock


def test_an_unquantized_base_is_quantized_once_and_again_when_it_changes(tmp_path, monkeypatch):
    model = make_stock("qwen3_moe")
    model.save_pretrained(tmp_path)
    first = logits_of(nibble.load(tmp_path))
    with monkeypatch.context() as patch:
        patch.delattr(quantize, "write_quantized")
        assert logits_of(nibble.load(tmp_path, "nvfp4")).equal(first)
    model.model.layers[0].mlp.experts.down_proj.data[:, 5] += 1
    model.save_pretrained(tmp_path)
    assert not logits_of(nibble.load(tmp_path)).allclose(first, atol=0.01)


@pytest.mark.parametrize("quant", ["nf4", "none"])
def test_four_bit_weights_are_never_converted(oracle, quant):
    with pytest.raises(InputError, match=f"stored in nvfp4.*quant={quant}"):
        nibble.load(oracle.base, quant)


def test_a_model_without_experts_is_used_as_it_is_and_the_run_says_so(tmp_path):
    make_stock("llama").save_pretrained(tmp_path)
    (tmp_path / "tokens.jsonl").write_text('{"input_ids": [1, 2]}')
    command = [
        "score",
        "mario-tiny",
        f"model.base={tmp_path}",
        "--tokens",
        tmp_path / "tokens.jsonl",
        "--with",
        "engine",
    ]
    assert "has no routed experts, so nothing is quantized" in nibble_command(*command).stderr
    assert prepare_base(model_settings(tmp_path)).folder == tmp_path
    assert model_settings(tmp_path).lora.targets == ("attention", "mlp")


@pytest.mark.parametrize("kind", ["glm_moe_dsa", "qwen3_moe", "granitemoe"])
def test_the_first_layers_become_a_checkpoint_that_transformers_loads(tmp_path, kind):
    model = make_stock(kind, num_hidden_layers=4)
    model.save_pretrained(tmp_path)
    folder = prepare_base(model_settings(tmp_path, layers=2, quant="none")).folder
    del model.model.layers[2:]
    loaded, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(as_served(loaded), model)


@pytest.mark.parametrize("tool", [foreign.modelopt, foreign.compressed_tensors, foreign.fp8])
def test_the_first_layers_keep_their_bytes_and_their_description(tmp_path, tool):
    foreign.save_quantized(make_stock("glm_moe_dsa"), tmp_path, tool, foreign.EVERYTHING)
    folder = prepare_base(model_settings(tmp_path, layers=2, quant="none" if tool is foreign.fp8 else "auto")).folder
    expected = {name: tensor for name, tensor in stored_in(tmp_path).items() if "layers.2." not in name}
    assert stored_in(folder).keys() == expected.keys()
    assert all(tensor.float().equal(expected[name].float()) for name, tensor in stored_in(folder).items())
    config, source = (json.loads((path / "config.json").read_text()) for path in (folder, tmp_path))
    assert config["quantization_config"] == source["quantization_config"]
    assert (config["num_hidden_layers"], len(config["indexer_types"]), config["scoring_func"]) == (2, 2, "sigmoid")


class _Hub(BaseHTTPRequestHandler):
    """Serves one folder to the real client, and notes what it downloads."""

    def do_GET(self):
        path, files = self.path.split("?")[0], sorted(filter(Path.is_file, self.server.folder.rglob("*")))
        if "/someone/tiny" not in path:
            return self.send_error(404)
        if "/resolve/" in path:
            name = unquote(path.partition("/resolve/")[2].partition("/")[2])
            body = (self.server.folder / name).read_bytes()
            if self.command == "GET":
                self.server.downloaded.add(name)
        elif "/tree/" in path:
            entries = [
                {
                    "type": "file",
                    "path": str(f.relative_to(self.server.folder)),
                    "size": f.stat().st_size,
                    "oid": _hash(f.read_bytes()),
                }
                for f in files
            ]
            body = json.dumps(entries).encode()
        else:
            body = json.dumps({"id": "someone/tiny", "sha": "a" * 40}).encode()
        self.send_response(200)
        for header in {"Content-Length": str(len(body)), "ETag": _hash(body), "X-Repo-Commit": "a" * 40}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


def _hash(content):
    return hashlib.sha1(content).hexdigest()


def run_with_hub(script, served, home):
    """The finished process, and the names of the files that it downloaded."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Hub) as hub:
        hub.folder, hub.downloaded = served, set()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(home), "HF_HUB_OFFLINE": "0"}
        result = subprocess.run(
            [sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True
        )
        hub.shutdown()
    return result, hub.downloaded


PREPARE = """
from nibble.policy.base.prepare import prepare_base
from nibble.policy.settings import ModelChoice
prepare_base(ModelChoice(base="someone/tiny", quant="{}"))""".format


@pytest.mark.slow
def test_no_code_and_no_weights_for_other_programs_are_downloaded(tmp_path):
    foreign.save_mxfp4(make_stock("gpt_oss"), served := tmp_path / "served")
    needed = {path.name for path in served.iterdir()}
    for name in ("original/model.safetensors", "original/config.json", "metal/model.bin", "tokenizer_own.py"):
        (served / name).parent.mkdir(exist_ok=True)
        (served / name).write_text(name)
    result, downloaded = run_with_hub(PREPARE("auto"), served, tmp_path)
    assert result.returncode == 0 and downloaded == needed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "quant", "named"),
    [
        ({"hidden_act": "gelu"}, "auto", "hidden_act is gelu"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "nf4", "never converted"),
    ],
)
def test_a_base_is_refused_before_its_weights_are_downloaded(tmp_path, changes, quant, named):
    make_stock("llama").save_pretrained(served := tmp_path / "served")
    edit_json(served / "config.json", **changes)
    result, downloaded = run_with_hub(PREPARE(quant), served, tmp_path)
    assert named in result.stderr and downloaded == {"config.json"}


@pytest.mark.slow
def test_only_the_shards_of_the_first_layers_are_downloaded(tmp_path):
    served = tmp_path / "served"
    make_stock("glm_moe_dsa", num_hidden_layers=5).save_pretrained(served, max_shard_size="200KB")
    AutoTokenizer.from_pretrained(prepare_base(model_settings()).folder).save_pretrained(served)
    shard_of = json.loads((served / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in shard_of.items() if not any(f"layers.{n}." in name for n in (2, 3, 4))}
    assert len(needed) < len(set(shard_of.values())) - 2
    script = """
from nibble.policy.base.prepare import prepare_base
from nibble.policy.base.source import find_source
from nibble.policy.settings import ModelChoice
print(prepare_base(ModelChoice(base="someone/tiny", layers=2)).folder)
find_source("someone/absent")"""
    result, downloaded = run_with_hub(script, served, tmp_path)
    assert "someone/absent is not a folder, and the hub did not give it" in result.stderr
    assert {name for name in downloaded if name.endswith(".safetensors")} == needed
    folder = result.stdout.strip()
    assert_same_logits(nibble.load(folder), nibble.load(prepare_base(model_settings(served, layers=2)).folder))
    assert AutoTokenizer.from_pretrained(folder).encode("run")
