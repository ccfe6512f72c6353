"""What every engine must do, against transformers and PEFT."""

import shutil
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from nibble.core.errors import CheckFailed
from nibble.core.messages import Sample
from nibble.policy.base.checkpoint import Base
from nibble.policy.base.prepare import prepare_base
from nibble.policy.lora.adapter import Adapter
from nibble.policy.models.registry import FAMILIES
from nibble.policy.quant.quantization_config import modelopt_scheme
from nibble.rollout.engines.interface import Request, Sampling
from nibble.rollout.engines.kinds import make_engine
from nibble.rollout.engines.sglang.server_setup import ServerSetup
from nibble.rollout.settings import RolloutSettings
from tests.support.builders import edit_json, make_trainer, model_settings
from tests.support.models.oracle import logprobs_of, random_ids
from tests.support.training.forced_routes import as_routes, forward_with

TEMPERATURE, PROMPT = 0.7, 20
STOPS = frozenset(range(12))  # Among them is the base's own end token, as in a run.


@pytest.fixture(scope="module")
def model(oracle, tmp_path_factory):
    base = shutil.copytree(oracle.base, tmp_path_factory.mktemp("contract") / "base")
    unquantized = ["lm_head", "*.self_attn*", "*.shared_experts*", "model.layers.0.*"]
    keys = {"architectures": ["GlmMoeDsaForCausalLM"], "quantization_config": modelopt_scheme(unquantized).described}
    edit_json(base / "config.json", **FAMILIES["glm_moe_dsa"].serving.keys, **keys)
    return model_settings(base, oracle.adapter, device="cpu", dtype="fp32")


@pytest.fixture(scope="module", params=["embedded", pytest.param("sglang", marks=pytest.mark.slow)])
def engine(request, model):
    with closing(
        make_engine(model, RolloutSettings(engine=request.param, routing_replay=True), ServerSetup(), 128)
    ) as made:
        yield made


@pytest.fixture
def adapter(engine, oracle):
    engine.load_stored(oracle.adapter)
    engine.keep_only(str(oracle.adapter))
    return str(oracle.adapter)


def test_scores_are_transformers_without_the_adapter_and_pefts_with_it(engine, oracle, adapter):
    for length in (1, 2, 70):
        ids = random_ids(length, seed=length)
        for name, stock in ((None, oracle.stock), (adapter, oracle.peft)):
            assert engine.score(ids, name) == pytest.approx(logprobs_of(stock, ids).tolist(), abs=1e-4)


def test_scores_can_start_anywhere_and_take_the_last_id_of_the_vocabulary(engine, oracle):
    ids = (*random_ids(20, 1), engine.config.vocab_size - 1, 5)
    for start in (1, 19, 21):  # By the second time, the prompt is in the cache.
        expected = logprobs_of(oracle.stock, ids)[start - 1 :]
        assert engine.score(ids, None, start) == pytest.approx(expected.tolist(), abs=1e-4)


def test_sampled_log_probabilities_are_at_the_temperature(engine, oracle, adapter):
    requests = [Request(random_ids(length, length), length) for length in (1, 9, 30, 70)]
    for request, reply in zip(requests, engine.generate(requests, Sampling(0.7, 20, STOPS), adapter), strict=True):
        expected = logprobs_of(oracle.peft, request.prompt + reply.ids, 0.7)[-len(reply.ids) :]
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


def test_temperature_0_takes_the_likeliest_token_whatever_the_seed(engine, oracle, adapter):
    requests = [Request(random_ids(length, length), seed) for length in (1, 30) for seed in range(2)]
    for request, reply in zip(requests, engine.generate(requests, Sampling(0, 8, STOPS), adapter), strict=True):
        logits = oracle.peft(torch.tensor([request.prompt + reply.ids])).logits[0, len(request.prompt) - 1 : -1]
        logprobs, likeliest = logits.log_softmax(-1).max(-1)
        assert list(reply.ids) == likeliest.tolist()
        assert reply.logprobs == pytest.approx(logprobs.tolist(), abs=2e-4)


def test_tokens_are_drawn_from_the_models_whole_distribution(engine, oracle, request):
    draws = 20_000 if "embedded" in request.node.name else 1_500
    prompt, temperature = random_ids(6, seed=0), 0.5
    replies = engine.generate([Request(prompt, seed) for seed in range(draws)], Sampling(temperature, 1, STOPS), None)
    expected = draws * (oracle.stock(torch.tensor([prompt])).logits[0, -1].detach() / temperature).softmax(-1)
    counts = Counter(reply.ids[0] for reply in replies)
    for token, mean in enumerate(expected.tolist()):
        assert abs(counts[token] - mean) < 4.5 * mean**0.5 + 1
    tail = expected.argsort()[: int((expected.sort().values.cumsum(0) < 0.05 * draws).sum())]  # What top-p would cut.
    assert sum(counts[token] for token in tail.tolist()) == pytest.approx(float(expected[tail].sum()), rel=0.5)


def test_a_reply_depends_on_its_own_request_alone(engine):
    requests = [Request(random_ids(length, length), seed) for seed, length in enumerate([3, 20, 20, 20, 9, 1, 3] * 2)]
    sampling = Sampling(1.0, 10, STOPS)
    together = engine.generate(requests, sampling, None)
    assert [reply.ids for reply in together] == [engine.generate([one], sampling, None)[0].ids for one in requests]
    assert len({reply.ids for reply in together if len(reply.ids) > 1}) == sum(len(one.ids) > 1 for one in together)
    assert {reply.truncated for reply in together} == {True, False}
    for reply in together:
        assert not STOPS & set(reply.ids[:-1])
        assert len(reply.ids) == 10 if reply.truncated else reply.ids[-1] in STOPS


def test_routes_are_those_of_transformers_from_the_token_asked_for(engine, oracle):
    prompt = random_ids(70, 5)
    for start in (0, 66, 69):  # By the second time, the prompt is in the cache.
        (reply,) = engine.generate([Request(prompt, start, start)], Sampling(1.0, 5, STOPS), None)
        _, expected = forward_with(oracle.stock, prompt + reply.ids)
        assert as_routes(reply.routes, expected).sort().values.equal(expected[start:])


def test_a_reply_that_is_read_again_has_the_scores_and_routes_of_that_pass(engine, oracle):
    ids = random_ids(70, 6)
    _, expected = forward_with(oracle.stock, ids)
    for stale in (bytes(2 * expected.numel()), b""):
        again = engine.reread(Sample(ids, tuple(range(60, 70)), routes=stale), None)
        assert again.engine_logprobs == pytest.approx(logprobs_of(oracle.stock, ids)[59:].tolist(), abs=1e-4)
        assert as_routes(again.routes, expected).sort().values.equal(expected) if stale else not again.routes


def test_a_new_version_replaces_the_old_even_for_a_cached_prompt(engine, oracle, model, adapter):
    request, sampling = Request(random_ids(70, 6), 0), Sampling(1.0, 1, STOPS)
    engine.generate([request], sampling, adapter)
    zeros = Adapter.of(Base(prepare_base(model)), model, torch.float32)
    assert engine.load_adapter("zeros", zeros.shards()) == zeros.checksum()
    engine.keep_only("zeros")
    (reply,) = engine.generate([request], sampling, "zeros")
    assert reply.logprobs[0] == pytest.approx(
        float(logprobs_of(oracle.stock, request.prompt + reply.ids)[-1]), abs=1e-4
    )
    for name in (adapter, "v7"):
        with pytest.raises(CheckFailed, match="was asked for adapter"):
            engine.score((1, 2), name)


def warped(model, ids, top_p, top_k):
    """The log-probabilities of every word after the prompt, at each of the reply's tokens."""
    logits = model(torch.tensor([ids]), use_cache=False).logits[0, PROMPT - 1 : -1] / TEMPERATURE
    return TopKLogitsWarper(top_k or 10_000)(None, TopPLogitsWarper(top_p)(None, logits)).log_softmax(-1)


def as_sample(ids, logprobs, supports):
    return Sample(ids, tuple(range(PROMPT, len(ids))), logprobs, supports=supports)


@pytest.mark.parametrize(("top_p", "top_k"), [(0.9, None), (1.0, 5), (0.4, 7)])
def test_an_engine_samples_within_the_support_and_the_trainer_agrees(engine, adapter, model, oracle, top_p, top_k):
    requests = [Request(random_ids(PROMPT, seed // 2), seed) for seed in range(4)]
    replies = engine.generate(requests, Sampling(TEMPERATURE, 5, frozenset(), top_p, top_k), adapter)
    samples = [as_sample(a.prompt + b.ids, b.logprobs, b.supports) for a, b in zip(requests, replies, strict=True)]
    for sample in samples:
        expected = warped(oracle.peft, sample.ids, top_p, top_k).detach()
        for row, token, logprob, kept in zip(
            expected, sample.ids[PROMPT:], sample.engine_logprobs, sample.supports, strict=True
        ):
            assert sorted(np.frombuffer(kept, np.int32)) == row.isfinite().nonzero()[:, 0].tolist()
            assert logprob == pytest.approx(row[token].item(), abs=1e-4)

    trainer, sampled = make_trainer(model), np.concatenate([sample.engine_logprobs for sample in samples])
    assert np.abs(trainer.forward(samples, TEMPERATURE).logprobs - sampled).max() < 1e-4
    whole = [as_sample(sample.ids, sample.engine_logprobs, ()) for sample in samples]
    assert np.abs(trainer.forward(whole, TEMPERATURE).logprobs - sampled).mean() > 0.05
