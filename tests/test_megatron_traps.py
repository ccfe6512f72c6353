"""Ways in which Megatron trains wrongly with no error. We do not, and each test shows that we would without our fix.

Stale masters and a skipped kv_b LoRA are in test_trainer.py. The two that need several ranks are in test_parallel.py.
"""

import pytest
import torch
from megatron.core.transformer.module import Float16Module

from tests.builders import factors_of, gradients_of, make_trainer, model_settings, same_bits
from tests.test_trainer import SAMPLES
from trainer import model, optimizer


def warm_trainer(oracle, **options):
    return make_trainer(model_settings(oracle.base, oracle.adapter), **options)


def gradient(trainer):
    trainer.accumulate_gradient(SAMPLES)
    return gradients_of(trainer)


def test_recompute_over_a_frozen_embedding(oracle, monkeypatch):
    torch.testing.assert_close(gradient(warm_trainer(oracle, recompute=True)), gradient(warm_trainer(oracle)))
    monkeypatch.setattr(model, "start_of_graph", lambda hidden: hidden)
    assert not any(tensor.any() for tensor in gradient(warm_trainer(oracle, recompute=True)).values())


def test_the_routers_bias_update(oracle, monkeypatch):
    def keeps_its_bias():
        trainer = warm_trainer(oracle)
        bias = trainer.model.decoder.layers[1].mlp.router.expert_bias
        before = bias.clone()
        trainer.sft_step(SAMPLES, lr=0.0)
        return bias.equal(before)

    assert keeps_its_bias()
    monkeypatch.delitem(model.FROZEN_MODEL_OPTIONS, "moe_router_bias_update_rate")
    assert not keeps_its_bias()


def test_dropout(oracle, monkeypatch):
    def repeats_itself():
        trainer = warm_trainer(oracle)
        return trainer.logprobs(SAMPLES).equal(trainer.logprobs(SAMPLES))

    assert repeats_itself()
    monkeypatch.delitem(model.FROZEN_MODEL_OPTIONS, "hidden_dropout")
    assert not repeats_itself()


def test_weight_decay(oracle, monkeypatch):
    def stays_put_with_no_gradient():
        trainer = warm_trainer(oracle)
        before = factors_of(trainer)
        trainer.optimizer.step(lr=1.0)
        return same_bits(factors_of(trainer), before)

    assert stays_put_with_no_gradient()
    config = optimizer.OptimizerConfig
    monkeypatch.setattr(optimizer, "OptimizerConfig", lambda weight_decay, **others: config(**others))
    assert not stays_put_with_no_gradient()


@pytest.mark.parametrize("with_float16_module", [False, True])
def test_float16_module(oracle, with_float16_module):
    trainer = make_trainer(model_settings(oracle.base, dtype="bf16"))
    moe = trainer.model.decoder.layers[1].mlp
    weights = moe.experts.routed.stacks[0].matrix(0)
    if with_float16_module:
        trainer.model.config.bf16 = True
        Float16Module(trainer.model.config, trainer.model)
    assert (moe.router.weight.dtype == torch.float32) != with_float16_module
    assert (
        moe.experts.routed.stacks[0].matrix(0).equal(weights)
    )  # The scales are held as integers, which no cast touches.
