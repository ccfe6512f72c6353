"""The base stays packed, unchanged, and out of checkpoints."""

import gc
import warnings

import pytest
import torch
from safetensors.torch import load_file

from nibble.policy.layers.experts import RoutedExperts
from nibble.policy.layers.lora import Lora
from nibble.policy.settings import TARGETS
from nibble.rl.loop import dapo_update, sft_update
from nibble.rollout.engines.interface import Request, Sampling
from nibble.trainer.settings import DapoUpdateSettings
from tests.support.builders import (
    engine_like,
    factors_of,
    make_trainer,
    model_settings,
    same_bits,
    whole,
)
from tests.support.models.oracle import random_ids
from tests.trainer.test_trainer import PLAYED, SAMPLES

EXPERT_PARAMETERS = 8 * 3 * 64 * 32  # tiny-glm's one layer of experts.
SAMPLING = Sampling(1.0, 3, frozenset())


def base_tensors(model):
    factors = {factor for module in model.modules() if isinstance(module, Lora) for factor in module.parameters()}
    return {n: t for n, t in [*model.named_parameters(), *model.named_buffers()] if t not in factors}


def live_storages():
    gc.collect()
    with warnings.catch_warnings(action="ignore"):
        storages = [
            thing.untyped_storage() for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)
        ]
    return {storage.data_ptr(): storage for storage in storages if storage.device.type == "cpu"}


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 300], ids=["fused", "blas"])
@pytest.mark.parametrize("side", ["trainer", "engine"])
def test_experts_take_at_most_057_bytes_a_parameter(side, tokens):
    settings = model_settings(lora={"targets": ["attention"]})
    trainer = make_trainer(settings)
    engine = engine_like(trainer, settings)
    model = trainer.model if side == "trainer" else engine.model
    (experts,) = [module for module in model.modules() if isinstance(module, RoutedExperts)]
    rows = torch.randn(8 * tokens, 64, requires_grad=True)

    before, saved = live_storages(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        output = experts.run_sorted(rows, [tokens] * 8, torch.ones(len(rows)))
    assert saved
    activations = {t.untyped_storage().data_ptr() for t in [output, *saved] if len(t) == len(rows)}

    def bytes_held():
        """The module's own tensors, and any other that has appeared and is not a row for each token."""
        held = {pointer: storage for pointer, storage in live_storages().items() if pointer not in before}
        held |= {t.untyped_storage().data_ptr(): t.untyped_storage() for t in experts.state_dict().values()}
        return sum(storage.nbytes() for pointer, storage in held.items() if pointer not in activations)

    assert 0.5 <= bytes_held() / EXPERT_PARAMETERS <= 0.57
    torch.autograd.grad(output.sum(), rows)
    assert bytes_held() / EXPERT_PARAMETERS <= 0.57
    # Nor is there a dense copy elsewhere in the model: nothing else in tiny-glm is a stack of matrices.
    assert not [name for name, t in base_tensors(model).items() if t.ndim == 3 and t.is_floating_point()]


def test_training_and_playing_change_no_base_tensor_and_save_none(oracle, tmp_path):
    settings = model_settings(oracle.base)
    trainer = make_trainer(settings)
    engine = engine_like(trainer, settings)
    before = [{name: t.clone() for name, t in base_tensors(side.model).items()} for side in (trainer, engine)]
    assert any("correction_bias" in name for name in before[0]) and any("codes" in name for name in before[0])

    trainer.load_canary(TARGETS)
    first_adapter = factors_of(trainer)
    dapo = DapoUpdateSettings(lr=1e-2, weight_decay=0.1)
    sft_update(trainer, [*SAMPLES, whole(random_ids(300, 0))], lr=1e-2)
    trainer.start_stage(dapo)
    dapo_update(trainer, PLAYED, dapo, 1.0, step=1)
    engine.load_adapter("v2", trainer.adapter_shards())
    engine.generate([Request((1, 2, 3), 0)], SAMPLING, "v2")

    assert not any(factor.equal(first_adapter[name]) for name, factor in factors_of(trainer).items())
    for side, tensors in zip((trainer, engine), before, strict=True):
        assert same_bits(tensors, base_tensors(side.model))
    trainer.save(tmp_path)
    stored = [name for path in tmp_path.rglob("*.safetensors") for name in load_file(path)]
    assert len(stored) == 5 * len(first_adapter)  # Each factor, its master, two moments and a step.
    assert all(".lora_" in name for name in stored)
