"""Tiny stock transformers models, and PEFT adapters on them, made without any of nibble's code.

Every weight is random, large enough that a wiring mistake shows, and exact in bf16, so that storing it loses nothing.
"""

import copy

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests.oracle import as_served

VOCABULARY = 96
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
_CONFIGS = {
    "glm_moe_dsa": dict(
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
        index_topk=16,
        index_head_dim=16,
        index_n_heads=24,  # With few heads, ReLU leaves ties in the top-k.
    ),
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
KINDS = tuple(_CONFIGS)


def make_stock(kind, **config_changes):
    config = AutoConfig.for_model(kind, **copy.deepcopy(_COMMON | _CONFIGS[kind] | config_changes))
    model = as_served(AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval())
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        _randomize(tensor, generator, std=0.1, mean=float(name.endswith("norm.weight")))
    return model


def with_peft(model, **lora_config):
    """Pass `target_parameters=[]` to leave the routed experts out."""
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    defaults = dict(
        r=4,
        lora_alpha=12,
        target_modules=[name for name in linears if ".layers." in name and ".indexer." not in name],
        target_parameters=sorted(
            {name.split(".", 3)[3] for name, stack in model.named_parameters() if stack.ndim == 3}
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
