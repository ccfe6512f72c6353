import fnmatch
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer

from nibble.policy.base import writer as base_writer
from nibble.policy.base.prepare import quantize
from nibble.policy.base.source import find_source
from tests.support.builders import nibble_command
from tests.support.engines.agreement import assert_library_and_trainer_match
from tests.support.models import foreign
from tests.support.models.oracle import decode_nvfp4, save_sharded, stored_in
from tests.support.models.stock_models import make_stock

MOES = ["glm_moe_dsa", "qwen3_moe", "granitemoe"]
EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


def expert_matrices(model):
    """Views of each expert's gate, up and down, with the start of their stored names."""
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            for expert, (gate_up, down) in enumerate(zip(module.gate_up_proj.data, module.down_proj.data, strict=True)):
                yield f"{name}.{expert}", (*gate_up.chunk(2), down)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def source(tmp_path):
    return shutil.copytree(find_source("tiny-glm").folder, tmp_path / "source")


@pytest.mark.parametrize(
    ("kind", "changes"), [*((kind, {}) for kind in MOES), ("qwen3_moe", {"moe_intermediate_size": 25})]
)
def test_nf4_gives_the_logits_of_bitsandbytes(tmp_path, kind, changes):
    model = make_stock(kind, **changes, experts_implementation="eager")
    model.save_pretrained(tmp_path / "source")
    nibble_command("quantize", tmp_path / "source", tmp_path / "nf4", "--format", "nf4")
    for _, matrices in expert_matrices(model):
        for matrix in matrices:
            matrix.copy_(foreign.through_nf4(matrix))
    assert_library_and_trainer_match(model, tmp_path / "nf4")


@pytest.mark.parametrize("kind", MOES)
def test_nvfp4_is_in_modelopts_layout_with_one_global_scale_for_gate_and_up(tmp_path, kind):
    model = make_stock(kind)
    model.save_pretrained(tmp_path / "source")
    nibble_command("quantize", tmp_path / "source", tmp_path / "nvfp4", "--format", "nvfp4")
    stored = stored_in(tmp_path / "nvfp4")
    projections = ("w1", "w3", "w2") if kind == "granitemoe" else ("gate_proj", "up_proj", "down_proj")
    for expert, (gate, up, down) in expert_matrices(model):
        largest = [torch.cat([gate, up]).abs().max()] * 2 + [down.abs().max()]
        for projection, matrix, amax in zip(projections, (gate, up, down), largest, strict=True):
            parts = [stored.pop(f"{expert}.{projection}.weight{suffix}") for suffix in ("", "_scale", "_scale_2")]
            assert parts[2] == amax / (6 * 448) and stored.pop(f"{expert}.{projection}.input_scale") == 1
            assert (decode_nvfp4(*parts) - matrix).norm() < 0.11 * matrix.norm()
            matrix.copy_(decode_nvfp4(*parts))
    assert_library_and_trainer_match(model, tmp_path / "nvfp4")

    unchanged = stored_in(tmp_path / "source")
    assert all(tensor.equal(unchanged[name]) for name, tensor in stored.items())
    ignored = json.loads((tmp_path / "nvfp4" / "hf_quant_config.json").read_text())["quantization"]["exclude_modules"]
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
            assert any(fnmatch.fnmatch(name, pattern) for pattern in ignored) != name.endswith(".experts"), name


def test_fp8_is_decoded_on_the_way(tmp_path):
    model = foreign.save_quantized(make_stock("qwen3_moe"), tmp_path / "fp8", foreign.fp8, r"_proj")
    nibble_command("quantize", tmp_path / "fp8", tmp_path / "nf4", "--format", "nf4")
    for _, matrices in expert_matrices(model):
        for matrix in matrices:
            matrix.copy_(foreign.through_nf4(matrix))
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = module.weight.data.bfloat16().float()
    assert_library_and_trainer_match(model, tmp_path / "nf4")


def test_the_tokenizer_and_its_chat_template_come_along(source, tmp_path):
    (source / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    nibble_command("quantize", source, tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "run"}], tokenize=False) == "<run>"


@pytest.mark.parametrize(
    ("error", "message"), [(KeyboardInterrupt, "interrupted"), (OSError("disk full"), "disk full")]
)
def test_an_interrupted_job_goes_on_where_it_stopped(source, tmp_path, monkeypatch, error, message):
    written, write = [], base_writer.write_tensors

    def stop_at_the_third(path, tensors):
        written.append(path.name[:11])
        if len(written) == 3:
            path.with_suffix(".partial").write_text("half")
            raise error
        write(path, tensors)

    nibble_command("quantize", source, tmp_path / "unbroken")
    monkeypatch.setattr(base_writer, "write_tensors", stop_at_the_third)
    assert message in nibble_command("quantize", source, tmp_path / "out", status=1).stderr
    assert not (tmp_path / "out").exists()
    nibble_command("quantize", source, tmp_path / "out", "--device", "abacus", status=2)
    for _ in range(2):  # The second finds it done.
        nibble_command("quantize", source, tmp_path / "out")
    assert written == [f"model-0000{number}" for number in (1, 2, 3, 3, 4)]
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source", "unbroken"]
    (tmp_path / "out" / "tokenizer.json").unlink()
    assert "tokenizer.json has changed" in nibble_command("quantize", source, tmp_path / "out", status=2).stderr


def test_the_remains_of_another_job_are_not_used(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(base_writer, "write_json", lambda *args: (_ for _ in ()).throw(KeyboardInterrupt))
        nibble_command("quantize", source, tmp_path / "out", "--format", "nf4", status=1)
    for name in ("out", "unbroken"):
        nibble_command("quantize", source, tmp_path / name, "--format", "nvfp4")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_of_several_writers_one_does_the_work(source, tmp_path, monkeypatch):
    written, write = [], base_writer.write_tensors
    monkeypatch.setattr(base_writer, "write_tensors", lambda *args: written.append(write(*args)))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: quantize(str(source), tmp_path / "out", "nf4"), range(4)))
    assert len(written) == 4
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("form", ["nvfp4", "nf4"])
def test_a_weight_that_is_not_finite_is_refused_by_name(source, tmp_path, form, value):
    tensors = stored_in(source)
    tensors[EXPERT][7, 9] = value
    save_sharded(source, tensors)
    assert (
        f"{EXPERT} holds NaN" in nibble_command("quantize", source, tmp_path / "out", "--format", form, status=2).stderr
    )
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(
    ("form", "changes", "message"),
    [
        ("nvfp4", {"moe_intermediate_size": 24}, "down_proj.weight is [64, 24] for each expert, and NVFP4 needs rows"),
        (
            "nf4",
            {"moe_intermediate_size": 6, "hidden_size": 48},
            "gate_proj.weight is [6, 48] for each expert, and NF4",
        ),
    ],
)
def test_a_shape_that_the_format_cannot_hold_is_refused_by_name(tmp_path, form, changes, message):
    make_stock("qwen3_moe", **changes).save_pretrained(tmp_path / "source")
    assert (
        message in nibble_command("quantize", tmp_path / "source", tmp_path / "out", "--format", form, status=2).stderr
    )
    assert list(tmp_path.iterdir()) == [tmp_path / "source"]


def test_pointless_or_harmful_jobs_are_refused(source, oracle, tmp_path):
    before = contents(source)
    for arguments, message in [
        ((source, source), "already exists"),
        ((source, source / "config.json"), "already exists"),
        ((source, source / "config.json" / "out"), "cannot write in"),
        ((oracle.base, tmp_path / "out"), "already in nvfp4"),
        ((source, tmp_path / "out", "--device", "abacus"), "cannot compute on the device abacus"),
    ]:
        assert message in nibble_command("quantize", *arguments, status=2).stderr
    assert contents(source) == before and not (tmp_path / "out").exists()
