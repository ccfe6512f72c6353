"""Adapters that PEFT saved give PEFT's logits, or are refused by name."""

import re
import shutil

import pytest
import torch
from peft import PeftModel

from nibble.core.errors import InputError
from tests.support.builders import edit_json, make_trainer, model_settings, nibble_command
from tests.support.engines.agreement import assert_library_and_trainer_match, assert_same_logits, logits_of
from tests.support.models import foreign
from tests.support.models.stock_models import make_stock, with_peft

NO_EXPERTS = {"target_parameters": []}
OPTIONS = {
    "plain": {},
    "rslora": {"use_rslora": True},
    "patterns": {
        "rank_pattern": {"o_proj": 2, r"layers\.2\.mlp\.experts\.down_proj": 7},
        "alpha_pattern": {"o_proj": 3},
    },
    "rslora with a rank pattern": {"use_rslora": True, "rank_pattern": {"gate_up_proj": 9}},
    "two projections": {"target_modules": ["o_proj", "kv_b_proj"], **NO_EXPERTS},
    "linear MLPs": NO_EXPERTS,
    "one layer": {"target_modules": ["o_proj"], "layers_to_transform": [1], **NO_EXPERTS},
    "a regex": {"target_modules": r".*self_attn\.q_._proj", **NO_EXPERTS},
    "exclusions": {"exclude_modules": ["q_a_proj"]},
    "bare MLP names, which PEFT turns into experts of twice the rank": {
        "target_modules": ["gate_proj", "up_proj", "down_proj"],
        **NO_EXPERTS,
    },
    "routed gate and up": {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]},
    "routed down": {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]},
}
O_PROJ = "base_model.model.model.layers.1.self_attn.o_proj.lora_A.weight"


def save_with_peft(folder, kind="glm_moe_dsa", **options):
    model = make_stock(kind)
    model.save_pretrained(folder / "base")
    adapted = with_peft(model, **options)
    adapted.save_pretrained(folder / "adapter", save_embedding_layers=False)
    assert (logits_of(adapted) - logits_of(model)).abs().max() > 0.01
    return adapted


@pytest.mark.slow
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_options_are_honoured(tmp_path, options):
    expected = save_with_peft(tmp_path, **options)
    assert_library_and_trainer_match(expected, tmp_path / "base", tmp_path / "adapter", "none")


def test_an_adapter_with_tensors_for_each_expert_keeps_its_two_as(tmp_path):
    expected = foreign.save_per_expert_adapter(make_stock("glm_moe_dsa"), tmp_path)
    assert_same_logits(PeftModel.from_pretrained(make_stock("glm_moe_dsa"), tmp_path / "adapter"), expected)
    assert_library_and_trainer_match(expected, tmp_path / "base", tmp_path / "adapter", "none")

    trainer = make_trainer(model_settings(tmp_path / "base", tmp_path / "adapter"))
    trainer.check_gradients()
    trainer.save(tmp_path / "saved")
    assert '"experts_share_gate_up_a": false' in (tmp_path / "saved" / "adapter" / "adapter.json").read_text()
    assert_library_and_trainer_match(expected, tmp_path / "base", tmp_path / "saved" / "adapter", "none")


@pytest.mark.parametrize(
    "dropped", [r"layers\.1\.mlp\.experts\.2\.up", r"experts\.5\.", r"layers\.2\.mlp\.experts", "o_proj"]
)
def test_a_missing_expert_or_kind_of_module_is_refused(tmp_path, dropped):
    foreign.save_per_expert_adapter(make_stock("glm_moe_dsa"), tmp_path)
    foreign.edit_adapter(
        tmp_path / "adapter", lambda found: {n: t for n, t in found.items() if not re.search(dropped, n)}
    )
    with pytest.raises(InputError, match=r"layers\.\d\.(mlp\.experts|self_attn)"):
        make_trainer(model_settings(tmp_path / "base", tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("use_dora", True),
        ("lora_bias", True),
        ("bias", "all"),
        ("modules_to_save", ["lm_head"]),
        ("trainable_token_indices", [1]),
        ("init_lora_weights", "pissa"),
        ("r", "8"),
        ("peft_type", "IA3"),
        ("rank_pattern", {"o_proj": "two"}),
        ("alpha_pattern", {"(": 2}),
        ("init_lora_weights", "lora_ga"),
        ("alora_invocation_tokens", [1]),
        ("layer_replication", [[0, 1], [0, 1]]),
        ("kasa_config", {}),
    ],
)
def test_any_other_option_that_changes_the_result_is_refused_by_name(oracle, tmp_path, option, value):
    folder = shutil.copytree(oracle.adapter, tmp_path / "peft")
    edit_json(folder / "adapter_config.json", **{option: value})
    with pytest.raises(InputError, match=option):
        model_settings(oracle.base, folder)


def without(part):
    return lambda found: {name: tensor for name, tensor in found.items() if part not in name}


@pytest.mark.parametrize(
    ("change", "override", "message"),
    [
        (without("lora"), None, "adapter_model.safetensors holds no tensors"),
        (without(O_PROJ), None, "such as model.layers.1.self_attn.o_proj.lora_A.weight"),
        (without("layers.3."), None, "such as model.layers.3."),
        (without(".experts."), None, "such as model.layers.1.mlp.experts."),
        (lambda found: found | {O_PROJ: found[O_PROJ] * torch.nan}, None, "o_proj.lora_A.weight holds NaN"),
        (
            lambda found: found | {"base_model.model.model.norm.weight": torch.ones(1)},
            None,
            "holds base_model.model.model.norm",
        ),
        (dict, "model.lora.rank=16", "has rank 4, but model.lora.rank is 16"),
        (dict, "model.base=tiny-glm", "made for this base"),
    ],
    ids=["empty", "one tensor", "one layer", "the experts", "nan", "norm", "rank", "another model"],
)
def test_a_bad_adapter_stops_training_with_status_2_and_no_run_folder(oracle, tmp_path, change, override, message):
    folder = shutil.copytree(oracle.adapter, tmp_path / "peft")
    foreign.edit_adapter(folder, change)
    keys = [f"run_dir={tmp_path / 'run'}", f"model.base={oracle.base}", f"model.warm_start={folder}", "model.lora={}"]
    error = nibble_command("train", "mario-tiny", *keys, *filter(None, [override]), status=2).stderr
    assert message in error and str(folder) in error
    assert list(tmp_path.iterdir()) == [folder]
