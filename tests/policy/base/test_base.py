"""Reading bases as other tools wrote them, and refusing those that are not whole."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import nibble
from nibble.core.errors import InputError
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.source import find_source
from tests.support.builders import edit_json, make_trainer, model_settings, nibble_command, tiny_glm
from tests.support.engines.agreement import assert_library_and_trainer_match, assert_same_logits
from tests.support.models import foreign
from tests.support.models.oracle import as_served, save_sharded, stored_in
from tests.support.models.stock_models import make_stock

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_glm(), tmp_path / "base")


@pytest.mark.slow
@pytest.mark.parametrize("pattern", [foreign.EXPERTS, foreign.EVERYTHING, r"layers\.2\.mlp\.experts"])
@pytest.mark.parametrize("tool", [foreign.modelopt, foreign.compressed_tensors, foreign.fp8])
@pytest.mark.parametrize("kind", ["glm_moe_dsa", "qwen3_moe"])
def test_a_quantized_checkpoint_gives_the_logits_of_its_decoded_weights(tmp_path, kind, tool, pattern):
    expected = foreign.save_quantized(make_stock(kind), tmp_path, tool, pattern)
    assert_library_and_trainer_match(expected, tmp_path, quant="none" if tool is foreign.fp8 else "auto")


@pytest.mark.parametrize("published_names", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", ["glm_moe_dsa", "granitemoe"])
def test_an_unquantized_checkpoint_is_read_under_either_of_transformers_names(tmp_path, kind, dtype, published_names):
    make_stock(kind).to(dtype).save_pretrained(tmp_path, max_shard_size="100KB", save_original_format=published_names)
    expected = as_served(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    assert_same_logits(nibble.load(tmp_path, "none"), expected)


@pytest.mark.parametrize(
    ("tool", "codes"), [(foreign.modelopt, "weight"), (foreign.compressed_tensors, "weight_packed")]
)
def test_stored_bytes_are_taken_as_they_are(tmp_path, tool, codes):
    foreign.save_quantized(make_stock("glm_moe_dsa"), tmp_path, tool)
    gate, up, _ = Base(find_source(str(tmp_path))).read_experts("model.layers.1.mlp.experts").stacks
    stored = stored_in(tmp_path)
    assert up.codes[3].equal(stored[EXPERT.replace("weight", codes)])
    assert up.scales[3].equal(stored[f"{EXPERT}_scale"].view(torch.uint8))
    assert not up.global_scale_bits.equal(gate.global_scale_bits)


def test_fused_experts_may_be_in_fp8(tmp_path):
    expected = make_stock("granitemoe")
    expected.save_pretrained(tmp_path, save_original_format=False)
    tensors = stored_in(tmp_path)
    for name, stack in expected.state_dict().items():
        if stack.ndim == 3:
            parts, decoded = zip(*map(foreign.fp8, stack), strict=True)
            tensors |= {name + end: torch.stack([one[f"weight{end}"] for one in parts]) for end in ("", "_scale_inv")}
            stack.copy_(torch.stack(decoded))
    save_sharded(tmp_path, tensors)
    edit_json(tmp_path / "config.json", quantization_config=foreign.CONFIGS[foreign.fp8])
    assert_same_logits(nibble.load(tmp_path, "none"), expected)


def test_an_older_modelopt_export_is_described_only_by_its_own_file(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    assert_same_logits(nibble.load(folder), nibble.load("tiny-glm"))


def test_a_layer_past_the_last_is_skipped_only_if_it_is_mtp(folder):
    tensors = stored_in(folder)
    extra = {name.replace("layers.1.", "layers.2."): t.clone() for name, t in tensors.items() if "layers.1." in name}
    save_sharded(folder, tensors | extra)
    with pytest.raises(InputError, match=r"unexpected tensors, such as model\.layers\.2\."):
        nibble.load(folder)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert_same_logits(nibble.load(folder), nibble.load("tiny-glm"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{EXPERT}_scale_2": None}, f"lacks 1 tensors, such as {EXPERT}_scale_2"),
        ({"lm_head.weight": None}, "lacks 1 tensors, such as lm_head.weight"),
        ({"lm_head.pre_quant_scale": torch.ones(1)}, "unexpected tensors, such as lm_head.pre_quant_scale"),
        ({EXPERT: torch.ones(32, 64)}, rf"{EXPERT} is F32 \[32, 64\], not U8 \[32, 32\]"),
        ({"model.norm.weight": torch.full((64,), torch.nan)}, "model.norm.weight holds NaN"),
        ({f"{EXPERT}_scale": torch.full((32, 4), torch.nan).to(torch.float8_e4m3fn)}, f"{EXPERT} holds a NaN"),
        ({f"{EXPERT}_scale_2": torch.tensor(-1.0)}, f"{EXPERT} holds a NaN or negative scale"),
        ({f"{EXPERT}_scale_2": torch.tensor(torch.inf)}, f"{EXPERT} holds a NaN"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(folder, changes, message):
    save_sharded(folder, {name: t for name, t in (stored_in(folder) | changes).items() if t is not None})
    with pytest.raises(InputError, match=message):
        make_trainer(model_settings(folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "is a mamba model.*GLM-5.*Granite-MoE.*Llama.*Qwen3-MoE"),
        ({"quantization_config": {"quant_method": "gptq"}}, "stored with gptq"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}}, "NVFP4_AWQ"),
        ({"quantization_config": {"quant_method": "nibble", "format_version": 2}}, "upgrade nibble"),
        ({"hidden_size": "wide"}, "cannot read the config.json"),
        ({"scoring_func": "softmax"}, "scoring_func is softmax"),
        ({"rope_parameters": {"rope_type": "knot", "rope_theta": 10.0}}, "rope_type is knot"),
        ({"num_key_value_heads": 0}, "cannot (build a model|read the config.json)"),
    ],
)
def test_a_model_that_we_would_compute_wrongly_is_refused(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        make_trainer(model_settings(folder))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "is not a whole safetensors file"),
        (lambda path: path.write_bytes(b""), "is not a whole safetensors file"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n"), "is a Git LFS pointer"),
    ],
)
def test_a_damaged_shard_is_named_and_nothing_is_written(tmp_path, damage, message):
    make_stock("qwen3_moe").save_pretrained(folder := tmp_path / "base", max_shard_size="300KB")
    damage(shard := sorted(folder.glob("*.safetensors"))[1])
    train = ["train", "mario-tiny", f"model.base={folder}", f"run_dir={tmp_path / 'out'}"]
    for command in (train, ["quantize", folder, tmp_path / "out"]):
        assert f"{shard.name} {message}" in nibble_command(*command, status=2).stderr
    assert list(tmp_path.iterdir()) == [folder]
