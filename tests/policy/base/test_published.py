"""Every family in the layout that its makers publish: loaded, quantized and merged."""

import json
import re

import pytest
import torch
from transformers import FineGrainedFP8Config

import nibble
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.held import held_formats
from nibble.policy.base.prepare import prepare_base, quantize
from nibble.policy.base.source import find_description, find_source
from nibble.policy.lora.merge import write_merged
from tests.support.builders import edit_json, model_settings
from tests.support.engines.agreement import IDS, assert_same_logits, logits_of
from tests.support.models import foreign
from tests.support.models.oracle import decode_nvfp4, save_sharded, stored_in
from tests.support.models.published import WRAPPERS, load_published, rewrite, save_published
from tests.support.models.stock_models import KINDS, make_stock, with_peft

QUICK = ("qwen3_5_moe_text", "gpt_oss")
EVERY_KIND = [pytest.param(kind, marks=[] if kind in QUICK else [pytest.mark.slow]) for kind in KINDS]
TOWER = r"visual|vision|projector"


def stock_of(kind, **changes):
    return make_stock(kind, **changes, **({"final_logit_softcapping": None} if kind == "gemma3_text" else {}))


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_keeps_the_tower(copy, original):
    tower = {name: tensor for name, tensor in stored_in(original).items() if re.search(TOWER, name)}
    assert bool(tower) == ("text_config" in config_of(original))
    assert all(tensor.equal(tower[name]) for name, tensor in stored_in(copy).items() if name in tower)
    assert tower.keys() <= stored_in(copy).keys()
    for key in ("architectures", "model_type", "vision_config"):
        assert config_of(copy).get(key) == config_of(original).get(key)


def with_decoded_weights(stock, folder):
    """`stock`, given what the NVFP4 matrices in `folder` decode to. Each must be near the one that it replaces."""
    stored, weights = stored_in(folder), stock.state_dict()
    for module in (name.removesuffix(".weight_scale_2") for name in stored if name.endswith(".weight_scale_2")):
        decoded = decode_nvfp4(*(stored[f"{module}.weight{end}"] for end in ("", "_scale", "_scale_2")))
        own = re.sub(r".*layers\.", "model.layers.", module)
        if expert := re.fullmatch(r"(.*layers\.\d+\.).*experts\.(\d+)\.(\w+)", own):
            side = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}.get(expert[3])
            ending = "experts.down_proj" if side is None else "experts.gate_up_proj"
            (fused,) = (t[int(expert[2])] for n, t in weights.items() if n.startswith(expert[1]) and n.endswith(ending))
            if stock.config.model_type == "gpt_oss":
                matrix = fused.T if side is None else fused.T[side::2]
            else:
                matrix = fused if side is None else fused.chunk(2)[side]
        else:
            matrix = weights[f"{own}.weight"]
        assert (decoded - matrix).norm() < 0.12 * matrix.norm(), module
        matrix.copy_(decoded)
    return stock


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_it_loads_and_generates(tmp_path, kind):
    save_published(stock := stock_of(kind), tmp_path)
    model, prompt = nibble.load(tmp_path, "none"), torch.tensor([IDS[:15]])
    assert_same_logits(model, stock)
    assert model.generate(prompt, max_new_tokens=4).equal(stock.generate(prompt, max_new_tokens=4))
    assert find_description(str(tmp_path)).prefix == find_source(str(tmp_path)).prefix


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_it_is_quantized_with_its_tower_and_says_what_is_left_in_floats(tmp_path, kind):
    source, out = tmp_path / "source", tmp_path / "out"
    save_published(stock := stock_of(kind), source)
    has_experts = any(".experts." in name for name in stock.state_dict())
    quantize(str(source), out, "nvfp4")
    assert_keeps_the_tower(out, source)
    assert_same_logits(nibble.load(out), with_decoded_weights(stock, out))

    formats = Base(find_source(str(out))).formats
    assert formats == held_formats(find_description(str(out))) == held_formats(find_description(str(source)), "nvfp4")
    assert bool(held_formats(find_description(str(source)))) == has_experts
    wanted = r"\.experts\.\d" if has_experts else r"layers\.\d+\.(\w+\.\w+_proj|linear_attn\.in_proj_(qkv|z))$"
    ignored = [re.escape(one).replace(r"\*", ".*") for one in config_of(out)["quantization_config"]["ignore"]]
    for name, tensor in stored_in(out).items():
        if tensor.ndim == 2 and name.endswith(".weight"):
            module = name.removesuffix(".weight")
            is_packed = tensor.dtype == torch.uint8
            assert is_packed == bool(re.search(wanted, module) and not re.search(TOWER, module)), name
            assert is_packed != any(re.fullmatch(pattern, module) for pattern in ignored), name


def merge(folder, peft, as_fp8=False):
    peft.save_pretrained(folder / "adapter", save_embedding_layers=False)
    (folder / "merged").mkdir()
    write_merged(Base(find_source(str(folder / "base"))), folder / "adapter", folder / "merged", as_fp8)
    assert_keeps_the_tower(folder / "merged", folder / "base")
    return folder / "merged"


def assert_near(found, expected, base, share):
    """The gap is a small `share` of what the adapter changes."""
    assert (logits_of(found) - logits_of(expected)).abs().median() < share * (
        logits_of(base) - logits_of(expected)
    ).abs().median()


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_merge_opens_in_transformers_like_the_original(tmp_path, kind):
    save_published(stock := stock_of(kind), tmp_path / "base")
    folder = merge(tmp_path, peft := with_peft(stock))
    assert stored_in(folder).keys() == stored_in(tmp_path / "base").keys()
    assert_near(load_published(folder), peft, stock, 0.03)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_merge_in_fp8_opens_in_transformers_and_here(tmp_path, kind):
    save_published(stock := stock_of(kind), tmp_path / "base")
    folder = merge(tmp_path, peft := with_peft(stock), as_fp8=True)
    found = load_published(folder, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert_near(found, peft, stock, 0.4)
    assert_same_logits(nibble.load(folder, "none"), found)
    skipped = config_of(folder)["quantization_config"]["modules_to_not_convert"]
    for name, tensor in stored_in(folder).items():
        if tensor.ndim == 2 and name.endswith(".weight"):
            assert (tensor.dtype == torch.float8_e4m3fn) != any(name.startswith(f"{one}.") for one in skipped), name


@pytest.mark.parametrize("kind", [pytest.param(kind, marks=pytest.mark.slow) for kind in WRAPPERS])
def test_the_first_layers_under_a_prefix_are_a_checkpoint_like_the_original(tmp_path, kind):
    kinds = make_stock(kind).config.to_dict().get("layer_types")
    stock = stock_of(kind, num_hidden_layers=4, **({"layer_types": kinds[:2] * 2} if kinds else {}))
    save_published(stock, tmp_path, max_shard_size="150KB")
    folder = prepare_base(model_settings(tmp_path, layers=2, quant="none")).folder
    del stock.model.layers[2:]
    assert_keeps_the_tower(folder, tmp_path)
    assert_same_logits(load_published(folder), stock)
    assert_same_logits(nibble.load(folder, "none"), stock)


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize(
    ("kind", "modules", "routers"),
    [
        ("gemma3_text", ["lm_head"], []),
        ("gemma3_text", ["embed_tokens"], []),
        ("gpt_oss", ["lm_head"], ["mlp.router.weight"]),
        ("glm4_moe", ["embed_tokens"], ["mlp.gate.weight"]),
    ],
)
def test_a_merge_adds_lora_on_any_module_and_unties_what_it_must(tmp_path, kind, modules, routers):
    save_published(stock := stock_of(kind), tmp_path / "base")
    folder = merge(tmp_path, peft := with_peft(stock, target_modules=modules, target_parameters=routers))
    assert not config_of(folder)["tie_word_embeddings"]
    assert_near(load_published(folder), peft, stock, 0.03)
    assert_same_logits(nibble.load(folder, "none"), load_published(folder))


def test_a_merge_keeps_in_fp32_what_a_bf16_checkpoint_has_in_fp32(tmp_path):
    save_published(make_stock("qwen3_5_text").bfloat16(), tmp_path / "base")
    norm = "model.language_model.layers.0.linear_attn.norm.weight"
    rewrite(tmp_path / "base", lambda tensors: tensors | {norm: torch.rand(20)})
    merged = stored_in(merge(tmp_path, with_peft(make_stock("qwen3_5_text"))))
    assert merged.pop(norm).equal(stored_in(tmp_path / "base")[norm])
    in_fp32 = {name for name, tensor in merged.items() if tensor.dtype != torch.bfloat16}
    assert in_fp32 == {f"model.language_model.layers.{layer}.linear_attn.A_log" for layer in (0, 2)}


def test_a_quantized_tower_is_not_copied_under_another_description(tmp_path):
    save_published(make_stock("ministral3"), source := tmp_path / "source")
    foreign.quantize_in_place(source, {r"_proj\.": foreign.mistral_fp8})
    with pytest.raises(nibble.InputError, match="has a quantized tower"):
        quantize(str(source), tmp_path / "out", "nvfp4")


def test_the_first_layers_must_have_one_with_attention(tmp_path):
    make_stock("qwen3_5_text").config.save_pretrained(tmp_path)
    assert find_description(str(tmp_path)).fewest_layers(1) == 2
    with pytest.raises(nibble.InputError, match="no layer with attention: set it to 2 or more"):
        find_description(str(tmp_path), 1)


def test_shards_with_only_a_tower_or_mtp_are_not_read(tmp_path):
    save_published(stock := make_stock("qwen3_5_text"), tmp_path)
    save_sharded(tmp_path, {name: t for name, t in stored_in(tmp_path).items() if "visual" not in name})
    index = tmp_path / "model.safetensors.index.json"
    absent = {"model.visual.pos_embed.weight": "tower.safetensors", "mtp.fc.weight": "mtp.safetensors"}
    edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | absent)
    assert_same_logits(nibble.load(tmp_path), stock)


def test_qwens_experts_may_be_fused_under_its_prefix(tmp_path):
    save_published(stock := make_stock("qwen3_5_moe_text"), tmp_path, save_original_format=False)
    rewrite(tmp_path, lambda tensors: tensors | {"mtp.layers.0.mlp.gate.weight": torch.ones(2, 2)})
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in stored_in(tmp_path)
    assert_same_logits(nibble.load(tmp_path, "none"), stock)


def test_gemma_3s_config_may_leave_its_vocabulary_to_transformers(tmp_path):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    anatomy = find_description(str(tmp_path)).anatomy()
    assert anatomy.shapes["model.embed_tokens.weight"] == (262_208, 2560) and "lm_head.weight" not in anatomy.shapes


SHARING = dict(num_hidden_layers=6, layer_types=3 * ["sliding_attention", "full_attention"], num_kv_shared_layers=4)


def test_gemma_4s_unused_keys_are_skipped_and_its_first_layers_still_share_theirs(tmp_path):
    save_published(stock := make_stock("gemma4_unified_text", **SHARING), tmp_path)
    name = "model.language_model.layers.{}.self_attn.{}_proj.weight".format
    rewrite(tmp_path, lambda tensors: tensors | {name(2, "k"): torch.ones(112, 64)})
    assert_same_logits(nibble.load(tmp_path), stock)
    del stock.model.layers[4:]
    assert_same_logits(nibble.load(prepare_base(model_settings(tmp_path, layers=4)).folder), stock)
    with pytest.raises(nibble.InputError, match=r"must end in full attention: set it to one of \[2, 4, 6\]"):
        find_description(str(tmp_path), 3)
    assert [find_description(str(tmp_path)).fewest_layers(count) for count in (1, 3, 5)] == [2, 4, 6]
    rewrite(tmp_path, lambda tensors: tensors | {name(1, "v"): torch.ones(80, 64)})
    with pytest.raises(nibble.InputError, match="unexpected tensors"):
        nibble.load(tmp_path)


def test_gemma_4_with_inputs_for_each_layer_is_quantized_around_them_and_is_not_cut(tmp_path):
    per_layer = dict(hidden_size_per_layer_input=8, vocab_size_per_layer_input=96, enable_moe_block=False)
    save_published(stock := make_stock("gemma4_text", **per_layer), source := tmp_path / "source")
    quantize(str(source), out := tmp_path / "out", "nvfp4")
    assert_same_logits(nibble.load(out), with_decoded_weights(stock, out))
    assert Base(find_source(str(out))).formats == held_formats(find_description(str(out)))
    with pytest.raises(nibble.InputError, match=r"leave out model\.layers"):
        find_description(str(source), 1)


def test_kimi_is_read_without_its_code_and_copied_without_it(tmp_path, monkeypatch):
    source = tmp_path / "source"
    save_published(make_stock("deepseek_v3", moe_intermediate_size=96), source)
    expected = foreign.quantize_in_place(source, {foreign.EXPERTS: foreign.int4})
    frequencies = "language_model.model.layers.0.self_attn.rotary_emb.inv_freq"
    save_sharded(source, stored_in(source) | {frequencies: torch.ones(4)})
    config, code = config_of(source), {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    config["text_config"] |= code | {"model_type": "kimi_k2", "quantization_config": config.pop("quantization_config")}
    (source / "config.json").write_text(json.dumps(config | code))
    for name in ("own.py", "tokenizer_own.py", "tiktoken.model", "preprocessor_config.json"):
        (source / name).write_text("raise SystemExit")
    monkeypatch.setattr("builtins.input", pytest.fail)
    assert_same_logits(nibble.load(source), expected)

    folder = prepare_base(model_settings(source, layers=2)).folder
    assert (folder / "tiktoken.model").exists() and (folder / "preprocessor_config.json").exists()
    assert not list(folder.glob("*.py")) and "auto_map" not in (folder / "config.json").read_text()
    del expected.model.language_model.layers[2:]
    assert_same_logits(nibble.load(folder), expected)
