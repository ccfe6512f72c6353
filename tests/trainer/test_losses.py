"""The objectives, against arithmetic done by hand and a plain computation on PEFT's model."""

import math

import numpy as np
import pytest
import torch

from nibble.core.messages import Sample
from nibble.policy.lora.files import read_adapter
from nibble.rl.advantages import advantages
from nibble.rl.loop import dapo_update
from nibble.trainer.losses import loss_of
from nibble.trainer.objectives import Tokens
from nibble.trainer.settings import DapoUpdateSettings, StageSettings
from tests.support.builders import gradients_of, make_trainer, model_settings
from tests.support.models.oracle import logprobs_of, random_ids


def test_advantages_use_the_sample_standard_deviation():
    # The mean is 3, and the squared distances add up to 14.
    assert advantages([1, 2, 3, 6]) == pytest.approx(
        [d / (math.sqrt(14 / 3) + 1e-6) for d in (-2, -1, 0, 3)], rel=1e-12
    )


@pytest.mark.parametrize("reward", [0.0, 0.1, 261.5, -1e15 / 3])
def test_a_constant_group_has_advantages_of_exactly_zero(reward):
    assert advantages([reward] * 7) == [0.0] * 7


def test_advantages_see_differences_that_fp32_would_lose():
    assert advantages([1e9, 1e9 + 1]) == pytest.approx([-(0.5**0.5), 0.5**0.5], rel=1e-5)


@pytest.mark.parametrize(
    ("ratio", "advantage", "trainer_over_engine", "loss", "slope", "is_clipped"),
    [
        (1.0, 2.0, 1.0, -2.0, -2.0, False),
        (1.25, 2.0, 1.0, -2.5, -2.5, False),  # Above PPO's 1.2, and inside clip-higher's 1.28.
        (1.5, 2.0, 1.0, -2.56, 0.0, True),
        (0.5, 2.0, 1.0, -1.0, -1.0, False),
        (0.75, -2.0, 1.0, 1.6, 0.0, True),
        (3.0, -2.0, 1.0, 6.0, 6.0, False),
        (11.0, -2.0, 1.0, 20.0, 0.0, False),  # The dual clip.
        (math.exp(200), -2.0, 1.0, 20.0, 0.0, False),  # It would overflow without the clamp.
        (1.0, 2.0, 0.5, -1.0, -1.0, False),
        (1.0, 2.0, 5.0, -4.0, -4.0, False),  # The importance weight stops at 2.
        (1.5, 0.0, 1.0, 0.0, 0.0, False),
    ],
)
def test_dapo_loss_of_one_token(ratio, advantage, trainer_over_engine, loss, slope, is_clipped):
    old = torch.tensor([-2.0])
    new = (old + math.log(ratio)).requires_grad_()
    engine, one = old - math.log(trainer_over_engine), torch.ones(1)
    tokens = Tokens(new, torch.zeros(1), old, engine, old, old, advantage * one, torch.tensor([0]), one, one)
    found, clipped, *_ = loss_of(DapoUpdateSettings(), 1)(tokens).values()
    found.backward()
    assert (found.item(), new.grad.item(), clipped.item()) == (pytest.approx(loss), pytest.approx(slope), is_clipped)


def uneven_samples(model, temperature):
    """Replies of different lengths, some with the same prompt, and one twice with different advantages."""
    shared = random_ids(9, seed=0)
    sequences = [(*shared, 5), (*shared, 6), (*shared, 5), (*shared, 5, 7, 8), random_ids(40, 1), random_ids(25, 2)]
    samples = []
    for number, ids in enumerate(sequences):
        targets = tuple(at for at in range(9, len(ids)) if at % 5)
        logprobs = logprobs_of(model, ids, temperature)[[at - 1 for at in targets]]
        engine = logprobs + torch.linspace(-1, 1, len(targets))
        samples.append(Sample(ids, targets, tuple(engine.tolist()), advantage=(-1.5) ** number))
    return samples


def test_dapo_gradient_is_that_of_the_mean_over_all_action_tokens(oracle, tmp_path):
    temperature, entropy_weight = 0.8, 0.1
    samples = uneven_samples(oracle.peft, temperature)
    count = sum(len(sample.targets) for sample in samples)
    shifts = torch.linspace(-0.6, 0.6, count)  # As if earlier updates had moved the policy, some past the clips.
    old = []

    def plain_loss(model):
        terms = []
        for sample in samples:
            logprobs = (model(torch.tensor([sample.ids]), use_cache=False).logits[0] / temperature).log_softmax(-1)
            for at, engine in zip(sample.targets, sample.engine_logprobs, strict=True):
                new = logprobs[at - 1, sample.ids[at]]
                old.append(new.item() + shifts[len(old)].item())
                ratio = (new - old[-1]).exp()
                gain = min(ratio * sample.advantage, ratio.clamp(0.8, 1.28) * sample.advantage)
                entropy = torch.distributions.Categorical(logits=logprobs[at - 1]).entropy()
                terms.append(-min(math.exp(old[-1] - engine), 2) * gain - entropy_weight * entropy)
        return sum(terms) / count

    expected_loss = oracle.save_gradient_as_adapter(plain_loss, tmp_path)
    trainer = make_trainer(model_settings(oracle.base, oracle.adapter), token_budget=40)
    objective = loss_of(DapoUpdateSettings(entropy=entropy_weight), 1)
    loss, clipped, *_ = trainer.forward_backward(samples, objective, temperature, np.array(old), True).means.values()
    assert loss == pytest.approx(expected_loss, abs=1e-5) and 0 < clipped < 1
    found = gradients_of(trainer)
    for name, expected in read_adapter(tmp_path).items():
        assert (found[name] - expected).norm() < 1e-4 * expected.norm(), name


def test_the_ratio_is_taken_against_the_policy_before_the_first_update(oracle):
    trainer = make_trainer(model_settings(oracle.base, oracle.adapter))
    samples = uneven_samples(oracle.peft, 1.0)
    assert dapo_update(trainer, samples, DapoUpdateSettings(lr=0.0, minibatches=4), 1.0, 1)["train/pg_clipfrac"] == 0
    assert dapo_update(trainer, samples, DapoUpdateSettings(lr=0.01, minibatches=1), 1.0, 1)["train/pg_clipfrac"] == 0
    assert dapo_update(trainer, samples, DapoUpdateSettings(lr=0.01, minibatches=4), 1.0, 1)["train/pg_clipfrac"] > 0


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [4, 8, 8, 8, 8, 8]), ("linear", [4, 8, 8, 6, 4, 2]), ("cosine", [4, 8, 8, 6.828427, 4, 1.171573])],
)
def test_learning_rate_schedule(schedule, rates):
    settings = StageSettings(steps=6, lr=8, warmup_steps=2, schedule=schedule)
    assert [settings.lr_at(step) for step in range(1, 7)] == pytest.approx(rates)
