"""GLM-5.2 in Megatron's terms: a config map, the layer specs, and a name map."""

from typing import Any

import torch.nn.functional as F
from megatron.core.models.gpt.experimental_attention_variant_module_specs import (
    get_transformer_layer_with_experimental_attention_variant_spec,
)
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import MLATransformerConfig

from policy.errors import InputError
from trainer.attention import LatentAttention, SparseCore
from trainer.layers import SpecProvider

# A layer's modules: Megatron's name, and the Hugging Face modules that it holds, stacked by rows.
LAYER_MODULES = {
    "input_layernorm": ["input_layernorm"],
    "self_attention.linear_q_down_proj": ["self_attn.q_a_proj"],
    "self_attention.q_layernorm": ["self_attn.q_a_layernorm"],
    "self_attention.linear_q_up_proj": ["self_attn.q_b_proj"],
    "self_attention.linear_kv_down_proj": ["self_attn.kv_a_proj_with_mqa"],
    "self_attention.kv_layernorm": ["self_attn.kv_a_layernorm"],
    "self_attention.linear_kv_up_proj": ["self_attn.kv_b_proj"],
    "self_attention.linear_proj": ["self_attn.o_proj"],
    **{
        f"self_attention.core_attention.indexer.{name}": [f"self_attn.indexer.{name}"]
        for name in ("wq_b", "wk", "k_norm", "weights_proj")
    },
    "pre_mlp_layernorm": ["post_attention_layernorm"],
    "mlp.linear_fc1": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2": ["mlp.down_proj"],
    "mlp.router": ["mlp.gate"],
    "mlp.experts": ["mlp.experts"],
    "mlp.shared_experts.linear_fc1": ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"],
    "mlp.shared_experts.linear_fc2": ["mlp.shared_experts.down_proj"],
}
TENSORS = {"weight": "weight", "bias": "bias", "expert_bias": "e_score_correction_bias"}


def megatron_config(glm: Any, **shared: Any) -> MLATransformerConfig:
    _refuse_variants(glm)
    return MLATransformerConfig(
        **shared,
        num_layers=glm.num_hidden_layers,
        hidden_size=glm.hidden_size,
        ffn_hidden_size=glm.intermediate_size,
        normalization="RMSNorm",
        layernorm_epsilon=glm.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        # Attention.
        num_attention_heads=glm.num_attention_heads,
        q_lora_rank=glm.q_lora_rank,
        kv_lora_rank=glm.kv_lora_rank,
        qk_head_dim=glm.qk_nope_head_dim,
        qk_pos_emb_head_dim=glm.qk_rope_head_dim,
        v_head_dim=glm.v_head_dim,
        qk_layernorm=True,
        rope_type="rope",
        rotary_base=glm.rope_parameters["rope_theta"],
        rotary_scaling_factor=1.0,
        mscale_all_dim=0.0,
        experimental_attention_variant="dsa",
        dsa_indexer_n_heads=glm.index_n_heads,
        dsa_indexer_head_dim=glm.index_head_dim,
        dsa_indexer_topk=glm.index_topk,
        dsa_indexer_loss_coeff=0.0,
        # Experts.
        moe_layer_freq=[int(kind == "sparse") for kind in glm.mlp_layer_types],
        num_moe_experts=glm.n_routed_experts,
        moe_ffn_hidden_size=glm.moe_intermediate_size,
        moe_shared_expert_intermediate_size=glm.moe_intermediate_size * glm.n_shared_experts,
        moe_router_topk=glm.num_experts_per_tok,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        moe_router_topk_scaling_factor=glm.routed_scaling_factor,
    )


def layer_specs(glm: Any, config: MLATransformerConfig) -> list[ModuleSpec]:
    specs = get_transformer_layer_with_experimental_attention_variant_spec(config, SpecProvider())
    for spec in specs:
        attention = spec.submodules.self_attention
        attention.module = LatentAttention
        attention.submodules.core_attention = ModuleSpec(SparseCore, params={"indexer_types": glm.indexer_types})
    return specs


def _refuse_variants(glm: Any) -> None:
    """Options that the map above would ignore, or that Megatron reads differently from transformers."""
    found_and_needed = {
        "hidden_act": (glm.hidden_act, "silu"),
        "attention_bias": (glm.attention_bias, False),
        "rope_type": (glm.rope_parameters["rope_type"], "default"),
        "n_group": (glm.n_group, 1),
        "norm_topk_prob": (glm.norm_topk_prob, True),
        "num_experts_per_tok > 1": (glm.num_experts_per_tok > 1, True),
        "indexer_types[0]": (glm.indexer_types[0], "full"),
    }
    for option, (found, needed) in found_and_needed.items():
        if found != needed:
            raise InputError(f"the base's {option} is {found}, and the trainer needs {needed}: use another base")
