"""Log-probabilities over GLM-5.2's 154,880 words, a few rows at a time."""

import pytest
import torch

from policy.messages import Sample
from tests.builders import make_trainer, model_settings
from tests.oracle import random_ids
from trainer.batching import pack_samples
from trainer.vocabulary import LOGITS_AT_ONCE, Words

WORDS = 154_880


@pytest.mark.parametrize("with_entropy", [False, True])
def test_they_match_the_plain_formula_and_no_logits_are_kept(with_entropy):
    make_trainer(model_settings())  # For Megatron's process groups.
    torch.manual_seed(0)
    ids = random_ids(101, seed=0, vocabulary=WORDS)
    samples = [Sample(ids, tuple(range(5, 101))), Sample((*ids[:100], 7), (40, 100))]  # They share their input.
    (pack,), head = pack_samples(samples, 100), Words(slice(0, WORDS), 8, torch.float32).requires_grad_(False)
    head.weight.normal_()
    hidden = torch.randn(100, 1, 8, requires_grad=True)

    sizes, summarize = [], head._summarize
    head._summarize = lambda rows, *rest: sizes.append(len(rows) * WORDS) or summarize(rows, *rest)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        found = head.score(hidden, pack, 0.7, with_entropy)[pack.target_order.argsort()]
    assert len(sizes) == 4 and max(sizes) <= LOGITS_AT_ONCE["cpu"] and max(saved) < WORDS

    everything = torch.distributions.Categorical(logits=hidden[:, 0].double() @ head.weight.double().T / 0.7)
    rows, words = torch.tensor([(at - 1, sample.ids[at]) for sample in samples for at in sample.targets]).T
    expected = torch.stack([everything.logits[rows, words], everything.entropy()[rows]], dim=1).float()
    found, expected = (scores[:, : 1 + with_entropy] for scores in (found, expected))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    found, expected = (torch.autograd.grad(scores.sum(), hidden)[0] for scores in (found, expected))
    assert (found - expected).norm() < 1e-4 * expected.norm()
