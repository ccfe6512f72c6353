"""Adapters as other tools, and older versions of transformers, write them."""

import dataclasses
import json
import logging
import re

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file, save_file

import nibble
from nibble.core.errors import InputError
from nibble.policy.lora import peft_config
from tests.support.builders import edit_json
from tests.support.engines.agreement import assert_same_logits
from tests.support.models import foreign
from tests.support.models.oracle import stored_in
from tests.support.models.stock_models import make_stock, with_peft

VISION = "base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight"


@pytest.fixture
def saved(tmp_path):
    stock = make_stock("llama")
    stock.save_pretrained(tmp_path / "base")
    peft = with_peft(stock, target_modules=["q_proj", "down_proj", "lm_head"])
    peft.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    return peft


def load(folder):
    return nibble.load(folder / "base", "none", folder / "adapter")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "keys",
    [
        {"runtime_config": {"ephemeral_gpu_offload": False}, "loftq_config": {}, "modules_to_save": []},
        {"unsloth_training_method": "qlora", "unsloth_load_in_4bit": True},
        {"fan_in_fan_out": True, "lora_dropout": 0.1, "loftq_config": {"loftq_bits": 4}},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
    ],
    ids=["verl", "unsloth", "training only", "mica", "nora"],
)
def test_keys_that_change_nothing_in_peft_change_nothing_here(saved, tmp_path, keys):
    edit_json(tmp_path / "adapter" / "adapter_config.json", **keys)
    assert_same_logits(load(tmp_path), PeftModel.from_pretrained(make_stock("llama"), tmp_path / "adapter"))


def test_each_of_pefts_options_is_classified():
    listed = (peft_config._HONOURED, peft_config._HARMLESS, peft_config._ALLOWED_VALUES, peft_config._NOT_PLAIN)
    assert sorted(key for keys in listed for key in keys) == sorted(one.name for one in dataclasses.fields(LoraConfig))


def test_an_option_that_only_the_installed_peft_knows_is_refused(saved, tmp_path, monkeypatch):
    later = dataclasses.make_dataclass("LoraConfig", [("use_more", bool, False)], bases=(LoraConfig,))
    monkeypatch.setattr("peft.LoraConfig", later)
    edit_json(tmp_path / "adapter" / "adapter_config.json", use_more=False)
    assert_same_logits(load(tmp_path), saved)
    edit_json(tmp_path / "adapter" / "adapter_config.json", use_more=True)
    with pytest.raises(InputError, match="use_more"):
        load(tmp_path)


def test_a_pickled_adapter_is_read_if_it_holds_only_tensors(saved, tmp_path):
    (tmp_path / "adapter" / "adapter_model.safetensors").unlink()
    saved.save_pretrained(tmp_path / "adapter", safe_serialization=False, save_embedding_layers=True)
    assert_same_logits(load(tmp_path), saved)
    torch.save({"config": LoraConfig()}, tmp_path / "adapter" / "adapter_model.bin")
    with pytest.raises(InputError, match=r"adapter_model\.bin is damaged, or holds more than tensors"):
        load(tmp_path)


def rename(folder, old, new):
    foreign.edit_adapter(folder / "adapter", lambda found: {re.sub(old, new, key): one for key, one in found.items()})


@pytest.mark.parametrize(
    ("root", "head"), [("model.language_model.", "lm_head"), ("language_model.model.", "language_model.lm_head")]
)
def test_a_vision_models_names_are_read_and_its_tower_is_left_out(saved, tmp_path, caplog, root, head):
    rename(tmp_path, r"model\.(?=layers)", root)
    rename(tmp_path, "lm_head", head)
    foreign.edit_adapter(tmp_path / "adapter", lambda found: found | {VISION: torch.ones(4, 8)})
    pattern = rf"{root}layers\..*\.(q|down)_proj|{head}|.*\.qkv"
    edit_json(tmp_path / "adapter" / "adapter_config.json", target_modules=pattern)
    logging.getLogger("nibble").addHandler(caplog.handler)
    try:
        assert_same_logits(load(tmp_path), saved)
    finally:
        logging.getLogger("nibble").removeHandler(caplog.handler)
    assert f"such as {VISION}: they are left out" in caplog.text

    foreign.edit_adapter(tmp_path / "adapter", lambda found: {k: one for k, one in found.items() if "q_proj" not in k})
    with pytest.raises(InputError, match="lacks 4 of"):
        load(tmp_path)


def test_tinkers_all_linear_means_the_kinds_that_it_trained(saved, tmp_path):
    rename(tmp_path, "lm_head", "model.unembed_tokens")
    edit_json(tmp_path / "adapter" / "adapter_config.json", target_modules="all-linear")
    assert_same_logits(load(tmp_path), saved)


@pytest.mark.parametrize("kind", ["glm_moe_dsa", "mixtral", "qwen3_next", "gpt_oss", "gemma4_text"])
def test_all_linear_is_whatever_peft_makes_of_it(tmp_path, kind):
    """In some families it takes in the routers and the experts, and in GLM-5 the indexer too."""
    stock = make_stock(kind)
    stock.save_pretrained(tmp_path / "base")
    peft = with_peft(stock, target_modules="all-linear", target_parameters=None)
    peft.save_pretrained(tmp_path / "adapter")
    assert_same_logits(load(tmp_path), peft)


def test_a_factor_under_two_names_is_refused(saved, tmp_path):
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    save_file(load_file(path) | {"base_model.model.model.unembed_tokens.lora_A.weight": torch.ones(4, 64)}, path)
    with pytest.raises(InputError, match="which are one factor"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("mixtral", ["q_proj", "w1", "w2", "w3", "gate"]),
        ("minimax_m2", ["q_proj", "w1", "w2", "w3", "gate"]),
        ("olmoe", ["q_proj", "gate_proj", "up_proj", "down_proj", "gate"]),
        ("granitemoe", ["q_proj", "layer"]),
    ],
)
def test_names_from_when_each_expert_and_router_was_a_linear(tmp_path, kind, targets):
    """They are the published checkpoint's. The reference is that checkpoint, with each product added to it."""
    stock, generator, factors = make_stock(kind), torch.Generator().manual_seed(0), {}
    stock.save_pretrained(tmp_path / "base")
    stock.save_pretrained(tmp_path / "merged")
    merged = stored_in(tmp_path / "base")
    for name, weight in merged.items():
        if (module := name.removesuffix(".weight")).rpartition(".")[2] in targets:
            a, b = (0.08 * torch.randn(size, generator=generator) for size in ((4, weight.shape[1]), (len(weight), 4)))
            factors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
            weight += 3 * b @ a
    assert {key.split(".")[-3] for key in factors} == set(targets)
    save_file(merged, tmp_path / "merged" / "model.safetensors")
    (tmp_path / "adapter").mkdir()
    save_file(factors, tmp_path / "adapter" / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "target_modules": targets}
    (tmp_path / "adapter" / "adapter_config.json").write_text(json.dumps(config))
    assert_same_logits(load(tmp_path), type(stock).from_pretrained(tmp_path / "merged"))
