"""The engine's routes, and the trainer's replay of them, against stock transformers with hooks on its routers."""

from dataclasses import replace

import pytest
import torch

from nibble.core.errors import CheckFailed
from nibble.policy.lora.files import read_adapter
from nibble.rl.loop import dapo_update
from nibble.rl.watch.pass_metrics import GAP
from nibble.rollout.engines import running_batch
from nibble.rollout.engines.embedded import EmbeddedEngine
from nibble.rollout.engines.interface import Request, Sampling
from nibble.trainer.batching import pack_samples
from nibble.trainer.settings import DapoUpdateSettings
from tests.support.builders import (
    factors_of,
    gap_to_engine,
    gradients_of,
    make_trainer,
    model_settings,
    same_bits,
)
from tests.support.models.oracle import random_ids
from tests.support.models.stock_models import make_stock, with_peft
from tests.support.training.forced_routes import EXPERTS, as_bytes, as_routes, forward_with, played, random_routes
from tests.trainer.test_architectures import stored

MODELS = {  # Each has two layers with experts.
    "glm": ("glm_moe_dsa", {}),
    "qwen": ("qwen3_moe", {}),
    "qwen-raw-weights": ("qwen3_moe", {"norm_topk_prob": False, "num_experts_per_tok": 3}),
    "granite": ("granitemoe", {}),
}
SEQUENCES = [random_ids(length, seed=length) for length in (2, 9, 9, 21, 30)]  # Two are equal.
DAPO = DapoUpdateSettings(lr=0.1, minibatches=2)


@pytest.fixture(scope="module", params=MODELS)
def adapted(request, tmp_path_factory):
    """PEFT's model, and the settings that read it."""
    kind, changes = MODELS[request.param]
    stock = make_stock(kind, **changes)
    peft = with_peft(stock)
    return peft, stored(tmp_path_factory.mktemp(kind), stock, peft)


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    stock = make_stock("glm_moe_dsa")
    return stock, stored(tmp_path_factory.mktemp("glm"), stock)


def test_the_engine_gives_the_experts_that_transformers_chooses(adapted, monkeypatch):
    peft, settings = adapted
    engine = EmbeddedEngine(settings)
    engine.load_adapter("v1", make_trainer(settings).adapter_shards())
    monkeypatch.setattr(running_batch, "MAX_BATCH", 6)
    asked = [(3, 0), (20, 0), (20, 7), (20, None), (1, 0), (20, 19), (9, 4), (3, 3)]
    requests = [Request(random_ids(length, length), seed, first) for seed, (length, first) in enumerate(asked)]
    for sampling in (Sampling(1.0, 1, frozenset()), Sampling(1.0, 5, frozenset(range(24)))):
        replies = engine.generate(requests, sampling, "v1")
        for request, reply in zip(requests, replies, strict=True):
            _, chosen = forward_with(peft, request.prompt + reply.ids)
            expected = chosen[:0] if request.routes_from is None else chosen[request.routes_from :]
            assert len(reply.routes) == 2 * expected.numel()
            assert not reply.routes or as_routes(reply.routes, chosen).sort().values.equal(expected)
    assert len({len(reply.ids) for reply in replies[:6]}) > 2, "replies should end at different times"


def forced_logprobs_and_gradients(peft, routes, folder):
    """The gradients are of the mean cross-entropy. PEFT stores them in place of the weights."""
    logprobs = [forward_with(peft, ids, forced)[0] for ids, forced in zip(SEQUENCES, routes, strict=True)]
    factors = {name: factor for name, factor in peft.named_parameters() if factor.requires_grad}
    gradients = torch.autograd.grad(-torch.cat(logprobs).mean(), list(factors.values()))
    peft.save_pretrained(folder, state_dict=dict(zip(factors, gradients, strict=True)), save_embedding_layers=False)
    return [part.detach() for part in logprobs], read_adapter(folder)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_trainer_computes_what_transformers_does_with_its_routers_forced(adapted, recompute, tmp_path):
    peft, settings = adapted
    top_k = peft.config.num_experts_per_tok
    routes = [random_routes(len(ids) - 1, 2, top_k, seed) for seed, ids in enumerate(SEQUENCES)]
    logprobs, gradients = forced_logprobs_and_gradients(peft, routes, tmp_path)
    samples = list(map(played, SEQUENCES, routes, logprobs))

    trainer = make_trainer(settings, token_budget=40, recompute=recompute)
    torch.testing.assert_close(trainer.logprobs(samples), torch.cat(logprobs), atol=1e-4, rtol=0)
    assert gap_to_engine(trainer, samples) < 1e-5
    assert gap_to_engine(trainer, [replace(sample, routes=b"") for sample in samples]) > 0.02

    # With ratios, weights and advantages of 1, DAPO's gradient is the cross-entropy's.
    unclipped = DapoUpdateSettings(lr=0.0, minibatches=1, max_grad_norm=1e9)
    trainer.start_stage(unclipped)
    assert dapo_update(trainer, samples, unclipped, 1.0, step=1)[GAP] < 1e-5
    found = gradients_of(trainer)
    assert found.keys() == gradients.keys()
    for name, expected in gradients.items():
        assert (found[name] - expected).norm() < 1e-4 * expected.norm(), name


@torch.no_grad()
def altered(model, ids, tokens):
    """The model's own routes in reverse order, with one expert replaced at `tokens` of the last layer.

    No router comes after that layer, so no other choice changes.
    """
    routes = forward_with(model, ids)[1].flip(-1)
    for token in tokens:
        routes[token, -1, 0] = min(set(range(EXPERTS)) - set(routes[token, -1].tolist()))
    return played(ids, routes)


def test_disagreement_is_the_share_of_pairs_whose_set_of_experts_differs(adapted):
    peft, settings = adapted
    twice, cut_short = altered(peft, SEQUENCES[1], [0, 7]), altered(peft, SEQUENCES[3], [3, 15])
    cut_short = replace(cut_short, targets=(10,), engine_logprobs=(-4.0,))  # So it has 10 tokens of input.
    samples = [twice, twice, cut_short, altered(peft, SEQUENCES[4], [])]
    trainer = make_trainer(settings, token_budget=30, recompute=True)
    metrics = dapo_update(trainer, samples, DAPO, 1.0, step=1)
    assert metrics["train/routing_disagreement"] == (2 + 2 + 1) / (2 * (8 + 8 + 10 + 29))
    for unrouted in ([], [replace(twice, routes=b"")]):
        assert "train/routing_disagreement" not in dapo_update(trainer, unrouted, DAPO, 1.0, step=2)


def test_samples_share_a_pass_only_if_their_inputs_have_equal_routes():
    ids, routes = SEQUENCES[1], random_routes(8, 2, 2, seed=0)
    first, other_end = played(ids, routes), played(ids, torch.cat([routes[:7], (routes[7:] + 1) % EXPERTS]))

    def tokens(*samples):
        return sum(len(pack.ids) for pack in pack_samples(samples, 100))

    assert tokens(first, played((*ids[:-1], 0), routes)) == 8
    assert tokens(first, other_end) == 16
    assert tokens(replace(first, targets=(7,)), replace(other_end, targets=(7,))) == 7


def with_experts(*experts):
    routes = random_routes(8, 2, 2, seed=0)
    routes[5, 1] = torch.tensor(experts)
    return as_bytes(routes)


@pytest.mark.parametrize(
    ("routes", "message"),
    [
        (b"", "routes in all 4 samples or in none, but 3 have them"),
        (with_experts(0, 1)[:-1], r"9 tokens should be 64 bytes, uint16 \[8, 2, 2\], but are 63"),
        (as_bytes(random_routes(9, 2, 2, seed=0)), "should be 64 bytes.* but are 72"),
        (with_experts(6, 0), r"token 5 in layer 2 should be 2 different experts below 6, but is \[0, 6\]"),
        (with_experts(65535, 0), r"but is \[0, 65535\]"),
        (with_experts(3, 3), r"but is \[3, 3\]"),
    ],
    ids=["missing", "short", "long", "out-of-range", "minus-one", "twice"],
)
def test_bad_routes_stop_the_step_before_any_update(glm, routes, message):
    trainer, good = make_trainer(glm[1]), played(SEQUENCES[1], random_routes(8, 2, 2, seed=1))
    before = factors_of(trainer)
    with pytest.raises(CheckFailed, match=message):
        dapo_update(trainer, [good, good, good, replace(good, routes=routes)], DAPO, 1.0, step=1)
    assert same_bits(factors_of(trainer), before)


def test_a_base_without_experts_has_no_routes(tmp_path):
    make_stock("llama").save_pretrained(tmp_path)
    settings = model_settings(tmp_path)
    (reply,) = EmbeddedEngine(settings).generate([Request((1, 2), 0, 0)], Sampling(1.0, 2, frozenset()), None)
    assert reply.routes == b""
    with pytest.raises(CheckFailed, match="should be 0 bytes"):
        make_trainer(settings).logprobs([played((1, 2), random_routes(1, 2, 2, seed=0))])
