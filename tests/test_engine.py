import pytest
import torch

from policy import sparse_attention
from policy.errors import InputError
from policy.stacks import PORTABLE, PackedStack
from rollout import embedded
from rollout.embedded import EmbeddedEngine
from rollout.engine import Request, Sampling
from tests.allocations import Allocations
from tests.builders import model_settings
from tests.oracle import TOP_K, VOCABULARY, logprobs_of, random_ids
from tests.stock_models import make_stock


@pytest.fixture
def engine(oracle):
    return EmbeddedEngine(model_settings(oracle.base))


def test_equal_prompts_are_computed_once_and_later_tokens_use_the_cache(engine):
    shapes = []
    engine.model.model.embed_tokens.register_forward_hook(lambda _, inputs, output: shapes.append(inputs[0].shape))
    requests = [Request(random_ids(20, seed % 2), seed) for seed in range(16)]
    engine.generate(requests, Sampling(1.0, 3, frozenset()), None)
    assert shapes == [(2, 20), (16, 1), (16, 1)]


@pytest.mark.parametrize("beyond", [0, 1])
def test_the_indexer_runs_only_if_the_last_token_sees_too_many_keys(engine, oracle, beyond):
    attention, calls = engine.model.model.layers[0].self_attn, []
    for module in (attention.indexer, attention.kv_b_proj):
        module.register_forward_hook(lambda module, inputs, output: calls.append(module))
    prompts = [random_ids(length, 0) for length in (2, TOP_K - 3 + beyond)]
    replies = engine.generate([Request(prompt, 0) for prompt in prompts], Sampling(1.0, 4, frozenset()), None)
    assert (calls.count(attention.indexer), calls.count(attention.kv_b_proj)) == (4 * beyond, 1)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.logprobs == pytest.approx(logprobs_of(oracle.stock, prompt + reply.ids)[-4:].tolist(), abs=1e-4)


def test_a_batch_is_bounded_by_its_padded_tokens(engine, monkeypatch):
    requests = [Request(random_ids(length, seed), seed) for seed, length in enumerate([5, 20, 5, 5, 70, 5, 5])]
    sampling, shapes = Sampling(1.0, 1, frozenset()), []
    together = engine.generate(requests, sampling, None)
    monkeypatch.setattr(embedded, "MAX_PREFILL_TOKENS", 60)
    engine.model.model.embed_tokens.register_forward_hook(lambda _, inputs, output: shapes.append(inputs[0].shape))
    assert [reply.ids for reply in engine.generate(requests, sampling, None)] == [reply.ids for reply in together]
    assert shapes == [(3, 20), (1, 5), (1, 70), (2, 5)]


def test_scoring_and_generating_make_nothing_square(engine, monkeypatch):
    monkeypatch.setattr(sparse_attention, "working_bytes", lambda device_type: 2**20)
    ids = random_ids(1024, 0)
    with Allocations() as made:
        engine.score(ids, None)
        engine.generate([Request(ids, 0), Request(ids[:900], 1)], Sampling(1.0, 2, frozenset()), None)
    assert made.most_elements < 0.8 * len(ids) ** 2


@pytest.mark.parametrize("kind", ["glm_moe_dsa", "granitemoe"])
def test_scores_match_transformers_without_the_whole_table_of_logits(tmp_path, monkeypatch, kind):
    stock, ids, rows = make_stock(kind), random_ids(30, 0), []
    stock.save_pretrained(tmp_path)
    engine = EmbeddedEngine(model_settings(tmp_path, quant="none"))
    monkeypatch.setattr(embedded, "working_bytes", lambda device_type: 100 * VOCABULARY)
    engine.model.lm_head.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[:-1].numel()))
    torch.testing.assert_close(torch.tensor(engine.score(ids, None)), logprobs_of(stock, ids), atol=1e-4, rtol=0)
    assert max(rows) < 10
    assert engine.score(ids[:1], None) == []


def test_the_recipes_matmul_is_used_or_refused_before_the_load(oracle, monkeypatch):
    model = EmbeddedEngine(model_settings(oracle.base, matmul="portable")).model
    assert {module.matmul.name for module in model.modules() if isinstance(module, PackedStack)} == {PORTABLE.name}
    monkeypatch.delattr(embedded, "load_model")
    with pytest.raises(InputError, match="needs a Blackwell GPU"):
        EmbeddedEngine(model_settings(oracle.base, matmul="transformer_engine"))
