"""Ways in which Megatron's defaults would train wrongly with no error.

Stale masters are in test_trainer.py, and the one that needs several ranks is in test_parallel.py.
"""

import pytest
import torch
from megatron.core.transformer.module import Float16Module

from nibble.rl.loop import sft_update
from nibble.trainer.settings import StageSettings
from tests.support.builders import (
    factors_of,
    gradients_of,
    leave_gradient,
    make_trainer,
    model_settings,
    same_bits,
)
from tests.trainer.test_trainer import SAMPLES


def warm_trainer(oracle, **options):
    return make_trainer(model_settings(oracle.base, oracle.adapter), **options)


def gradient(trainer):
    leave_gradient(trainer, SAMPLES)
    return gradients_of(trainer)


def test_recompute_over_a_frozen_embedding(oracle):
    """Megatron's own gives no gradient at all, as the first layer's input needs none."""
    torch.testing.assert_close(gradient(warm_trainer(oracle, recompute=True)), gradient(warm_trainer(oracle)))


def test_a_step_leaves_the_routers_bias_alone(oracle):
    trainer = warm_trainer(oracle)
    bias = trainer.model.body.layers[1].layer.mlp.gate.router.e_score_correction_bias
    before = bias.clone()
    sft_update(trainer, SAMPLES, lr=0.0)
    assert bias.equal(before)


@pytest.mark.parametrize(("settings", "kept"), [(StageSettings(), 1.0), (StageSettings(weight_decay=0.5), 0.5)])
def test_weight_decay_is_the_recipes_and_not_megatrons_default(oracle, settings, kept):
    trainer = warm_trainer(oracle)
    trainer.start_stage(settings)
    before = factors_of(trainer)
    trainer.optimizer.step(lr=1.0)
    assert same_bits(factors_of(trainer), {name: kept * factor for name, factor in before.items()})


@pytest.mark.parametrize("with_float16_module", [False, True])
def test_float16_module(oracle, with_float16_module):
    trainer = make_trainer(model_settings(oracle.base, dtype="bf16"))
    moe = trainer.model.body.layers[1].layer.mlp
    weights = moe.experts.routed.stacks[0].matrix(0)
    if with_float16_module:
        trainer.model.config.bf16 = True
        Float16Module(trainer.model.config, trainer.model)
    assert (moe.gate.router.weight.dtype == torch.float32) != with_float16_module
    assert (
        moe.experts.routed.stacks[0].matrix(0).equal(weights)
    )  # The scales are held as integers, which no cast touches.
