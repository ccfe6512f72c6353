"""Bases in each format, and in several at once, against other tools' decoders."""

import json

import pytest
import torch
from peft import LoraConfig, get_peft_model

import nibble
from nibble.policy import library
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.held import held_formats, stored_formats
from nibble.policy.base.prepare import prepare_base
from nibble.policy.base.source import find_description, find_source
from nibble.policy.layers.packed_linear import PackedLinear
from nibble.trainer.parallel.layout import Layout, ModelGeometry
from tests.support.builders import engine_like, gathered, leave_gradient, make_trainer, model_settings, whole
from tests.support.engines.agreement import IDS, assert_same_logits, logits_of
from tests.support.models import foreign
from tests.support.models.oracle import logprobs_of, stored_in
from tests.support.models.published import save_published
from tests.support.models.stock_models import make_stock, with_peft
from tests.support.training.ranks import on_ranks


def mxfp4_gpt_oss(folder):
    return foreign.save_mxfp4(make_stock("gpt_oss", intermediate_size=192), folder)


def int4_deepseek(folder):
    return foreign.save_quantized(make_stock("deepseek_v3", moe_intermediate_size=128), folder, foreign.int4, "_proj")


def modelopt_mixed_qwen(folder):
    """As NVIDIA stores Qwen3.6."""
    make_stock("qwen3_5_moe_text", moe_intermediate_size=96, shared_expert_intermediate_size=160).save_pretrained(
        folder
    )
    attention = r"(self_attn\.\w_proj|in_proj_(qkv|z)|out_proj)\."
    return foreign.quantize_in_place(folder, {r"experts?\.|lm_head": foreign.modelopt, attention: foreign.modelopt_fp8})


def compressed_mixed_mixtral(folder):
    make_stock("mixtral", intermediate_size=192).save_pretrained(folder)
    tools = {r"\.w[13]\.": foreign.compressed_tensors, r"\.w2\.": foreign.int4, "self_attn": foreign.channel_fp8}
    return foreign.quantize_in_place(folder, tools)


def nvfp4_dense_with_biases(folder):
    stock = make_stock("llama", attention_bias=True, mlp_bias=True, vocab_size=97)
    return foreign.save_quantized(stock, folder, foreign.modelopt, foreign.EVERYTHING)


BASES = {
    mxfp4_gpt_oss: {"mxfp4"},
    int4_deepseek: {"int4"},
    modelopt_mixed_qwen: {"nvfp4"},
    compressed_mixed_mixtral: {"nvfp4", "int4"},
    nvfp4_dense_with_biases: {"nvfp4"},
}


def adapted(folder, save):
    peft = with_peft(save(folder / "base"))
    peft.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return peft, model_settings(folder / "base", folder / "adapter", dtype="fp32")


def assert_scores(found, peft):
    torch.testing.assert_close(torch.tensor(found), logprobs_of(peft, IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("save", BASES)
def test_library_trainer_and_engine_compute_on_the_stored_bytes(tmp_path, save):
    peft, settings = adapted(tmp_path, save)
    model, trainer = nibble.load(settings.base, adapter=settings.adapter), make_trainer(settings)
    engine = engine_like(trainer, settings)
    assert_same_logits(model, peft)
    assert_scores(trainer.score([IDS])[0], peft)
    assert_scores(engine.score(IDS, "v1"), peft)
    prompt = torch.tensor([IDS[:9]])
    assert model.generate(prompt, max_new_tokens=3).equal(peft.generate(prompt, max_new_tokens=3))

    formats = Base(find_source(settings.base)).formats
    assert set(formats.values()) == BASES[save] and formats == held_formats(find_description(settings.base))
    stored = stored_in(tmp_path / "base").items()
    codes = sum(t.nbytes for n, t in stored if t.dtype in (torch.uint8, torch.int32) and not n.endswith("_scales"))
    for one in (model, trainer.model, engine.model):
        assert sum(buffer.nbytes for name, buffer in one.named_buffers() if name.endswith(".codes")) == codes


def scores_and_gradients(peers, cases):
    found = []
    for settings, layout in cases:
        trainer = make_trainer(settings, peers=peers, **layout)
        leave_gradient(trainer, [whole(IDS)])
        found.append((trainer.score([IDS]), gathered(trainer, "gradient")))
    return found


@pytest.mark.slow
def test_they_are_cut_for_tensor_and_expert_tensor_parallelism(tmp_path):
    pefts, settings = zip(*(adapted(tmp_path / save.__name__, save) for save in BASES), strict=True)
    layouts = [dict(ranks=2, tp=2, etp=1 if save is nvfp4_dense_with_biases else 2) for save in BASES]
    found = on_ranks(2, scores_and_gradients, list(zip(settings, layouts, strict=True)))[0]
    alone = scores_and_gradients(None, [(one, {}) for one in settings])
    for peft, (scores, gradient), (_, expected) in zip(pefts, found, alone, strict=True):
        assert_scores(scores[0], peft)
        assert all((gradient[name] - tensor).norm() < 1e-4 * tensor.norm() for name, tensor in expected.items())


def test_configs_alone_tell_which_modules_are_in_fp8(tmp_path):
    modelopt_mixed_qwen(tmp_path)
    in_fp8 = {n for n, t in stored_in(tmp_path).items() if t.dtype == torch.float8_e4m3fn and n.endswith(".weight")}
    description = find_description(str(tmp_path))
    found = {name for name, form in stored_formats(description).items() if form == "fp8"}
    assert len(found) == 10 and found == {name.replace("language_model.", "") for name in in_fp8}


def test_mistrals_fp8_has_one_scale_for_a_matrix(tmp_path):
    save_published(make_stock("ministral3"), tmp_path)
    expected = foreign.quantize_in_place(tmp_path, {r"language_model.*_proj": foreign.mistral_fp8})
    assert_same_logits(nibble.load(tmp_path), expected)


@pytest.mark.parametrize("in_mxfp4", [True, False])
def test_a_rank_takes_only_its_own_part_of_gpt_osss_fused_experts(tmp_path, in_mxfp4, monkeypatch):
    stock = make_stock("gpt_oss", intermediate_size=192)
    foreign.save_mxfp4(stock, tmp_path) if in_mxfp4 else stock.save_pretrained(tmp_path)
    base, module, taken = Base(find_source(str(tmp_path))), "model.layers.1.mlp.experts", []
    everything, read = base.read_experts(module), base._tensors.read
    monkeypatch.setattr(base._tensors, "read", lambda *args: taken.append(read(*args)) or taken[-1])
    share = ModelGeometry(base.anatomy, base.formats).share(Layout(6, ep=3, etp=2), rank=3)  # The second of each.
    _, up, down = base.read_experts(module, share).stacks
    fused = stock.get_submodule(module)
    assert up.matrix(1).equal(fused.gate_up_proj[3].T[1::2][96:]) and down.matrix(0).equal(fused.down_proj[2, 96:].T)
    size = sum(part.untyped_storage().nbytes() for parts in taken for part in parts.values())
    assert size == pytest.approx(sum(buffer.nbytes for buffer in everything.buffers()) / 6, rel=0.02)


def test_the_first_layers_of_gpt_oss_keep_their_bytes(tmp_path):
    mxfp4_gpt_oss(tmp_path)
    copied = stored_in(prepare_base(model_settings(tmp_path, layers=1)).folder)
    expected = {name: tensor for name, tensor in stored_in(tmp_path).items() if "layers.1." not in name}
    assert copied.keys() == expected.keys() and all(tensor.equal(expected[name]) for name, tensor in copied.items())


def test_stock_peft_trains_over_packed_linears_as_over_decoded_ones(tmp_path):
    stock, gradients = nvfp4_dense_with_biases(tmp_path), []
    for base in (stock, nibble.load(tmp_path)):
        torch.manual_seed(0)
        model = get_peft_model(base, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
        model(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
        gradients.append({name: one.grad for name, one in model.named_parameters() if one.requires_grad})
    assert len(gradients[0]) == 2 * 2 * 7
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
    with pytest.raises(RuntimeError):  # In silence, the adapter would be lost.
        model.merge_and_unload()


@pytest.mark.parametrize("save", [mxfp4_gpt_oss, int4_deepseek, modelopt_mixed_qwen])
def test_an_automatic_map_is_planned_from_the_packed_size(tmp_path, save, monkeypatch):
    save(tmp_path)
    sizes = []

    def plan(model, *args, **keys):
        return sizes.append(model.get_memory_footprint()) or {"": "cpu"}

    monkeypatch.setattr(library, "infer_auto_device_map", plan)
    assert [nibble.load(tmp_path, device_map="auto").get_memory_footprint()] == sizes


def test_an_explicit_format_quantizes_a_dense_models_layers_as_bitsandbytes_does(tmp_path):
    (stock := make_stock("qwen2")).save_pretrained(tmp_path)
    assert_same_logits(nibble.load(tmp_path), stock)
    model = nibble.load(tmp_path, "nf4")
    for name, module in stock.named_modules():
        if isinstance(module, torch.nn.Linear):
            assert isinstance(model.get_submodule(name), PackedLinear) == (name != "lm_head")
            module.weight.data = module.weight.data if name == "lm_head" else foreign.through_nf4(module.weight.data)
    assert_same_logits(model, stock)
    assert (logits_of(nibble.load(tmp_path, "nf4", dtype="bf16")) - logits_of(stock)).abs().median() < 0.03
    assert_scores(make_trainer(model_settings(tmp_path, quant="nf4", dtype="fp32")).score([IDS])[0], stock)


def compressed(layout="pack-quantized", **changes):
    weights = dict(num_bits=4, type="int", strategy="group", group_size=32, symmetric=True) | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


@pytest.mark.parametrize(
    ("described", "named"),
    [
        (compressed(symmetric=False), "asymmetric int4"),
        (compressed(actorder="group"), "actorder=group"),
        (compressed(num_bits=8), "int8 with groups of 32"),
        (compressed(strategy="channel", group_size=None), "int4 with a scale for each channel"),
        (compressed("mxfp4-pack-quantized", type="float"), "mxfp4-pack-quantized"),
        (compressed() | {"config_groups": {"group_0": 4}}, "malformed"),
        ({"quant_method": "awq", "bits": 4}, "stored with awq"),
        ({"quant_method": "bitsandbytes"}, "stored with bitsandbytes"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
    ],
)
def test_a_format_that_nibble_cannot_read_is_refused_from_the_config_alone(tmp_path, described, named):
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 8, "quantization_config": described}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(nibble.InputError, match=named):
        nibble.load(tmp_path)


@pytest.mark.parametrize("quant", ["mxfp4", "int4"])
def test_a_format_that_nibble_only_reads_names_those_that_it_writes(quant):
    with pytest.raises(nibble.InputError, match=f"not stored in {quant}, and nibble quantizes only to nvfp4 and nf4"):
        nibble.load("tiny-glm", quant)
