"""Tiny stock transformers models, and PEFT adapters on them, made without any of nibble's code.

Every weight is random, large enough that a wiring mistake shows, and exact in bf16, so that storing it loses nothing.
"""

import copy
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from nibble.policy.models.registry import FAMILIES
from tests.support.models.oracle import as_served

VOCABULARY = 96
_NOT_TRAINED = r"\.indexer\.|\.router\.|shared_expert_gate"
_COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    rms_norm_eps=1e-3,
    max_position_embeddings=256,
    rope_parameters={"rope_type": "default", "rope_theta": 1000.0},
)
_LATENT = dict(
    num_hidden_layers=3,
    first_k_dense_replace=1,
    moe_intermediate_size=48,
    n_routed_experts=6,
    num_experts_per_tok=2,
    num_key_value_heads=4,
    q_lora_rank=40,
    kv_lora_rank=32,
    qk_nope_head_dim=24,
    qk_rope_head_dim=8,
    v_head_dim=16,
)
_INDEXER = dict(index_topk=16, index_head_dim=16, index_n_heads=24)  # With few heads, ReLU leaves ties in the top-k.
_GROUPED = dict(n_routed_experts=12, n_group=3, topk_group=2, num_experts_per_tok=5, routed_scaling_factor=1.7)
_YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 4.0, "original_max_position_embeddings": 64}
_DEEPSEEK = dict(rope_parameters=_YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}, v_head_dim=20, index_head_dim=28)
_PART = {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5}
_WINDOWS = dict(sliding_window=11, layer_types=["sliding_attention", "full_attention"])
_UNLIKE = dict(vocab_size=VOCABULARY, hidden_size=64, intermediate_size=192, head_dim=28)
_DELTA_NETS = dict(
    _UNLIKE,
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=8,
    linear_key_head_dim=12,
    linear_value_head_dim=20,
    linear_conv_kernel_dim=5,
    rope_parameters=_PART,
)
_EXPERTS = dict(moe_intermediate_size=32, num_experts=6, num_experts_per_tok=3, shared_expert_intermediate_size=80)
_MIXTURE = dict(intermediate_size=160, num_local_experts=6, num_experts_per_tok=3)
_GEMMA = _UNLIKE | _WINDOWS | dict(rope_parameters=None, final_logit_softcapping=2.5)
_GEMMA_4 = dict(_GEMMA, global_head_dim=40, attention_k_eq_v=True, num_attention_heads=8, num_key_value_heads=4)
_GEMMA_4 |= dict(num_global_key_value_heads=2)
# A family that is not listed gets the common sizes.
_CONFIGS = {
    "glm_moe_dsa": _LATENT | _INDEXER,
    "deepseek_v3": _LATENT | _GROUPED | _DEEPSEEK,
    "deepseek_v32": _LATENT | _GROUPED | _INDEXER | _DEEPSEEK,
    "glm4_moe_lite": _LATENT | dict(v_head_dim=36),
    "glm4_moe": dict(
        _UNLIKE | _GROUPED, moe_intermediate_size=48, use_qk_norm=True, attention_bias=True, rope_parameters=_PART
    ),
    "qwen2": _UNLIKE | dict(use_sliding_window=True, sliding_window=11, max_window_layers=1),
    "qwen3": _UNLIKE,
    "qwen3_5_text": _DELTA_NETS,
    "qwen3_5_moe_text": _DELTA_NETS | _EXPERTS,
    "qwen3_next": _DELTA_NETS | _EXPERTS,
    "mistral": _UNLIKE | dict(sliding_window=11),
    "ministral": _UNLIKE | _WINDOWS,
    "ministral3": _UNLIKE | dict(rope_parameters=_YARN | {"llama_4_scaling_beta": 0.3}),
    "mixtral": _UNLIKE | _MIXTURE,
    "olmoe": dict(intermediate_size=48, num_experts=6, num_experts_per_tok=3, clip_qkv=1.5, eos_token_id=2),
    "minimax_m2": _UNLIKE | _MIXTURE | dict(rope_parameters=_PART, bos_token_id=1, eos_token_id=2),
    "gpt_oss": _UNLIKE | _MIXTURE | _WINDOWS | dict(rope_parameters=_YARN, swiglu_limit=1.2),
    "gemma3_text": _GEMMA | dict(query_pre_attn_scalar=19),
    "gemma4_text": dict(
        _GEMMA_4,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=3,
        moe_intermediate_size=48,
    ),
    "gemma4_unified_text": _GEMMA_4,
    "qwen3_moe": dict(
        num_hidden_layers=3,
        mlp_only_layers=[1],
        head_dim=24,
        moe_intermediate_size=48,
        num_experts=6,
        num_experts_per_tok=2,
        norm_topk_prob=True,
    ),
    "granitemoe": dict(
        intermediate_size=48,
        num_local_experts=6,
        num_experts_per_tok=2,
        tie_word_embeddings=True,
        embedding_multiplier=3.0,
        attention_multiplier=0.4,
        residual_multiplier=0.7,
        logits_scaling=1.5,
    ),
    "llama": dict(head_dim=24),
}
KINDS = tuple(FAMILIES)
QUICK_KINDS = ("glm_moe_dsa", "qwen3_moe", "granitemoe", "llama", "gpt_oss", "qwen3_5_moe_text")
EVERY_KIND = [pytest.param(kind, marks=() if kind in QUICK_KINDS else pytest.mark.slow) for kind in KINDS]
SMALL_GEMMA_4 = dict(
    num_hidden_layers=5,
    layer_types=["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=12,
    vocab_size_per_layer_input=VOCABULARY,
    enable_moe_block=False,
    attention_k_eq_v=False,
)
"""Embeddings for each layer, and layers that read earlier ones' keys."""


def make_stock(kind, **config_changes):
    config = AutoConfig.for_model(kind, **copy.deepcopy(_COMMON | _CONFIGS.get(kind, {}) | config_changes))
    model = as_served(AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval())
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        _randomize(
            tensor, generator, std=0.1, mean=float(bool(re.search(r"(norm(_\d)?\.weight|scale|layer_scalar)$", name)))
        )
    return model


def with_peft(model, **lora_config):
    """Pass `target_parameters=[]` to leave the routed experts out."""
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    defaults = dict(
        r=4,
        lora_alpha=12,
        target_modules=[name for name in linears if ".layers." in name and not re.search(_NOT_TRAINED, name)],
        target_parameters=sorted(
            {
                name.split(".", 3)[3]
                for name, stack in model.named_parameters()
                if stack.ndim == 3 and ".experts." in name
            }
        ),
    )
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(**defaults | lora_config)).eval()
    generator = torch.Generator().manual_seed(1)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            _randomize(parameter.data, generator, std=0.08)
    return adapted


def _randomize(tensor, generator, std, mean=0.0):
    tensor.copy_(torch.empty(tensor.shape).normal_(mean, std, generator=generator).bfloat16())
