import pytest
import torch

from nibble.core.errors import InputError
from nibble.policy.layers import sparse_attention
from nibble.policy.quant.stacks import PORTABLE, PackedStack
from nibble.rollout.engines import embedded
from nibble.rollout.engines.embedded import EmbeddedEngine
from nibble.rollout.engines.interface import Request, Sampling
from tests.support.builders import model_settings
from tests.support.models.oracle import VOCABULARY, logprobs_of, random_ids
from tests.support.models.stock_models import make_stock
from tests.support.training.allocations import Allocations


@pytest.fixture
def engine(oracle):
    return EmbeddedEngine(model_settings(oracle.base))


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
