import pytest
import torch
from safetensors.torch import load_file, save_file

from nibble.core.errors import InputError
from nibble.policy.settings import TARGETS, LoraSettings
from tests.support.builders import edit_json, factors_of, make_trainer, model_settings, same_bits

UP_A = "model.layers.1.mlp.experts.up_proj.lora_A.weight"


@pytest.fixture
def ours(tmp_path):
    trainer = make_trainer(model_settings(lora={"rank": 3, "alpha": 5, "targets": ["experts", "mlp"]}))
    trainer.load_canary(TARGETS)
    trainer.save(tmp_path)
    return tmp_path / "adapter", factors_of(trainer)


def test_a_warm_start_brings_its_values_and_its_settings(ours):
    folder, factors = ours
    settings = model_settings(warm_start=folder, lora={"rank": 3})
    assert settings.lora == LoraSettings(rank=3, alpha=5, targets=("mlp", "experts"))
    assert same_bits(factors_of(make_trainer(settings)), factors)
    assert load_file(folder / "adapter.safetensors")[UP_A].shape == (8, 3, 64)


@pytest.mark.parametrize(
    ("lora", "mend"),
    [({"rank": 16}, "rank=3"), ({"alpha": 6}, "alpha=5"), ({"targets": ["mlp"]}, r"targets=\[mlp,experts\]")],
)
def test_a_recipe_that_contradicts_the_warm_start_is_refused(ours, lora, mend):
    with pytest.raises(InputError, match=f"set model.lora.{mend}"):
        model_settings(warm_start=ours[0], lora=lora)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP_A: None}, f"lacks 1 of 12 tensors, such as {UP_A}"),
        ({"lm_head.lora_A.weight": torch.ones(1)}, "fit no module, such as lm_head"),
        ({UP_A: torch.ones(1, 3, 64)}, r"is \[1, 3, 64\], not \[8, 3, 64\]"),
        ({UP_A: torch.full((8, 3, 64), torch.nan)}, "holds NaN"),
        ({UP_A: torch.ones(8, 3, 64)}, "must share one A"),
    ],
)
def test_a_damaged_adapter_is_refused(ours, changes, message):
    folder, factors = ours
    save_file({name: t for name, t in (factors | changes).items() if t is not None}, folder / "adapter.safetensors")
    with pytest.raises(InputError, match=message):
        make_trainer(model_settings(warm_start=folder))


def test_a_later_format_is_refused(ours):
    edit_json(ours[0] / "adapter.json", format_version=2)
    with pytest.raises(InputError, match="format version 2"):
        model_settings(warm_start=ours[0])


def test_an_adapter_of_another_model_is_refused(oracle):
    with pytest.raises(InputError, match="made for this base"):
        make_trainer(model_settings("tiny-glm", oracle.adapter))
