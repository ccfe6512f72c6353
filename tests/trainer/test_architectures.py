"""Every architecture, in the trainer and in the engine, against stock transformers and PEFT."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import nibble
from nibble.core.errors import InputError
from nibble.policy.lora.files import read_adapter
from nibble.policy.models.registry import FAMILIES
from nibble.policy.models.skeleton import make_config
from nibble.rl.loop import sft_update
from nibble.rollout.engines.embedded import EmbeddedEngine
from nibble.rollout.engines.interface import Request, Sampling
from tests.support.builders import (
    engine_like,
    gradients_of,
    leave_gradient,
    make_trainer,
    model_settings,
    whole,
)
from tests.support.models.oracle import logprobs_of, random_ids
from tests.support.models.stock_models import EVERY_KIND, QUICK_KINDS, SMALL_GEMMA_4, make_stock, with_peft

# 45 and 50 share a padded batch, and the budget makes two packs. With these seeds no router is near a tie, which
# rounding could break either way.
SEQUENCES = [random_ids(length, seed=length + 2) for length in (2, 7, 17, 45, 50, 91)]
TOKEN_BUDGET = 150


def rope(rope_type, **keys):
    return {"rope_parameters": {"rope_type": rope_type, "rope_theta": 1000.0, **keys}}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32)
YARN = rope("yarn", factor=4.0, original_max_position_embeddings=64)
VARIANTS = {
    "llama-3": ("llama", LLAMA3 | {"tie_word_embeddings": True}),
    "llama-linear-rope-one-kv-head": ("llama", rope("linear", factor=4.0) | {"num_key_value_heads": 1}),
    "llama-proportional-rope": ("llama", rope("proportional", partial_rotary_factor=0.5)),
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "qwen-yarn-raw-weights": ("qwen3_moe", YARN | {"norm_topk_prob": False, "attention_bias": True}),
    "qwen-sparse-step": ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "qwen-all-dense": ("qwen3_moe", {"mlp_only_layers": [0, 1, 2]}),
    "qwen-top-1": ("qwen3_moe", {"num_experts_per_tok": 1}),
    "qwen-top-1-raw-weights": ("qwen3_moe", {"num_experts_per_tok": 1, "norm_topk_prob": False}),
    "granite-top-1-untied": ("granitemoe", {"num_experts_per_tok": 1, "tie_word_embeddings": False}),
    "glm-tied": ("glm_moe_dsa", {"tie_word_embeddings": True}),
}
SLOW_VARIANTS = {
    "glm-yarn-top-1": ("glm_moe_dsa", YARN | {"num_experts_per_tok": 1, "norm_topk_prob": False}),
    "glm-biases-groups": ("glm_moe_dsa", {"attention_bias": True, "n_group": 2, "topk_group": 1}),
    "qwen-window": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8}),
    "qwen-dense-window": ("qwen3", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
    "qwen-next-dense-layer": ("qwen3_next", {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "mixtral-window-noise": ("mixtral", {"sliding_window": 8, "router_jitter_noise": 0.5, "attention_dropout": 0.5}),
    "deepseek-whole-queries": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    "gemma-4-small": ("gemma4_text", SMALL_GEMMA_4),
}
MODELS = [
    *(pytest.param(*kind.values, {}, id=kind.values[0], marks=kind.marks) for kind in EVERY_KIND),
    *(pytest.param(*variant, id=name) for name, variant in VARIANTS.items()),
    *(pytest.param(*variant, id=name, marks=pytest.mark.slow) for name, variant in SLOW_VARIANTS.items()),
]


def only(*modules, **lora_config):
    return {"target_modules": list(modules), "target_parameters": [], **lora_config}


PARTIAL_ADAPTERS = {
    "q-and-v": ("granitemoe", only("q_proj", "v_proj")),
    "gate-without-up": ("llama", only("gate_proj")),
    "up-without-gate": ("llama", only("up_proj", "down_proj")),
    "last-layer": ("llama", only("k_proj", "up_proj", layers_to_transform=[1])),
    "own-ranks": ("llama", {"rank_pattern": {"up_proj": 2, "o_proj": 7}, "alpha_pattern": {"gate_proj": 5}}),
    "routed-down": ("qwen3_moe", only("o_proj", target_parameters=["mlp.experts.down_proj"])),
    "shared-up": (
        "glm_moe_dsa",
        only("model.layers.1.self_attn.kv_b_proj", "model.layers.2.mlp.shared_experts.up_proj"),
    ),
}


def stored(folder, stock, peft=None, dtype="fp32", **keys):
    """The settings that read what transformers and PEFT save."""
    stock.save_pretrained(folder / "base")
    if peft is not None:
        peft.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return model_settings(folder / "base", peft and folder / "adapter", dtype=dtype, **{"quant": "none"} | keys)


def check_scores(trainer, engine, version, expected):
    for scores in (trainer.score(SEQUENCES), [engine.score(ids, version) for ids in SEQUENCES]):
        torch.testing.assert_close([torch.tensor(found) for found in scores], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("norm", ["q_a_layernorm", "kv_a_layernorm"])
def test_glms_latent_norms_have_the_configs_epsilon(tmp_path, norm):
    """The epsilon is about the latents' own variance, so that either norm alone shows."""
    served, ids = make_stock("glm_moe_dsa", rms_norm_eps=0.1), SEQUENCES[1]
    settings, expected = stored(tmp_path, served), logprobs_of(served, ids)
    found = [
        torch.tensor(make_trainer(settings).score([ids])[0]),
        torch.tensor(EmbeddedEngine(settings).score(ids, None)),
        logprobs_of(nibble.load(settings.base, "none"), ids),
    ]
    torch.testing.assert_close(found, [expected] * 3, atol=1e-4, rtol=0)

    for layer in AutoModelForCausalLM.from_pretrained(settings.base).model.layers:
        stock_epsilon = getattr(layer.self_attn, norm).variance_epsilon
        getattr(served.model.layers[layer.self_attn.layer_idx].self_attn, norm).variance_epsilon = stock_epsilon
    assert (logprobs_of(served, ids) - expected).abs().max() > 0.01, "transformers is mended: drop nibble's patch"


def logprobs_and_gradients_of(peft, folder):
    """The gradients are of the mean cross-entropy. PEFT stores them in place of the weights."""
    model, logprobs = copy.deepcopy(peft), []
    for ids in map(torch.tensor, SEQUENCES):
        logprobs.append(-F.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1], ids[1:], reduction="none"))
    (-torch.cat(logprobs).mean()).backward()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.grad
    model.save_pretrained(folder, save_embedding_layers=False)
    return logprobs, read_adapter(folder, FAMILIES[peft.config.model_type])


def check_against_peft(folder, stock, peft):
    settings = stored(folder, stock, peft)
    trainer = make_trainer(settings, TOKEN_BUDGET)
    engine = engine_like(trainer, settings)
    logprobs, gradients = logprobs_and_gradients_of(peft, folder / "gradients")
    check_scores(trainer, engine, "v1", logprobs)
    leave_gradient(trainer, [whole(ids) for ids in SEQUENCES])
    found = gradients_of(trainer)
    assert found.keys() == gradients.keys()
    for name, expected in gradients.items():
        assert (found[name] - expected).norm() < 1e-4 * expected.norm(), name
    return engine


def check_samples(engine, peft):
    """In the later turns, ragged prompts go on from the cache, beside replies that are still being decoded."""
    prompts = [random_ids(length, seed=length) for length in (1, 5, 5, 14, 40)]
    prompts.append((*prompts[-1][:30], 1, 2))
    requests = [Request(prompt, seed, None, 2 + 3 * (seed % 3)) for seed, prompt in enumerate(prompts)]
    for turn in range(3):
        replies = engine.advance(requests, Sampling(1.0, 8, frozenset()), "v1", lambda ended, passes: ended >= 4)
        for at, (request, reply) in enumerate(zip(requests, replies, strict=True)):
            if reply:
                expected = logprobs_of(peft, ids := request.prompt + reply.ids)[len(request.prompt) - 1 :]
                torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=1e-4, rtol=0)
                requests[at] = Request(ids + random_ids(8 + at, turn), at, None, request.max_tokens)


@pytest.mark.parametrize(("kind", "changes"), MODELS)
def test_scores_gradients_and_samples_match_transformers_and_peft(tmp_path, kind, changes):
    stock = make_stock(kind, **changes)
    peft = with_peft(stock)
    engine = check_against_peft(tmp_path, stock, peft)
    check_samples(engine, peft)


@pytest.mark.parametrize(("kind", "lora_config"), PARTIAL_ADAPTERS.values(), ids=PARTIAL_ADAPTERS)
def test_an_adapter_may_cover_any_modules_at_any_ranks(tmp_path, kind, lora_config):
    stock = make_stock(kind)
    check_against_peft(tmp_path, stock, with_peft(stock, **lora_config))


@pytest.mark.parametrize("kind", QUICK_KINDS)
def test_a_base_alone_matches_transformers(tmp_path, kind):
    stock = make_stock(kind)
    settings = stored(tmp_path, stock)
    expected = [logprobs_of(stock, ids) for ids in SEQUENCES]
    check_scores(make_trainer(settings, TOKEN_BUDGET), EmbeddedEngine(settings), None, expected)


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_bf16_stays_near_fp32(tmp_path, kind):
    stock = make_stock(kind)
    peft = with_peft(stock)
    settings = stored(tmp_path, stock, peft, dtype="bf16")
    trainer, ids = make_trainer(settings), SEQUENCES[2]
    for scored in (trainer.score([ids])[0], engine_like(trainer, settings).score(ids, "v1")):
        assert 0 < (torch.tensor(scored) - logprobs_of(peft, ids)).abs().median() < 0.05
    trainer.check_packing()
    trainer.check_gradients()


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_new_adapter_learns_on_4_bit_experts_and_the_engine_follows(tmp_path, kind):
    settings, ids = stored(tmp_path, make_stock(kind), dtype="auto", quant="auto"), SEQUENCES[2]
    trainer = make_trainer(settings)
    losses = [sft_update(trainer, [whole(ids)], lr=1e-2)["train/loss"] for _ in range(3)]
    assert losses[-1] < losses[0] - 0.1
    assert engine_like(trainer, settings).score(ids, "v1") == pytest.approx(trainer.score([ids])[0], abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "ending"),
    [("minimax_m2", "e_score_correction_bias"), ("minimax_m2", "mlp.gate.weight"), ("qwen3_next", "A_log")],
)
def test_what_sglang_holds_in_fp32_is_not_rounded_in_bf16(tmp_path, kind, ending):
    stock = make_stock(kind)
    kept = {name: tensor.add_(1e-5) for name, tensor in stock.state_dict().items() if name.endswith(ending)}
    loaded = nibble.load(stored(tmp_path, stock).base, "none", dtype=torch.bfloat16).state_dict()
    assert kept
    torch.testing.assert_close({name: loaded[name] for name in kept}, kept, atol=0, rtol=0)


def test_how_a_model_was_last_called_does_not_matter(tmp_path):
    settings = stored(tmp_path, stock := make_stock("mixtral"))
    path = tmp_path / "base" / "config.json"
    left = {"output_router_logits": True, "return_dict": False, "attn_implementation": "flash_attention_2"}
    path.write_text(json.dumps(json.loads(path.read_text()) | left))
    check_samples(engine_like(make_trainer(settings), settings), stock)


def test_tied_embeddings_are_one_tensor(tmp_path):
    settings = stored(tmp_path, make_stock("llama", tie_word_embeddings=True, vocab_size=101))
    trainer = make_trainer(settings)
    for model in (trainer.model, engine_like(trainer, settings).model):
        assert len({weight.data_ptr() for weight in model.parameters() if len(weight) == 101}) == 1


def test_attention_cost_follows_each_sample_and_not_the_pack(tmp_path):
    trainer = make_trainer(stored(tmp_path, make_stock("llama", num_hidden_layers=1)))
    with torch.profiler.profile(record_shapes=True) as profile:
        trainer.score([random_ids(201, 0), *(random_ids(21, seed) for seed in range(1, 41))])
    calls = [event for event in profile.events() if event.name == "aten::scaled_dot_product_attention"]
    assert [call.input_shapes[0] for call in calls] == [[1, 4, 200, 24], [40, 4, 20, 24]]


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("llama", rope("dynamic", factor=2.0), "rope_type is dynamic"),
        (
            "granitemoe",
            rope("longrope", short_factor=[1.0] * 8, long_factor=[2.0] * 8, original_max_position_embeddings=64),
            "rope_type is longrope",
        ),
        ("llama", rope("linear", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor is 0.5"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act.* is gelu"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", {"attention_chunk_size": 8}, "attention_chunk_size is 8"),
        ("llama", {"layer_types": ["full_attention", "sliding_attention"]}, r"layer_types\[1\] is sliding_attention"),
        ("llama", {"per_layer_config": {1: {"pretraining_tp": 2}}}, "per_layer_config is set"),
        ("llama", {"logits_scaling": 8.0}, "logits_scaling is 8"),
        ("llama", {"final_logit_softcapping": 30.0}, "final_logit_softcapping is 30"),
        ("olmoe", {"sliding_window": 8}, "sliding_window is 8"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is softmax"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type is per_head"),
        ("qwen3_5_moe_text", {"mlp_only_layers": [1]}, r"mlp_only_layers is \[1\]"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping is 50"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention|is_causal"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused_by_name(tmp_path, kind, changes, named):
    with pytest.raises(InputError, match=named):
        make_trainer(stored(tmp_path, make_stock(kind, **changes)))


def test_an_unknown_architecture_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"is a mamba model.*qwen3_moe"):
        make_config({"model_type": "mamba"}, "the base")
