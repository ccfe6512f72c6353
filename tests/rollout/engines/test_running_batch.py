"""The embedded engine's cache and scheduler. The cached values of every family are checked in test_architectures."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from nibble.core.errors import CheckFailed
from nibble.rollout.engines import running_batch
from nibble.rollout.engines.embedded import EmbeddedEngine
from nibble.rollout.engines.interface import Pausable, Request, Sampling, without_stragglers
from nibble.rollout.engines.request_queue import RequestQueue
from tests.support.builders import model_settings
from tests.support.models.oracle import TOP_K, logprobs_of, random_ids
from tests.support.models.stock_models import make_stock

THREE = Sampling(1.0, 3, frozenset())


@pytest.fixture
def engine(oracle):
    return EmbeddedEngine(model_settings(oracle.base))


def passes_of(engine):
    """A list that gets the number of tokens in each pass."""
    sizes = []
    engine.model.model.embed_tokens.register_forward_hook(lambda _, inputs, output: sizes.append(inputs[0].numel()))
    return sizes


def check_scores(stock, request, reply):
    expected = logprobs_of(stock, request.prompt + reply.ids)[len(request.prompt) - 1 :]
    assert reply.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_what_prompts_share_is_computed_once(engine):
    sizes, system = passes_of(engine), random_ids(20, 0)
    engine.generate([Request((*system, 1 + seed % 2, 7, 7), seed) for seed in range(16)], THREE, None)
    assert sizes == [20 + 2 * 3, 16, 16]


@pytest.mark.parametrize("kind", ["glm_moe_dsa", "qwen3_5_moe_text"])
def test_a_later_turn_computes_only_its_own_tokens_until_the_cache_is_cleared(tmp_path, kind):
    make_stock(kind).save_pretrained(tmp_path)
    engine = EmbeddedEngine(model_settings(tmp_path, quant="none"))
    sizes, requests = passes_of(engine), [Request(random_ids(10, seed), seed) for seed in range(12)]
    for _ in range(3):
        replies = engine.generate(requests, THREE, None)
        requests = [Request(one.prompt + reply.ids + (5, 6), 0) for one, reply in zip(requests, replies, strict=True)]
    assert sizes[3:] == [12 * 3, 12, 12] * 2  # The reply's last token, and the two new ones.
    engine.load_adapter("zeros", list(engine.adapter.shards()))
    engine.generate(requests[:1], THREE, None)
    assert sizes[-3] == len(requests[0].prompt)


def test_a_pass_has_a_bounded_number_of_prompt_tokens(engine, monkeypatch):
    monkeypatch.setattr(running_batch, "MAX_PREFILL_TOKENS", 30)
    sizes = passes_of(engine)
    requests = [Request((first,) * length, 0) for first, length in enumerate([5, 20, 5, 5, 70, 5, 5])]
    engine.generate(requests, Sampling(1.0, 1, frozenset()), None)
    assert sizes == [30, 5, 70, 10]


@pytest.mark.parametrize("seed", range(3))
def test_a_small_cache_stays_small_and_changes_no_reply(engine, oracle, seed, monkeypatch):
    monkeypatch.setattr(running_batch, "MAX_BATCH", 4)
    engine.cache_tokens, draw, stores, logits = 60, random.Random(seed), [], engine._logits
    monkeypatch.setattr(engine, "_logits", lambda store, *rest: stores.append(store.slots) or logits(store, *rest))
    known = [random_ids(12, 0)]
    for turn in range(6):
        prompts = [draw.choice(known)[: draw.randrange(1, 50)] + random_ids(draw.randrange(6), turn) for _ in range(7)]
        requests = [Request(prompt, draw.randrange(99), None, draw.randrange(1, 5)) for prompt in prompts]
        for request, reply in zip(requests, engine.generate(requests, THREE, None), strict=True):
            check_scores(oracle.stock, request, reply)
            known.append(request.prompt + reply.ids)
    assert 60 <= max(stores) <= 60 + 4 * 4


def test_with_room_for_half_the_episodes_about_half_go_on_from_the_cache(engine):
    sizes, requests = passes_of(engine), [Request((first,) * 40, 0) for first in range(8)]
    engine.cache_tokens = 200
    replies = engine.generate(requests, THREE, None)
    sizes.clear()
    engine.generate([Request(one.prompt + own.ids, 0) for one, own in zip(requests, replies, strict=True)], THREE, None)
    assert sum(sizes) <= 4 * 43 + 4 + 8 * 2


def test_a_straggler_stays_in_the_batch_while_the_others_take_their_next_turn(engine, oracle):
    sizes, slow = passes_of(engine), Request((9, 9), 0, None, 30)
    first = [Request((1,), 1), Request((2,), 2), slow]
    assert [bool(reply) for reply in engine.advance(first, THREE, None, without_stragglers(3))] == [True, True, False]
    assert sizes == [4, 3, 3] + [1] * 8
    sizes.clear()
    replies = engine.generate([Request((3, 3, 3), 1), slow], THREE, None)
    assert sizes == [4, 2, 2] + [1] * 16
    check_scores(oracle.stock, slow, replies[1])


def test_a_served_request_overtakes_a_long_one_at_another_temperature(engine):
    queue, has_begun = RequestQueue(False), threading.Event()
    engine.model.lm_head.register_forward_hook(lambda *_: has_begun.set())
    hot, cold = (Pausable(partial(engine.advance, sampling=Sampling(t, 3, frozenset()), adapter=None)) for t in (1, 0))
    with ThreadPoolExecutor(2) as threads:
        serving, long = threads.submit(queue.serve), threads.submit(queue.ask, Request((1,), 0, None, 10**5), hot)
        has_begun.wait()
        short = queue.ask(Request((2,), 0), cold)
        assert not long.done()
        queue.fail(KeyError())
    assert isinstance(serving.exception(), KeyError) and isinstance(long.exception(), KeyError)
    engine.forget()
    assert short.ids == engine.generate([Request((2,), 0)], Sampling(0, 3, frozenset()), None)[0].ids


def test_a_pass_that_fails_leaves_nothing_half_written(engine, oracle):
    request = Request(random_ids(20, 0), 0)
    with engine.model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        engine.generate([request], THREE, None)
    check_scores(oracle.stock, request, engine.generate([request], THREE, None)[0])


def test_the_indexer_runs_only_if_a_sequence_may_outgrow_its_top_k(oracle):
    engine, calls = EmbeddedEngine(model_settings(oracle.base), longest=TOP_K), []
    attention = engine.model.model.layers[0].self_attn
    for module in (attention.indexer, attention.kv_b_proj):
        module.register_forward_hook(lambda module, inputs, output: calls.append(module))
    request = Request(random_ids(TOP_K - 3, 0), 0)
    check_scores(oracle.stock, request, engine.generate([request], THREE, None)[0])
    assert calls == [attention.kv_b_proj]
    with pytest.raises(CheckFailed, match="longer sequence"):
        engine.generate([Request(random_ids(TOP_K, 0), 0)], THREE, None)
