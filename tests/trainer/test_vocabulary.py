"""Log-probabilities over GLM-5.2's 154,880 words, a few rows at a time."""

import pytest
import torch

from nibble.core.messages import Sample
from nibble.policy.models.family import Logits
from nibble.trainer.batching import pack_samples
from nibble.trainer.model.vocabulary import LOGITS_AT_ONCE, VocabShard
from tests.support.builders import make_trainer, model_settings
from tests.support.models.oracle import random_ids

WORDS = 154_880


@pytest.mark.parametrize("with_entropy", [False, True])
def test_they_match_the_plain_formula_and_no_logits_are_kept(with_entropy):
    make_trainer(model_settings())  # For Megatron's process groups.
    torch.manual_seed(0)
    ids = random_ids(101, seed=0, vocabulary=WORDS)
    samples = [Sample(ids, tuple(range(5, 101))), Sample((*ids[:100], 7), (40, 100))]  # They share their input.
    linear = torch.nn.Linear(8, WORDS, bias=False).requires_grad_(False)
    linear.weight.normal_()
    (pack,), head = pack_samples(samples, 100), VocabShard(linear, slice(0, WORDS), Logits())
    hidden = torch.randn(100, 8, requires_grad=True)

    sizes, summarize = [], head._summarize
    head._summarize = lambda rows, *rest: sizes.append(len(rows) * WORDS) or summarize(rows, *rest)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        found = head.score(hidden, pack, 0.7, with_entropy)[pack.target_order.argsort()]
    assert len(sizes) == 4 and max(sizes) <= LOGITS_AT_ONCE["cpu"] and max(saved) < WORDS

    everything = torch.distributions.Categorical(logits=hidden.double() @ linear.weight.double().T / 0.7)
    rows, words = torch.tensor([(at - 1, sample.ids[at]) for sample in samples for at in sample.targets]).T
    expected = torch.stack([everything.logits[rows, words], everything.entropy()[rows]], dim=1).float()
    found, expected = (scores[:, : 1 + with_entropy] for scores in (found, expected))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    found, expected = (torch.autograd.grad(scores.sum(), hidden)[0] for scores in (found, expected))
    assert (found - expected).norm() < 1e-4 * expected.norm()
