from collections import Counter

import pytest
import torch

from policy.errors import CheckFailed
from rollout.embedded import EmbeddedEngine
from rollout.engine import Request, Sampling
from tests.builders import model_settings
from tests.oracle import random_ids


@pytest.fixture
def engine(oracle):
    return EmbeddedEngine(model_settings(oracle.base))


def test_tokens_are_drawn_from_the_models_distribution(engine, oracle):
    prompt, draws, temperature = random_ids(6, seed=0), 20_000, 0.5
    replies = engine.generate(
        [Request(prompt, seed) for seed in range(draws)], Sampling(temperature, 1, frozenset()), None
    )
    expected = draws * (oracle.stock(torch.tensor([prompt])).logits[0, -1].detach() / temperature).softmax(-1)
    counts = Counter(reply.ids[0] for reply in replies)
    for token, mean in enumerate(expected.tolist()):
        assert abs(counts[token] - mean) < 4.5 * mean**0.5 + 1


def test_a_reply_depends_on_its_own_request_alone(engine):
    requests = [Request(random_ids(length, length), seed) for seed, length in enumerate([3, 20, 20, 20, 9, 1, 3])]
    sampling = Sampling(1.0, 10, frozenset(range(12)))
    together = engine.generate(requests, sampling, None)
    assert [reply.ids for reply in together] == [engine.generate([one], sampling, None)[0].ids for one in requests]
    assert len({reply.ids for reply in together}) == len(requests)
    assert {reply.truncated for reply in together} == {True, False}
    for reply in together:
        assert not sampling.stop_ids & set(reply.ids[:-1])
        assert len(reply.ids) == 10 if reply.truncated else reply.ids[-1] in sampling.stop_ids


def test_equal_prompts_are_computed_once_and_later_tokens_use_the_cache(engine):
    shapes = []
    engine.model.model.embed_tokens.register_forward_hook(lambda _, inputs, output: shapes.append(inputs[0].shape))
    requests = [Request(random_ids(20, seed % 2), seed) for seed in range(16)]
    engine.generate(requests, Sampling(1.0, 3, frozenset()), None)
    assert shapes == [(2, 20), (16, 1), (16, 1)]


def test_a_version_that_is_not_loaded_is_refused(engine):
    with pytest.raises(CheckFailed, match="asked for adapter v7"):
        engine.score((1, 2), "v7")
