"""GLM-5.2 in Megatron's terms: a config map and a name map."""

from typing import Any

from megatron.core.models.gpt.experimental_attention_variant_module_specs import (
    get_transformer_layer_with_experimental_attention_variant_spec,
)
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import MLATransformerConfig

from trainer.architectures.blueprint import DENSE_MLP, NORMS, Blueprint, NameMap, decoder_options, require
from trainer.attention import LatentAttention, SparseCore
from trainer.layers import SpecProvider

NAMES: NameMap = {
    **NORMS,
    **DENSE_MLP,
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
    "mlp.router": ["mlp.gate"],
    "mlp.experts": ["mlp.experts"],
    "mlp.shared_experts.linear_fc1": ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"],
    "mlp.shared_experts.linear_fc2": ["mlp.shared_experts.down_proj"],
}


def blueprint(hf: Any, **run_options: Any) -> Blueprint:
    _refuse_variants(hf)
    config = _megatron_config(hf, **run_options)
    return Blueprint(config, _layer_specs(hf, config), NAMES)


def _megatron_config(hf: Any, **run_options: Any) -> MLATransformerConfig:
    return MLATransformerConfig(
        **run_options,
        **decoder_options(hf),
        add_bias_linear=False,
        # Attention.
        q_lora_rank=hf.q_lora_rank,
        kv_lora_rank=hf.kv_lora_rank,
        qk_head_dim=hf.qk_nope_head_dim,
        qk_pos_emb_head_dim=hf.qk_rope_head_dim,
        v_head_dim=hf.v_head_dim,
        qk_layernorm=True,
        rope_type="rope",
        rotary_base=hf.rope_parameters["rope_theta"],
        rotary_scaling_factor=1.0,
        mscale_all_dim=0.0,
        experimental_attention_variant="dsa",
        dsa_indexer_n_heads=hf.index_n_heads,
        dsa_indexer_head_dim=hf.index_head_dim,
        dsa_indexer_topk=hf.index_topk,
        dsa_indexer_loss_coeff=0.0,
        # Experts.
        moe_layer_freq=[int(kind == "sparse") for kind in hf.mlp_layer_types],
        num_moe_experts=hf.n_routed_experts,
        moe_ffn_hidden_size=hf.moe_intermediate_size,
        moe_shared_expert_intermediate_size=hf.moe_intermediate_size * hf.n_shared_experts,
        moe_router_topk=hf.num_experts_per_tok,
        moe_router_score_function="sigmoid",
        moe_router_enable_expert_bias=True,
        moe_router_topk_scaling_factor=hf.routed_scaling_factor,
    )


def _layer_specs(hf: Any, config: MLATransformerConfig) -> list[ModuleSpec]:
    specs = get_transformer_layer_with_experimental_attention_variant_spec(config, SpecProvider())
    for spec in specs:
        attention = spec.submodules.self_attention
        attention.module = LatentAttention
        attention.submodules.core_attention = ModuleSpec(SparseCore, params={"indexer_types": hf.indexer_types})
    return specs


def _refuse_variants(hf: Any) -> None:
    require("attention_bias", hf.attention_bias, False)
    require("rope_type", hf.rope_parameters["rope_type"], "default")
    require("n_shared_experts > 0", hf.n_shared_experts > 0, True)
    require("n_group", hf.n_group, 1)
    require("norm_topk_prob", hf.norm_topk_prob, True)
    require("num_experts_per_tok > 1", hf.num_experts_per_tok > 1, True)
    require("indexer_types[0]", hf.indexer_types[0], "full")
