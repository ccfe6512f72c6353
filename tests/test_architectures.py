"""Every architecture, in the trainer and in the engine, against stock transformers and PEFT."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, MistralConfig

import nibble
from policy.adapter_files import read_adapter
from policy.errors import InputError
from rollout.embedded import EmbeddedEngine
from rollout.engine import Request, Sampling
from tests.builders import engine_like, gradients_of, make_trainer, model_settings, whole
from tests.oracle import logprobs_of, random_ids
from tests.stock_models import KINDS, make_stock, with_peft
from trainer.architectures import BLUEPRINTS, blueprint_of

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
MODELS = {kind: (kind, {}) for kind in KINDS} | VARIANTS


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
    return logprobs, read_adapter(folder)


def check_against_peft(folder, stock, peft):
    settings = stored(folder, stock, peft)
    trainer = make_trainer(settings, TOKEN_BUDGET)
    engine = engine_like(trainer, settings)
    logprobs, gradients = logprobs_and_gradients_of(peft, folder / "gradients")
    check_scores(trainer, engine, "v1", logprobs)
    trainer.accumulate_gradient([whole(ids) for ids in SEQUENCES])
    found = gradients_of(trainer)
    assert found.keys() == gradients.keys()
    for name, expected in gradients.items():
        assert (found[name] - expected).norm() < 1e-4 * expected.norm(), name
    return engine


def check_samples(engine, peft):
    requests = [Request(random_ids(length, seed=length), seed) for seed, length in enumerate([1, 5, 5, 14, 40])]
    for request, reply in zip(requests, engine.generate(requests, Sampling(1.0, 6, frozenset()), "v1"), strict=True):
        expected = logprobs_of(peft, request.prompt + reply.ids)[len(request.prompt) - 1 :]
        torch.testing.assert_close(torch.tensor(reply.logprobs), expected, atol=1e-4, rtol=0)


def test_every_architecture_has_a_stock_model():
    assert set(BLUEPRINTS) == set(KINDS)


@pytest.mark.parametrize(("kind", "changes"), MODELS.values(), ids=MODELS)
def test_scores_gradients_and_samples_match_transformers_and_peft(tmp_path, kind, changes):
    stock = make_stock(kind, **changes)
    peft = with_peft(stock)
    engine = check_against_peft(tmp_path, stock, peft)
    check_samples(engine, peft)


@pytest.mark.parametrize(("kind", "lora_config"), PARTIAL_ADAPTERS.values(), ids=PARTIAL_ADAPTERS)
def test_an_adapter_may_cover_any_modules_at_any_ranks(tmp_path, kind, lora_config):
    stock = make_stock(kind)
    check_against_peft(tmp_path, stock, with_peft(stock, **lora_config))


@pytest.mark.parametrize("kind", KINDS)
def test_a_base_alone_matches_transformers(tmp_path, kind):
    stock = make_stock(kind)
    settings = stored(tmp_path, stock)
    expected = [logprobs_of(stock, ids) for ids in SEQUENCES]
    check_scores(make_trainer(settings, TOKEN_BUDGET), EmbeddedEngine(settings), None, expected)


@pytest.mark.parametrize("kind", KINDS)
def test_bf16_stays_near_fp32(tmp_path, kind):
    stock = make_stock(kind)
    peft = with_peft(stock)
    settings = stored(tmp_path, stock, peft, dtype="bf16")
    trainer, ids = make_trainer(settings), SEQUENCES[2]
    for scored in (trainer.score([ids])[0], engine_like(trainer, settings).score(ids, "v1")):
        assert 0 < (torch.tensor(scored) - logprobs_of(peft, ids)).abs().median() < 0.05
    trainer.check_gradients()


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_adapter_learns_on_4_bit_experts_and_the_engine_follows(tmp_path, kind):
    settings, ids = stored(tmp_path, make_stock(kind), dtype="auto", quant="auto"), SEQUENCES[2]
    trainer = make_trainer(settings)
    losses = [trainer.sft_step([whole(ids)], lr=1e-2).loss for _ in range(3)]
    assert losses[-1] < losses[0] - 0.1
    assert engine_like(trainer, settings).score(ids, "v1") == pytest.approx(trainer.score([ids])[0], abs=1e-4)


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
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8}, "sliding_window is 8"),
        ("glm_moe_dsa", YARN, "rope_type is yarn"),
        ("glm_moe_dsa", {"num_experts_per_tok": 1}, "num_experts_per_tok"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused_by_name(tmp_path, kind, changes, named):
    with pytest.raises(InputError, match=named):
        make_trainer(stored(tmp_path, make_stock(kind, **changes)))


def test_an_unknown_architecture_is_refused_with_the_known_ones():
    with pytest.raises(InputError, match=r"model_type is mistral.*qwen3_moe"):
        blueprint_of(MistralConfig())
