"""A real SGLang server follows the trainer's adapter, for each family."""

import json
import shutil

import pytest
import torch

from nibble.core.messages import Sample
from nibble.policy.base.source import find_description
from nibble.policy.models.registry import FAMILIES
from nibble.rl.loop import sft_update
from nibble.rollout.engines.interface import Request, Sampling
from nibble.rollout.engines.sglang.formats import unserved_targets
from nibble.rollout.engines.sglang.servable import check_servable
from nibble.rollout.settings import RolloutSettings
from tests.support.builders import edit_json, make_trainer, model_settings, tiny_glm, whole
from tests.support.engines.sglang_servers import users_server
from tests.support.local import TOKEN_BUDGET, LocalTrainer, local_rollouts
from tests.support.models import foreign
from tests.support.models.oracle import random_ids
from tests.support.models.published import WRAPPERS, rewrite, save_published
from tests.support.models.stock_models import KINDS, make_stock

_WIDE = dict(sliding_window=2 * TOKEN_BUDGET)
# The tiny models have options that SGLang ignores, and that are refused.
SERVABLE = {
    **dict.fromkeys(("qwen2", "mistral", "ministral"), _WIDE),
    "qwen3_moe": dict(mlp_only_layers=[]),
    "mixtral": dict(head_dim=None),
    "olmoe": dict(clip_qkv=None, rms_norm_eps=1e-5, num_key_value_heads=4),
    "gemma3_text": dict(tie_word_embeddings=True),
}
_SMALL_GEMMA = dict(
    enable_moe_block=False,
    hidden_size_per_layer_input=24,
    vocab_size_per_layer_input=448,
    num_hidden_layers=4,
    num_kv_shared_layers=2,
    layer_types=2 * ["sliding_attention", "full_attention"],
    use_double_wide_mlp=True,
)


def as_text(model, folder):
    model.save_pretrained(folder)


def with_tower(model, folder):
    """Where transformers writes a tower otherwise than its makers did, SGLang knows only their way."""
    save_published(model, folder)
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] == "kimi_k25":
        tower = dict(vt_hidden_size=32, mm_hidden_size=32, vt_num_attention_heads=2, vt_num_hidden_layers=1)
        edit_json(folder / "config.json", architectures=["KimiK25ForConditionalGeneration"], vision_config=tower)
    if config["model_type"] in ("kimi_k25", "gemma3"):
        rewrite(folder, lambda tensors: {name: one for name, one in tensors.items() if "language_model" in name})


def as_mixed(model, folder):
    """As NVIDIA's Qwen3.6. Its fused projections have equal scales, as here, where all have one largest weight."""
    for name, weight in model.state_dict().items():
        if "_proj" in name:
            weight[..., :: weight.shape[-2] // 2, 0] = 0.75
    save_published(model, folder)
    in_fp8 = r"language_model.*(self_attn\.\w_proj|in_proj_(qkv|z)|out_proj)"
    foreign.quantize_in_place(folder, {r"experts?\.|lm_head": foreign.modelopt, in_fp8: foreign.modelopt_fp8})


CASES = {
    **{kind: (kind, as_text, "auto", {}) for kind in KINDS if not FAMILIES[kind].serving.needs_tower},
    **{outer: (kind, with_tower, "none", {}) for kind, (outer, _) in WRAPPERS.items()},
    "gemma4_shared_keys": ("gemma4_text", as_text, "none", _SMALL_GEMMA),
    "gemma4_nvfp4": ("gemma4_text", with_tower, "nvfp4", {}),
    "gpt_oss": ("gpt_oss", as_text, "none", {}),
    "gpt_oss_mxfp4": ("gpt_oss", foreign.save_mxfp4, "auto", {}),
    "qwen3_nvfp4": ("qwen3", as_text, "nvfp4", {}),
    "qwen3_5_moe_mixed": ("qwen3_5_moe_text", as_mixed, "auto", {}),
}
SLOW = ("qwen3", "qwen3_5_moe_mixed")


def model_of(case, folder):
    """With the targets that SGLang can apply."""
    kind, save, quant, changes = CASES[case]
    save(make_stock(kind, vocab_size=448, **SERVABLE.get(kind, {}) | changes), folder)
    for path in [*tiny_glm().glob("tokenizer*"), *tiny_glm().glob("chat_template*")]:
        shutil.copy(path, folder)
    model = model_settings(folder, quant=quant, dtype="fp32", device="cpu")
    targets = [target for target in model.lora.targets if target not in unserved_targets(model)]
    return model.changed(lora={"rank": 4, "alpha": 10, "targets": targets})


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.slow if case in SLOW else pytest.mark.accept) for case in CASES]
)
def test_the_server_follows_a_moving_adapter(case, tmp_path):
    model = model_of(case, tmp_path)
    replays = bool(find_description(model.base).anatomy().routed)
    settings = RolloutSettings(engine="sglang", routing_replay=replays)
    check_servable(model, settings, False, TOKEN_BUDGET)

    trainer, ids, scores = LocalTrainer(make_trainer(model)), random_ids(40, seed=3), []
    with local_rollouts(model, settings) as rollouts:
        engine = rollouts.workers[0].engine
        tolerance = 0.05 if engine.is_bf16 else 1e-4  # SGLang has MXFP4 only in bf16.
        rollouts.prove_targets(trainer, model.lora.targets)
        trainer.load_first_adapter()
        for name in ("v1", "v2"):
            sft_update(trainer, [whole(ids)], 1e-2)
            rollouts.publish(trainer, name)
            scores.append(torch.tensor(trainer.score([ids])[0]))
            torch.testing.assert_close(torch.tensor(engine.score(ids, name)), scores[-1], atol=tolerance, rtol=0)

            prompt = ids
            for turn in range(2):  # The second goes on from a cached prefix.
                request = Request(prompt, turn, routes_from=0 if replays else None)
                (reply,) = engine.generate([request], Sampling(1.0, 8, frozenset()), name)
                sample = Sample(
                    prompt + reply.ids, tuple(range(len(prompt), len(prompt + reply.ids))), routes=reply.routes
                )
                assert bool(reply.routes) == replays
                assert list(reply.logprobs) == pytest.approx(trainer.scaled_logprobs([sample], 1.0), abs=tolerance)
                prompt = sample.ids + ids[:3]
        assert engine.reads_back
    assert (scores[1] - scores[0]).abs().mean() > 0.1


@pytest.mark.accept
@pytest.mark.parametrize("case", ["qwen3_next", "qwen3_5_moe", "gemma4_shared_keys", "gpt_oss"])
def test_two_ranks_each_apply_their_own_part(case, tmp_path):
    model = model_of(case, tmp_path)
    with users_server(model, sglang={"flags": ["--tp-size", "2"]}) as (server, _):
        settings = RolloutSettings(engine="sglang", sglang={"urls": [server.url]})
        with local_rollouts(model, settings, server.keys) as rollouts:
            rollouts.prove_targets(LocalTrainer(make_trainer(model)), model.lora.targets)
            assert rollouts.workers[0].engine.reads_back
