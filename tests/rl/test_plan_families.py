"""The planner's counts for each kind of layer, against what a trainer allocates and what transformers caches."""

import random

import pytest
import torch

from nibble.policy.settings import ModelSpec
from nibble.rl.loop import sft_update
from nibble.rl.plan.caches import cache_of
from nibble.rl.plan.layers import layer_shapes
from nibble.rl.plan.outline import outline_of
from nibble.rl.plan.ranks import Ranks
from nibble.trainer.parallel.layout import Layout
from tests.support.builders import make_trainer, model_settings, whole
from tests.support.models.stock_models import VOCABULARY, make_stock
from tests.support.training.allocations import Allocations, storages_of
from tests.support.training.ranks import on_ranks

TOKENS = 512
# In each, the part that the name gives outweighs the rest of the layer.
CASES = {
    "attention": ("qwen3", dict(intermediate_size=16, head_dim=64)),
    "windows and sinks": ("gpt_oss", dict(intermediate_size=16, head_dim=64, sliding_window=64, num_experts_per_tok=1)),
    "latent": ("deepseek_v3", dict(num_attention_heads=16, num_key_value_heads=16, num_experts_per_tok=1)),
    "delta net": ("qwen3_5_text", dict(linear_key_head_dim=32, linear_value_head_dim=64, linear_num_value_heads=4)),
    "MLP": ("llama", dict(intermediate_size=512)),
    "experts": ("qwen3_moe", dict(mlp_only_layers=[], num_experts_per_tok=4)),
    "experts with biases": ("gpt_oss", dict(sliding_window=64)),
    "norms": ("gemma4_text", dict(sliding_window=64, hidden_size=256)),
}


def peak_of_a_step(peers, settings, recompute, layout):
    trainer = make_trainer(settings, TOKENS, recompute, peers, **layout)
    sample = whole(tuple(random.Random(0).choices(range(VOCABULARY), k=TOKENS + 1)))
    with Allocations() as allocations:
        sft_update(trainer, [sample], lr=1e-4)
    return allocations.peak_bytes


def peaks_of_steps(peers, runs, layout):
    return {label: peak_of_a_step(peers, *run, layout) for label, run in runs.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "variants"), [({}, [("fp32", True), ("bf16", False)]), (dict(ranks=2, tp=2), [("bf16", True)])]
)
def test_a_step_allocates_what_was_planned(layout, variants, tmp_path):
    runs = {}
    for name, (kind, config) in CASES.items():
        make_stock(kind, **config).save_pretrained(tmp_path / name)
        for dtype, recompute in variants:
            runs[name, dtype] = model_settings(tmp_path / name, quant="none", dtype=dtype, lora={"rank": 2}), recompute
    measured = on_ranks(2, peaks_of_steps, runs, layout)[0] if layout else peaks_of_steps(None, runs, layout)

    planned = {}
    for label, (settings, recompute) in runs.items():
        ranks = Ranks(outline_of(settings, on_gpu=False), with_entropy=False)
        memory = ranks.memory(Layout(**layout), 0, TOKENS, recompute)
        planned[label] = memory.activation_bytes + max(memory.layer_bytes, memory.logit_bytes)
    assert planned == pytest.approx(measured, rel=0.15)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma4_text", "deepseek_v3", "qwen3_5_text"])
def test_a_cache_is_as_large_as_transformers_own(kind, tmp_path):
    (stock := make_stock(kind)).config.save_pretrained(tmp_path)
    with torch.no_grad():
        cache = stock(torch.zeros(1, 39, dtype=torch.long), use_cache=True).cache
        stock(torch.zeros(1, 1, dtype=torch.long), cache=cache)
    held = storages_of([vars(layer) for layer in cache.layers])
    measured = sum(storage.nbytes() for storage, tensor in held.items() if tensor.is_floating_point())

    outline = outline_of(ModelSpec(base=str(tmp_path), dtype="fp32"), on_gpu=False)
    layers = layer_shapes(outline.model.anatomy)
    planned, window = cache_of(outline, layers, gpus=1, index_key_bytes=0), max(one.mixer.window or 0 for one in layers)
    assert 40 * planned.token + window * planned.window_token + planned.state == measured
