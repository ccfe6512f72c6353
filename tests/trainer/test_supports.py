"""Training on replies that were sampled with top-p or top-k."""

import pickle

import numpy as np
import pytest
import torch

from nibble.core.messages import Sample
from nibble.policy.lora.files import read_adapter
from nibble.trainer.batching import pack_samples
from tests.support.builders import gathered, make_trainer, model_settings
from tests.support.models.oracle import random_ids
from tests.support.training.ranks import on_ranks

TEMPERATURE, PROMPT = 0.7, 20


def as_sample(ids, logprobs, supports):
    return Sample(ids, tuple(range(PROMPT, len(ids))), logprobs, supports=supports)


def test_one_wide_support_does_not_widen_those_of_a_whole_pack():
    """Every rank holds all of a step's packs."""
    ids, one, wide = random_ids(PROMPT + 2000, 0), bytes(4), bytes(4 * 4096)
    (pack,) = pack_samples([as_sample(ids, (), (wide, *[one] * 1999))], 4096)
    assert len(pickle.dumps(pack)) < 500_000


def learnt(peers, settings, samples, layout):
    trainer = make_trainer(settings, peers=peers, **layout)
    result = trainer.forward_backward(samples, with_entropy_bonus, TEMPERATURE, None, True)
    return result.means["loss"], gathered(trainer, "gradient")


def with_entropy_bonus(tokens):
    return {"loss": -tokens.logprobs - 0.3 * tokens.entropies}


@pytest.mark.parametrize("layout", [{}, pytest.param(dict(ranks=2, tp=2), marks=pytest.mark.slow)])
def test_the_gradient_is_that_of_the_distribution_over_the_support(oracle, tmp_path, layout):
    """Two samples share their tokens and not their supports, and some supports lie in one rank's words."""
    ids = random_ids(PROMPT + 3, 0)
    kept = [[{token, (token + 1) % 96, 48 * (token // 48)} for token in ids[PROMPT:]]]
    kept.append([{token, *range(at, 96, 7)} for at, token in enumerate(ids[PROMPT:])])
    samples = [as_sample(ids, (), tuple(np.array([*words], np.int32).tobytes() for words in own)) for own in kept]

    def plain_loss(peft):
        logits, terms = peft(torch.tensor([ids]), use_cache=False).logits[0, PROMPT - 1 : -1] / TEMPERATURE, []
        for own in kept:
            for row, token, words in zip(logits, ids[PROMPT:], map(sorted, own), strict=True):
                among = torch.distributions.Categorical(logits=row[words])
                terms.append(-among.logits[words.index(token)] - 0.3 * among.entropy())
        return sum(terms) / len(terms)

    expected = oracle.save_gradient_as_adapter(plain_loss, tmp_path)
    arguments = model_settings(oracle.base, oracle.adapter, dtype="fp32"), samples, layout
    loss, gradients = on_ranks(2, learnt, *arguments)[0] if layout else learnt(None, *arguments)
    assert loss == pytest.approx(expected, abs=1e-5)
    for name, right in read_adapter(tmp_path).items():
        assert (gradients[name] - right).norm() < 1e-4 * right.norm(), name
