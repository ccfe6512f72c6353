"""Distillation in the trainer: a second adapter on the same base, and the loss."""

import pytest
import torch

from nibble.core.messages import Sample
from nibble.policy.settings import TARGETS
from nibble.trainer.losses import loss_of
from nibble.trainer.objectives import Tokens
from nibble.trainer.settings import LOSSES, DapoUpdateSettings
from tests.support.builders import gradients_of, leave_gradient, make_trainer, model_settings, same_bits, whole
from tests.support.models.oracle import logprobs_of, random_ids
from tests.support.training.ranks import on_ranks

IDS = random_ids(20, 0)
OTHER_TARGETS = ["experts", "routers", "head", "embeddings"]


def around_the_teacher(peers, base, folder, targets, layout):
    trainer = make_trainer(model_settings(base, lora={"rank": 2, "targets": targets}), peers=peers, **layout)
    trainer.load_canary(tuple(targets))
    loss, gradient = leave_gradient(trainer, [whole(IDS)]), gradients_of(trainer)
    trainer.hold_teacher(folder)
    scores = trainer.teacher_forward([whole(IDS)], 0.7).logprobs
    assert leave_gradient(trainer, [whole(IDS)]) == loss and same_bits(gradients_of(trainer), gradient)
    return scores


@pytest.mark.parametrize(
    ("targets", "layout"),
    [
        (TARGETS, {}),
        (OTHER_TARGETS, {}),
        pytest.param(OTHER_TARGETS, dict(ranks=2, tp=2, ep=2), marks=pytest.mark.slow),
    ],
)
def test_a_teacher_of_another_rank_and_other_targets_scores_as_in_peft_and_leaves_no_trace(oracle, targets, layout):
    arguments = oracle.base, oracle.adapter, targets, layout
    scores = on_ranks(2, around_the_teacher, *arguments)[0] if layout else around_the_teacher(None, *arguments)
    assert scores == pytest.approx(logprobs_of(oracle.peft, IDS, 0.7).numpy(), abs=1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_the_expected_gradient_is_that_of_the_divergence_from_the_teacher(name):
    """Each word is a token of one episode, and counts by its probability."""
    logits, teacher = torch.tensor([0.3, -1.0, 2.0], requires_grad=True), torch.tensor([0.5, 0.3, 0.2]).log()
    logprobs, ones = logits.log_softmax(0), torch.ones(3)
    old, episode = logprobs.detach(), torch.zeros(3, dtype=torch.long)
    tokens = Tokens(logprobs, ones, old, old, old, teacher, 0 * ones, episode, 3 * ones, 3 * ones)
    found = loss_of(DapoUpdateSettings(loss=name, teacher={"adapter": "a", "weight": 2}), 3)(tokens)
    exact = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (logits, teacher)))
    ours, expected = (torch.autograd.grad(value, logits)[0] for value in (found["loss"] @ old.exp(), 2 * exact))
    assert torch.allclose(ours, expected, atol=1e-6) and torch.allclose(found["teacher_kl"] @ old.exp(), exact)


def test_each_target_has_its_own_advantage_and_teachers_score_in_any_pack():
    trainer = make_trainer(model_settings(), token_budget=8)
    samples = [
        Sample(IDS[:7], (2, 6), advantage=(1.0, 2.0), teacher_logprobs=(-3.0, -4.0)),
        Sample(IDS[7:15], (7,), advantage=5.0, teacher_logprobs=(-6.0,)),
    ]
    logprobs = trainer.forward(samples).logprobs
    dapo = DapoUpdateSettings(teacher={"adapter": "a", "reward_weight": 0.5}, importance_low=1, importance_high=1)
    expected = (logprobs + [3, 4, 6] - [0.5, 1, 2.5]).mean()  # noqa: RUF005
    assert trainer.forward_backward(samples, loss_of(dapo, 1)).means["loss"] == pytest.approx(expected, abs=1e-5)
