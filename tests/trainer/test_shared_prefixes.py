"""The trainer computes a shared prefix once, and gets what PEFT gets from each sample alone."""

import random

import pytest
import torch

from nibble.core.messages import Sample
from nibble.policy.layers.sequences import PackLayout
from nibble.policy.lora.files import read_adapter
from nibble.policy.models.registry import FAMILIES
from nibble.rl.loop import dapo_update
from nibble.rl.watch.pass_metrics import GAP
from nibble.trainer.batching import MIN_SHARED, pack_samples
from nibble.trainer.settings import DapoUpdateSettings
from tests.support.builders import gradients_of, leave_gradient, make_trainer, model_settings
from tests.support.models.oracle import logprobs_of, random_ids
from tests.support.models.stock_models import QUICK_KINDS, make_stock, with_peft
from tests.support.training.forced_routes import EXPERTS, forward_with, played, random_routes
from tests.trainer.test_architectures import stored

SYSTEM, PROMPT, OTHER = random_ids(20, 0), random_ids(17, 1), random_ids(22, 2)
TREE = [  # Three levels, a sample that is another's prefix, a repeat, and two prefixes of nearly one length.
    SYSTEM + PROMPT + random_ids(9, 3),
    SYSTEM + PROMPT + random_ids(8, 4),
    SYSTEM + PROMPT + random_ids(8, 4),
    SYSTEM + PROMPT + (1,),
    SYSTEM + random_ids(9, 5),
    OTHER + random_ids(9, 6),
    OTHER + random_ids(3, 7),
    random_ids(12, 8),
]
TREE_TOKENS = 20 + 17 + 8 + 7 + 8 + 22 + 8 + 2 + 11


@pytest.mark.parametrize(
    ("kind", "changes", "recompute"),
    [*((kind, {}, False) for kind in QUICK_KINDS), ("glm_moe_dsa", {"index_topk": 24}, True)],
)
def test_the_gradient_is_that_of_each_sample_computed_alone(kind, changes, recompute, tmp_path):
    stock = make_stock(kind, **changes)
    peft = with_peft(stock)
    samples = [Sample(ids, tuple(range(2 + number, len(ids), 2))) for number, ids in enumerate(TREE)]
    samples = [Sample(sample.ids, (*sample.targets[:-1], len(sample.ids) - 1)) for sample in samples]
    expected = torch.cat([forward_with_grad(peft, sample) for sample in samples])
    factors = {name: factor for name, factor in peft.named_parameters() if factor.requires_grad}
    gradients = dict(zip(factors, torch.autograd.grad(-expected.mean(), list(factors.values())), strict=True))
    peft.save_pretrained(tmp_path / "gradient", state_dict=gradients, save_embedding_layers=False)

    trainer, tokens = make_trainer(stored(tmp_path, stock, peft), recompute=recompute), []
    trainer.model.body.norm.register_forward_hook(lambda _, inputs, output: tokens.append(output.shape[1]))
    torch.testing.assert_close(trainer.logprobs(samples), expected.detach(), atol=1e-4, rtol=0)
    leave_gradient(trainer, samples)
    assert tokens == [TREE_TOKENS] * 2
    found = gradients_of(trainer)
    for name, gradient in read_adapter(tmp_path / "gradient", FAMILIES[kind]).items():
        assert (found[name] - gradient).norm() < 1e-4 * gradient.norm(), name


def forward_with_grad(model, sample):
    logprobs = model(torch.tensor([sample.ids]), use_cache=False).logits[0].log_softmax(-1)
    return torch.stack([logprobs[at - 1, sample.ids[at]] for at in sample.targets])


def test_under_routing_replay_a_prefix_is_shared_only_as_far_as_its_routes_are(tmp_path):
    stock, ids = make_stock("glm_moe_dsa"), random_ids(41, 0)
    first = random_routes(40, 2, 2, seed=0)
    second = first.clone()
    second[25, 0] = (second[25, 0] + 1) % EXPERTS
    samples = [played(ids, routes) for routes in (first, second)]
    assert [len(pack.ids) for pack in pack_samples(samples, 100)] == [25 + 15 + 15]
    expected = torch.cat([forward_with(stock, ids, routes)[0].detach() for routes in (first, second)])
    torch.testing.assert_close(make_trainer(stored(tmp_path, stock)).logprobs(samples), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(20))
def test_every_target_is_predicted_from_exactly_its_own_tokens(seed):
    rng, sequences = random.Random(seed), [(0, 0)]
    for _ in range(30):
        stem = rng.choice(sequences)
        sequences.append(stem[: rng.randint(1, len(stem))] + tuple(rng.choices(range(3), k=rng.randint(1, 40))))
    samples = [Sample(ids, tuple(sorted(rng.sample(range(1, len(ids)), 1 + len(ids) // 9)))) for ids in sequences]
    expected = [sample.ids[: at + 1] for sample in samples for at in sample.targets]
    budget, ranks, multiple, found = rng.choice([200, 500, 5000]), rng.randint(1, 3), rng.randint(1, 4), {}
    packs = pack_samples(samples, budget, ranks, multiple)
    assert len(packs) % ranks == 0
    for pack in packs:
        assert len(pack.ids) % multiple == 0 and len(pack.ids) < budget + multiple
        layout, contexts = PackLayout.of(pack.lengths, pack.parents), {}
        for batch in layout.sequences:
            for queries, keys, seen in zip(batch.queries.tolist(), batch.keys, batch.seen.tolist(), strict=True):
                contexts |= {
                    row: pack.ids[keys[:count]].tolist() for row, count in zip(queries, seen, strict=True) if count
                }
        assert [len(contexts[row]) - 1 for row in range(len(pack.ids))] == layout.positions.tolist()
        for row, token, place in zip(pack.rows[pack.target_rows], pack.target_ids, pack.target_order, strict=True):
            found[int(place)] = (*contexts[int(row)], int(token))
    assert found == dict(enumerate(expected))


def test_a_group_stays_in_one_pack_where_the_packs_stay_even():
    prompts = [random_ids(3 * MIN_SHARED, seed) for seed in range(4)]
    samples = [Sample((*prompt, reply, 0), (len(prompt) + 1,)) for reply in range(8) for prompt in prompts]
    assert [len(pack.ids) for pack in pack_samples(samples, 1000, ranks=2)] == [2 * (3 * MIN_SHARED + 8)] * 2


@pytest.mark.parametrize(("minibatches", "passes"), [(1, [True]), (2, [False, True, True])])
def test_the_first_update_gives_its_own_old_logprobs(oracle, minibatches, passes):
    trainer, with_grad = make_trainer(model_settings(oracle.base, oracle.adapter)), []
    trainer.model.register_forward_hook(lambda *_: with_grad.append(torch.is_grad_enabled()))
    samples = [
        Sample(ids, tuple(range(1, len(ids))), tuple((logprobs_of(oracle.peft, ids) - 0.25).tolist()), 1.0)
        for ids in TREE
    ]
    report = dapo_update(trainer, samples, DapoUpdateSettings(lr=0.01, minibatches=minibatches), 1.0, step=1)
    assert with_grad == passes and report[GAP] == pytest.approx(0.25, abs=1e-4)
