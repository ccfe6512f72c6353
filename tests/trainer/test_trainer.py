import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from nibble.core.errors import CheckFailed, InputError
from nibble.core.messages import Sample
from nibble.policy.lora.files import read_adapter
from nibble.policy.settings import TARGETS
from nibble.rl.loop import dapo_update, sft_update
from nibble.trainer.batching import pack_samples
from nibble.trainer.optimizer import Optimizer
from nibble.trainer.settings import DapoUpdateSettings, StageSettings
from tests.support.builders import (
    factors_of,
    gradients_of,
    leave_gradient,
    make_trainer,
    model_settings,
    same_bits,
    state_of,
    whole,
)
from tests.support.models.oracle import random_ids

SAMPLES = [whole(random_ids(length, seed)) for seed, length in enumerate([41, 30, 12, 25, 17, 38])]
PLAYED = [Sample(s.ids, s.targets, (-4.0,) * len(s.targets), (-1.0) ** i) for i, s in enumerate(SAMPLES)]


@pytest.fixture
def trainer(oracle):
    """Warm-started, with a bf16 adapter and fp32 masters."""
    return make_trainer(model_settings(oracle.base, oracle.adapter))


def test_one_micro_batch_and_four_give_the_same_gradient(trainer):
    assert [len(pack_samples(SAMPLES, budget)) for budget in (1000, 42)] == [1, 4]
    losses, gradients = [], []
    for budget in (1000, 42):
        trainer._token_budget = budget
        losses.append(leave_gradient(trainer, SAMPLES))
        gradients.append(gradients_of(trainer))
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    for name, gradient in gradients[0].items():
        assert (gradient - gradients[1][name]).norm() < 1e-5 * gradient.norm(), name


@pytest.mark.parametrize("dtype", ["auto", "fp32"])
def test_a_step_leaves_nothing_in_the_next_gradient(oracle, dtype):
    trainer = make_trainer(model_settings(oracle.base, oracle.adapter, dtype=dtype))
    assert sft_update(trainer, SAMPLES, lr=0.0) == sft_update(trainer, SAMPLES, lr=0.0)


def survives_a_step_at_rate_zero(oracle):
    trainer = make_trainer(model_settings(oracle.base, oracle.adapter))
    assert sft_update(trainer, SAMPLES, lr=0.0)["train/grad_norm"] > 0
    stored = {name: tensor.bfloat16() for name, tensor in read_adapter(oracle.adapter).items()}
    assert {factor.dtype for factor in factors_of(trainer).values()} == {torch.bfloat16}
    return same_bits(factors_of(trainer), stored)


def test_a_warm_start_survives_a_step_at_rate_zero(oracle):
    assert survives_a_step_at_rate_zero(oracle)


def test_and_would_not_without_the_master_resync(oracle, monkeypatch):
    monkeypatch.setattr(Optimizer, "resync_masters", lambda self: None)
    assert not survives_a_step_at_rate_zero(oracle)


def test_no_sft_optimizer_state_reaches_dapo(trainer, oracle, tmp_path):
    for _ in range(3):
        sft_update(trainer, SAMPLES, lr=1e-3)
    trainer.save(tmp_path)
    newcomer = make_trainer(model_settings(oracle.base, tmp_path / "adapter"))  # It has only the bf16 adapter.
    dapo = DapoUpdateSettings(lr=1e-3, minibatches=2)
    for each in (trainer, newcomer):
        each.start_stage(dapo)
        dapo_update(each, PLAYED, dapo, 1.0, step=1)
    assert same_bits(state_of(trainer), state_of(newcomer))
    assert trainer.optimizer.steps == 2


def test_updates_are_adamw_on_clipped_gradients_and_fp32_masters(trainer):
    settings = StageSettings(beta1=0.8, beta2=0.9, weight_decay=0.1, max_grad_norm=0.05)
    trainer.start_stage(settings)
    names = {factor: name for name, factor in trainer.adapter.parameters().items()}
    masters = {name: factor.detach().float() for factor, name in names.items()}
    adamw = torch.optim.AdamW(masters.values(), betas=(0.8, 0.9), weight_decay=0.1)
    for sample, lr in zip(SAMPLES, (1e-3, 1e-5, 2e-3), strict=False):
        leave_gradient(trainer, [sample])
        for factor, name in names.items():
            masters[name].grad = factor.main_grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(masters.values(), 0.05)
        adamw.param_groups[0]["lr"] = lr
        adamw.step()
        assert sft_update(trainer, [sample], lr)["train/grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
        assert norm > 0.05
    state = state_of(trainer)
    for factor, name in names.items():
        torch.testing.assert_close(state[f"{name}.master"], masters[name], atol=1e-7, rtol=1e-5)
        assert factor.equal(state[f"{name}.master"].bfloat16())


@pytest.mark.parametrize("dtype", ["auto", "fp32"])
def test_a_restored_trainer_goes_on_bit_for_bit(oracle, tmp_path, dtype):
    settings = model_settings(oracle.base, dtype=dtype)
    first, second = make_trainer(settings), make_trainer(settings)
    for _ in range(2):
        sft_update(first, SAMPLES, lr=1e-3)
    first.save(tmp_path)
    second.restore(tmp_path, StageSettings())
    assert sft_update(first, SAMPLES, lr=1e-3) == sft_update(second, SAMPLES, lr=1e-3)
    assert same_bits(state_of(first), state_of(second))


def test_a_step_with_no_groups_skips_the_optimizer(trainer):
    settings = DapoUpdateSettings(lr=1e-2)
    dapo_update(trainer, PLAYED, settings, 1.0, step=1)
    before = state_of(trainer)
    dapo_update(trainer, [], settings, 1.0, step=2)
    assert same_bits(before, state_of(trainer))


def test_a_gradient_that_is_not_finite_never_reaches_the_adapter(trainer):
    before = factors_of(trainer)
    poisoned = Sample((1, 2), (1,), (-1.0,), advantage=float("nan"))
    with pytest.raises(CheckFailed, match="not finite"):
        dapo_update(trainer, [poisoned], DapoUpdateSettings(), 1.0, step=1)
    assert same_bits(before, factors_of(trainer))


def test_every_factor_gets_a_gradient():
    trainer = make_trainer(model_settings())
    trainer.load_canary(TARGETS)
    trainer.check_gradients()
    # Two layers of five attention projections; a dense, a shared and a routed MLP of three; an A and a B for each.
    assert sum(bool(gradient.any()) for gradient in gradients_of(trainer).values()) == 2 * (2 * 5 + 3 * 3)


def test_a_factor_whose_linear_is_read_and_never_called_is_caught(trainer):
    trainer.model.body.layers[0].layer.self_attn.kv_b_proj._forward_hooks.clear()
    with pytest.raises(CheckFailed, match=r"kv_b_proj.* gets no gradient"):
        trainer.check_gradients()


def test_a_target_that_matches_nothing_is_an_error():
    with pytest.raises(InputError, match="target shared_experts matches no module"):
        make_trainer(model_settings(layers=1, lora={"targets": ["attention", "shared_experts"]}))


def test_equal_prompts_pass_once_and_only_targets_get_logits(trainer):
    prompt = random_ids(10, seed=0)
    samples = [Sample((*prompt, action), (10,)) for action in (3, 4, 3)] + [Sample(random_ids(30, 1), (5, 20))]
    sizes = []
    trainer.model.body.norm.register_forward_hook(lambda _, inputs, output: sizes.append(output.shape[1]))
    summarize = trainer.model.head._summarize
    trainer.model.head._summarize = lambda hidden, *rest: sizes.append(len(hidden)) or summarize(hidden, *rest)
    together = trainer.logprobs(samples)
    assert sizes == [10 + 20, 1 + 2]
    torch.testing.assert_close(together, torch.cat([trainer.logprobs([sample]) for sample in samples]))


def test_cost_follows_each_sample_and_not_the_pack(trainer):
    def operations(samples):
        with FlopCounterMode(display=False) as counter:
            trainer.logprobs(samples)
        return counter.get_flop_counts()["Global"][torch.ops.aten.bmm]

    long, short = [whole(random_ids(200, 0))], [whole(random_ids(20, seed)) for seed in range(1, 41)]
    assert operations(short) == 40 * operations(short[:1])
    assert operations(long + short) == operations(long) + operations(short)


def test_a_sample_over_the_budget_is_refused_and_not_cut():
    with pytest.raises(InputError, match=r"needs 40 tokens .* trainer\.token_budget is 39"):
        pack_samples(SAMPLES, 39)
